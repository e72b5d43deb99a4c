"""The self-contained examples in the library's pages."""

import re

import pytest
import torch

SHAPES = {
    "library.md": {"y": (4, 10, 576), "z": (10, 256)},
    "deployment.md": {},
    "fp8.md": {"y": (300, 256)},
    "operators.md": {"c": (8, 512), "d": (8, 512)},
}


@pytest.mark.parametrize("page", SHAPES)
def test_examples_run(page, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / page).read_text()
    names = {}
    for example in re.findall(r"```python\n(import torch\n.*?)```", manual, re.DOTALL):
        exec(example, names)
    for name, shape in SHAPES[page].items():
        assert names[name].shape == shape and names[name].isfinite().all() and names[name].any()
    if "exact" in names:
        torch.testing.assert_close(names["d"].float(), names["exact"], rtol=1e-3, atol=1e-3)
