import pytest

from nvfp4_dual_gemm import NVFP4SwiGLU

pytest.register_assert_rewrite("library_data")

import library_data  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def as_on_a_b200(monkeypatch):
    """Layers with an input factor then round their input by default, on any device."""
    monkeypatch.setattr("nvfp4_dual_gemm._library.inputs.multiplies_in_fp4", lambda device: True)


@pytest.fixture
def load(tmp_path_factory):
    def load(tensors, **options):
        folder = library_data.save(tmp_path_factory.mktemp("checkpoint"), tensors)
        rounds = any("input" in key for key in tensors)  # As on a B200.
        options = {"activation": "silu", "quantize_input": rounds} | options
        return NVFP4SwiGLU.from_checkpoint(folder, library_data.PREFIX, **options)

    return load


@pytest.fixture(params=[2**-9, None], ids=["static", "weight_only"])
def checkpoint(request):
    return library_data.Checkpoint(factors=(0.7, 1.3), input_factor=request.param)


@pytest.fixture
def module(checkpoint, load):
    """Known to be right on a CPU, since most tests then compare it only with itself."""
    module = load(checkpoint.tensors())
    library_data.assert_close(module(library_data.X), checkpoint.expected(library_data.X))
    return module
