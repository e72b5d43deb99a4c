"""The `utils` that a checked file may import, as under the contest's runner."""

import random

import numpy
import pytest
import torch

from nvfp4_dual_gemm._commands import main
from nvfp4_dual_gemm.emulator.submitted.runner import utils

PREAMBLE = """
import torch, utils
utils.set_seed(1)
utils.clear_l2_cache()
with utils.DeterministicContext():
    ones = torch.ones(2, device=utils.get_device())
assert not utils.verbose_allclose(ones, ones) and utils.verbose_allclose(ones, 2 * ones)
assert utils.make_match_reference(lambda data: data, rtol=0.6)(2 * ones, ones) == (True, "")
"""


@pytest.mark.parametrize("emulate", [False, True])
def test_a_file_that_imports_it_is_checked(emulate, tmp_path, capfd):
    """The emulator gets as far as finding that this kernel is only torch's."""
    file = tmp_path / "theirs.py"
    file.write_text(PREAMBLE + "from reference import ref_kernel as custom_kernel")
    main(["check", *["--emulate"] * emulate, "--shape", "8x8x64", str(file)])
    output = "".join(capfd.readouterr())
    assert ("launched no kernel" if emulate else "1 of 1 shapes pass") in output, output


def test_a_files_own_comes_first(tmp_path):
    (tmp_path / "utils.py").write_text("from reference import ref_kernel as own")
    (tmp_path / "theirs.py").write_text("from utils import own as custom_kernel")
    assert main(["check", "--shape", "8x8x64", str(tmp_path / "theirs.py")]) == 0


def test_comparisons():
    expected = torch.tensor([[1, 100, torch.nan], [torch.inf, -torch.inf, 0]]).half()
    near = expected + torch.tensor([[0.001, 0.1, 0], [0, 0, 0.0005]]).half()
    assert utils.verbose_allclose(near, expected, rtol=2e-3, atol=1e-3) == []
    assert utils.verbose_allclose(near, expected, rtol=0, atol=1e-3)[1:] == [
        "(0, 1) is 100.125, not 100.0"
    ]
    assert len(utils.verbose_allclose(-expected.nan_to_num(), expected, max_print=2)) == 3
    assert utils.verbose_allclose(expected.T, expected)
    assert not utils.verbose_allequal(near[1], near[1]) and utils.verbose_allequal(near, near)
    right, message = utils.match_reference(expected, near, torch.clone)
    assert not right and "3 of 6 elements differ" in message


def test_a_seed_fixes_every_generator():
    def draw(seed):
        utils.set_seed(seed)
        return {random.random(), numpy.random.rand(), torch.rand(()).item()}

    assert draw(1) == draw(1) and not draw(1) & draw(2)
