import pytest

pytest.register_assert_rewrite("small_models")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"
