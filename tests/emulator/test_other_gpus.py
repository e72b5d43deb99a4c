"""An entry's own arguments, the GPU that `arch` picks, and CTAs that wait for each other."""

import pytest
import torch
from probing import KERNELS

from nvfp4_dual_gemm.emulator import api

SOURCE = KERNELS / "general_entry.cu"


@pytest.mark.parametrize(
    ("arch", "answers"),
    [(100, [100, 1000, 10, 148, 227 << 10]), (86, [80, 860, 8, 82, 99 << 10])],
)
def test_arch_picks_the_build_and_the_answers(arch, answers):
    c = torch.zeros(5, dtype=torch.int32)
    api.call(SOURCE, {"task": "describe", "c": c}, arch=arch)
    assert c.tolist() == answers


def relay(ctas, writable=("c", "flags"), **options):
    c, flags = torch.full((ctas,), torch.nan), torch.zeros(ctas, dtype=torch.int32)
    arguments = {"task": "relay", "c": c, "flags": flags, "ctas": ctas, "step": 0.5}
    api.call(SOURCE, arguments, writable=writable, **options)
    return c.tolist()


@pytest.mark.parametrize("seed", [None, 1])
def test_ctas_wait_for_each_other_as_long_as_all_are_resident(seed):
    assert relay(6, sms=3, seed=seed) == [6, 5, 4, 3, 2, 1]
    with pytest.raises(api.Fault, match=r"(?s)deadlock.*ld.acquire.gpu"):
        relay(7, sms=3, seed=seed)


def test_only_writable_tensors_are_written():
    with pytest.raises(api.Fault, match="a write to flags, an input"):
        relay(2, writable=["c"])


def test_an_argument_of_the_wrong_kind_is_named():
    with pytest.raises(RuntimeError, match="task must be a str, but is an int"):
        api.call(SOURCE, {"task": 1})


def test_static_shared_memory_may_pass_48_kib():
    c = torch.zeros(1, dtype=torch.int32)
    api.call(SOURCE, {"task": "large", "c": c})
    assert c.item() == 7
