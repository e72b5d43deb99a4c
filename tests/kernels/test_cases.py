"""The shared cases accept the reference, and none accepts a kernel that writes nothing."""

import pytest

import cases
import reference


@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case_tells_right_from_idle(case):
    case(lambda data: data[cases.C].copy_(reference.ref_kernel(data)), "cpu")
    with pytest.raises(AssertionError, match="outputs are wrong"):
        case(lambda data: data[cases.C], "cpu")


def test_a_refusal_may_not_touch_c():
    def scribbles(data):
        data[cases.C].zero_()
        raise RuntimeError(cases.REFUSALS["a_dtype"][1])

    with pytest.raises(AssertionError):
        cases.assert_refused(scribbles, "cpu", "a_dtype")
