"""Whatever Hopper shares with Blackwell must give the same bytes there as in the emulator.

With a GPU, the two are compared directly. Without one, the emulator is held to plain Python for
what that can state, and to what an H200 gave. After changing a probe, record that anew on a GPU:

    PYTHONPATH=. python tests/emulator/test_against_hopper.py > tests/emulator/gpu_digests.json
"""

import functools
import hashlib
import json
import math
from pathlib import Path

import pytest
import scalar_probe
import torch
import warp_mma_probe
from probing import KERNELS, emulate, random_bytes, run_on_gpu

from nvfp4_dual_gemm.emulator.api import Fault

DIGESTS = Path(__file__).with_name("gpu_digests.json")

LOAD, STORE, ADD = range(3)
U8, U16, U32, U64, F16, F32 = (0, 1), (1, 2), (2, 4), (4, 8), (6, 2), (7, 4)  # Code and bytes.
ROWS = {"sizes": (208, 40), "strides": (256,)}
CUBE = {"sizes": (208, 40, 3), "strides": (224, 9216)}


def copy(run, *, box, corner, sizes, strides=(), element=U8, swizzle=0, steps=(), **options):
    """The output of tma_probe.cu. It is untouched if the encoder refuses the map."""

    def five(values, rest):
        return [*values, *[rest] * (5 - len(values))]

    code, element_bytes = element
    steps = five(steps, 1)
    rows = math.prod(-(-size // step) for size, step in zip(box[1:], steps[1:], strict=False))
    settings = [options.get("mode", LOAD), code, len(sizes), [0, 32, 64, 128].index(swizzle)]
    settings += [options.get(key, 0) for key in ("fills_nan", "base_offset", "shared_offset")]
    settings += [options.get("mask", 0b0010), box[0] * element_bytes * rows]
    settings += [*five(sizes, 1), *five(strides, 0), *five(box, 1), *steps, *five(corner, 0), 0]
    output = random_bytes(32768, seed=1)
    run(KERNELS / "tma_probe.cu", random_bytes(32768), torch.tensor(settings), output)
    return output


COPIES = {
    "plain": ROWS | {"box": (48, 9), "corner": (16, 3)},
    "swizzle_32": ROWS | {"box": (32, 24), "corner": (32, 1), "swizzle": 32},
    "swizzle_64": ROWS | {"box": (64, 24), "corner": (64, 2), "swizzle": 64},
    "swizzle_128": ROWS | {"box": (128, 24), "corner": (16, 3), "swizzle": 128},
    "swizzle_mid_pattern": ROWS
    | {"box": (128, 24), "corner": (0, 0), "swizzle": 128, "shared_offset": 384},
    "swizzle_wider_than_box": ROWS | {"box": (32, 24), "corner": (0, 0), "swizzle": 128},
    "past_both_ends": CUBE | {"box": (128, 32, 1), "corner": (128, 24, 2), "swizzle": 128},
    "before_the_start": CUBE | {"box": (64, 8, 2), "corner": (-32, -3, -1), "swizzle": 64},
    "wholly_outside": CUBE | {"box": (128, 32, 1), "corner": (0, 64, 0), "swizzle": 128},
    "odd_size": {"sizes": (101, 9), "strides": (112,), "box": (64, 16), "corner": (64, 0)},
    "nan_fill_f16": ROWS
    | {"sizes": (99, 9), "box": (64, 16), "corner": (64, 0), "element": F16, "fills_nan": 1},
    "nan_fill_f32": ROWS
    | {"sizes": (51, 9), "box": (32, 16), "corner": (32, 0), "element": F32, "fills_nan": 1},
    "multicast": CUBE
    | {"box": (128, 32, 2), "corner": (128, 24, 1), "swizzle": 128, "mask": 0b1011},
    "multicast_to_others": ROWS | {"box": (64, 8), "corner": (0, 0), "mask": 0b1100},
    "one_dimension": {"sizes": (1000,), "box": (256,), "corner": (800,), "element": U64},
    "five_dimensions": {"sizes": (24, 5, 4, 3, 2), "strides": (48, 256, 1024, 4096)}
    | {"box": (16, 3, 2, 2, 2), "corner": (16, 3, 1, 2, 0), "element": U16},
    "row_steps": ROWS | {"box": (32, 20), "corner": (0, 25), "steps": (1, 3)},
    "store": CUBE | {"mode": STORE, "box": (128, 32, 1), "corner": (128, 24, 1), "swizzle": 128},
    "store_odd_size": {"sizes": (101, 9), "strides": (128,), "box": (64, 16), "corner": (64, 0)}
    | {"mode": STORE},
    "add_u32": ROWS
    | {"mode": ADD, "sizes": (52, 40), "box": (16, 16), "corner": (40, 30), "element": U32},
}

_VALID = ROWS | {"box": (32, 8), "corner": (0, 0)}
REFUSED_MAPS = {
    "base": (_VALID | {"base_offset": 8}, "the base must be"),
    "size_zero": (_VALID | {"sizes": (208, 0)}, "each size must be"),
    "size_huge": (_VALID | {"sizes": (208, 2**32 + 1)}, "each size must be"),
    "stride": (_VALID | {"strides": (264,)}, "each stride must be"),
    "stride_huge": (_VALID | {"strides": (2**40,)}, "each stride must be"),
    "box": (_VALID | {"box": (16, 257)}, "each box size must be"),
    "box_width": (_VALID | {"box": (24, 8)}, "a multiple of 16 bytes"),
    "box_past_swizzle": (_VALID | {"box": (64, 8), "swizzle": 32}, "must not exceed the swizzle"),
    "step": (_VALID | {"steps": (1, 9)}, "each element stride must be"),
    "nan_integer": (_VALID | {"fills_nan": 1}, "must be a float"),
}

PROGRAMS = ["divergent_loops", "local_memory", "calls", "math_library", "warp_exchange"]
PROGRAMS += ["block_exchange", "matrix_fragments", "cluster_exchange", "grid_exchange"]


def program(run, name):
    output, settings = torch.zeros(384, dtype=torch.int32), torch.tensor([PROGRAMS.index(name)])
    run(KERNELS / "simt_probe.cu", random_bytes(2048), settings, output)
    return output


def instruction(run, name):
    operands = scalar_probe.operands(name)
    output = torch.zeros(len(operands), dtype=torch.int64)
    run(scalar_probe.source(), operands, torch.tensor([[*scalar_probe.FORMS].index(name)]), output)
    return scalar_probe.without_nan_payloads(name, output)


PROBES = {
    **{f"tma_{name}": functools.partial(copy, **settings) for name, settings in COPIES.items()},
    **{name: functools.partial(program, name=name) for name in PROGRAMS},
    **{name: functools.partial(instruction, name=name) for name in scalar_probe.FORMS},
    **{
        f"mma_{form}_{kind}": functools.partial(warp_mma_probe.multiply, form=form, kind=kind)
        for form in warp_mma_probe.FORMS
        for kind in (warp_mma_probe.KINDS if form != "movmatrix" else ["anything"])
    },
}


def digest(output):
    return hashlib.sha256(output.numpy().tobytes()).hexdigest()[:12]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBES)
def test_same_bytes_as_this_gpu(name):
    torch.testing.assert_close(PROBES[name](emulate), PROBES[name](run_on_gpu), rtol=0, atol=0)


@pytest.mark.parametrize("name", PROBES)
def test_same_bytes_as_a_gpu_gave(name):
    seeds = [None] if name in scalar_probe.FORMS else [None, 1]
    for seed in seeds:
        output = PROBES[name](functools.partial(emulate, seed=seed))
        assert digest(output) == json.loads(DIGESTS.read_text())[name]


@pytest.mark.parametrize("name", ["past_both_ends", "before_the_start", "multicast"])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_load_is_a_swizzled_window_on_a_padded_tensor(name, seed):
    case = COPIES[name]
    tensor = random_bytes(32768).as_strided(case["sizes"], (1, *case["strides"]))
    box = torch.nn.functional.pad(tensor, [2, 2, 32, 32, 128, 128])
    for dim, (corner, size) in enumerate(zip(case["corner"], case["box"], strict=True)):
        box = box.narrow(dim, (128, 32, 2)[dim] + corner, size)
    chunks = box.permute(2, 1, 0).reshape(-1, 16)
    index = torch.arange(len(chunks))
    swizzled = chunks[index ^ index // 8 % (case["swizzle"] // 16)].flatten()

    windows = copy(functools.partial(emulate, seed=seed), **case).view(4, -1)
    for rank, window in enumerate(windows):
        expected = (torch.arange(len(window)) % 61 + rank).to(torch.uint8)
        if case.get("mask", 0b0010) >> rank & 1:
            expected[: len(swizzled)] = swizzled
        assert torch.equal(window, expected)


def test_a_store_finishes_the_16_bytes_in_which_a_row_ends():
    expected = random_bytes(32768, seed=1)
    box = (torch.arange(16 * 64) % 61 + 1).view(16, 64)
    expected.view(-1, 128)[:9, 64:112] = box[:9, :48]  # The rows are 101 bytes long.
    assert torch.equal(copy(emulate, **COPIES["store_odd_size"]), expected)


def collatz(x):
    x, steps = x % 1000 + 1, 0
    while x != 1:
        x, steps = 3 * x + 1 if x % 2 else x // 2, steps + 1
    return steps * [2, 3, 5, 7, 11, 13, 17, 19][steps % 8]


def histogram(x):
    counts = [0] * 23
    for i in range(50):
        x = (x * 1664525 + 1013904223) % 2**32
        counts[x % 23] += i
    return counts[x % 7] * 1000 + counts[x % 23]


def from_peer(words, i):
    peer = words[(i // 96 ^ 1) * 96 :][:96]
    return peer[words[i] % 96] + 3 * peer[95 - i % 96] + 5 * peer[i % 96]


IN_PYTHON = {
    "divergent_loops": lambda words, i: collatz(words[i]),
    "local_memory": lambda words, i: histogram(words[i]),
    "cluster_exchange": from_peer,
    "grid_exchange": lambda words, i: 0 if i % 96 else sum(words[i + 96 : 384 : 96]),
}


@pytest.mark.parametrize("name", IN_PYTHON)
@pytest.mark.parametrize("seed", [None, 1])
def test_programs_match_python(name, seed):
    words = random_bytes(2048).view(torch.uint32).tolist()
    output = program(functools.partial(emulate, seed=seed), name).view(torch.uint32)
    assert output.tolist() == [IN_PYTHON[name](words, i) % 2**32 for i in range(384)]


IN_TORCH = {
    "add.rn.f32": (torch.float32, torch.add),
    "div.rn.f32": (torch.float32, torch.div),
    "cvt.rni.f32.f32": (torch.float32, lambda a, b: a.round()),
    "cvt.rn.f16.f32": (torch.float32, lambda a, b: a.half()),
    "cvt.rn.bf16x2.f32": (torch.float32, lambda a, b: b.bfloat16()),
    "cvt.rn.satfinite.e4m3x2.f32": (
        torch.float32,
        lambda a, b: b.clamp(-448, 448).to(torch.float8_e4m3fn),
    ),
    "cvt.rn.f32.s32": (torch.int32, lambda a, b: a.float()),
    "mul.hi.s32": (torch.int32, lambda a, b: (a.long() * b >> 32).int()),
    "mul.wide.s32": (torch.int32, lambda a, b: a.long() * b),
    "shr.s32": (torch.int32, lambda a, b: a >> torch.where(b < 0, 31, b.clamp(max=31))),
}


@pytest.mark.parametrize("name", IN_TORCH)
def test_instructions_match_torch(name):
    dtype, function = IN_TORCH[name]
    words = scalar_probe.operands(name).view(dtype)
    expected = function(words[:, 0], words[:, 2])
    found = instruction(emulate, name)[:, None].view(expected.dtype)[:, 0]
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", REFUSED_MAPS)
def test_encoder_refuses(name):
    settings, words = REFUSED_MAPS[name]
    with pytest.raises(Fault, match=words):
        copy(emulate, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("name", REFUSED_MAPS)
def test_real_encoder_refuses_too(name):
    untouched = random_bytes(32768, seed=1)
    assert not torch.equal(copy(run_on_gpu, **_VALID), untouched)
    assert torch.equal(copy(run_on_gpu, **REFUSED_MAPS[name][0]), untouched)


if __name__ == "__main__":
    print(json.dumps({name: digest(probe(run_on_gpu)) for name, probe in PROBES.items()}, indent=0))
