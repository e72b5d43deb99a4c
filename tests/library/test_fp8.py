"""quantize_input="fp8": its arithmetic on a CPU, and Hopper's kernel held to that."""

import math

import pytest
import torch
from library_data import Experts, Problem, decode, linears, randn, random_matrix, same_bits

import products
from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, _build, to_blocked
from nvfp4_dual_gemm._library import binaries, checking, cpu, fp8, fp8_choice

CONFIGS = ["64x64", "128x64", "160x64", "192x64", "256x64"]
EXPERT_CONFIGS = ["96x64", "160x64", "224x64", "288x64"]


def every_code_at_every_scale(largest):
    """A row for each scale up to the byte `largest`, which the row's second block has."""
    codes = torch.arange(16).view(8, 2) @ torch.tensor([1, 16])
    scales = torch.zeros(128, 16, dtype=torch.uint8)
    scales[:, 0], scales[:, 1] = torch.arange(128).clamp(max=largest), largest
    return codes.byte().repeat(128, 16), scales.view(torch.float8_e4m3fn)


@pytest.mark.parametrize("largest", [1, 7, 8, 0x38, 0x7E])
def test_weights_are_rounded_as_the_manual_says(largest):
    codes, scales = every_code_at_every_scale(largest)
    exact, rounded = decode(codes, scales), fp8.round_weights(codes, to_blocked(scales)).double()
    top = scales[0, 1].double()
    assert ((rounded - exact).abs() <= torch.maximum(exact.abs() / 16, top * 2**-15)).all()
    assert (rounded[exact.abs() > top * 2**-15] != 0).all()
    assert (rounded != exact).any() or largest < 3


def test_small_scales_lose_no_more_than_large_ones():
    codes, _ = random_matrix(64, 512, 0)
    small = torch.randint(8, 24, (64, 32), dtype=torch.uint8)  # From 2^-6 to 2^-4.
    low, high = (fp8.round_weights(codes, to_blocked(s)) for s in (small, small + 12 * 8))
    assert low.any() and torch.equal(low * 2**12, high)


def test_tokens_are_rounded_as_the_manual_says():
    x = randn(6, 320) * torch.tensor([1, 1e30, 1e-30, 0, 1, 1])[:, None].bfloat16()
    x[4, 7] = 3000
    values, factors = fp8.round_tokens(x)
    error, size = (values.double() * factors[:, None] - x).abs(), x.double().abs()
    assert (error <= torch.maximum(size / 15.9, size.amax(1, keepdim=True) * 2**-18)).all()
    assert error[0].any()


def kernels_on(place, config=""):
    """Operators that take FP8 at any size and start their outputs as NaN, and their device."""
    if place == "emulated":
        return products.kernels(90, config, sms=4), "cpu"
    if _build.target() != binaries.FP8_TARGET:
        pytest.skip("needs Hopper")
    return checking.Gpu(torch.device("cuda", 0)).kernels(config, binaries.Decision()), "cuda"


def assert_as_on_a_cpu(place, config, operator, *arguments, slack=1):
    """One rounding of the output, and wgmma's short sums: 2^-9 of a typical output, at any K."""
    kernels, device = kernels_on(place, config)
    moved = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
    output, expected = getattr(kernels, operator)(*moved).cpu(), getattr(cpu, operator)(*arguments)
    assert torch.equal(output.isnan(), expected.isnan()) and expected.nan_to_num().any()
    output, expected = output.double().nan_to_num(), expected.double().nan_to_num()
    typical = expected.square().mean(1, keepdim=True).sqrt()
    allowed = torch.finfo(arguments[0].dtype).eps * expected.abs() + slack * 2**-9 * typical
    assert ((output - expected).abs() <= allowed).all(), ((output - expected) / allowed).abs().max()
    return (output - expected).norm() / expected.norm()


def product(place, config, gated, m, n, k, dtype=torch.bfloat16, spoil=lambda x: x):
    a, b1, b2, _, sfb1, sfb2 = Problem(m, n, k, "cpu", dtype=dtype).operands
    a, factors = spoil(a), torch.linspace(0.5, 1, n)
    if gated:
        arguments = a, b1, b2, None, sfb1, sfb2, factors[0], None, 1.0, 0.25, None, "silu", None
        # An error in either product is multiplied by the other, which may be several times typical.
        assert_as_on_a_cpu(place, config, "fp8_gated_gemm", *arguments, dtype, slack=4)
    else:
        arguments = a, b1, None, sfb1, factors, 1.0, None, randn(n, dtype=dtype)
        assert_as_on_a_cpu(place, config, "fp8_gemm", *arguments, dtype)


def expert_arguments(tokens, top, count, k, n, gated=True, dtype=torch.bfloat16):
    layer = Experts(count, k, n)
    x, ids, weights = layer.inputs(tokens, top, dtype=dtype)
    ids[::7, 0] = -1
    stacks = [t for weight in layer.module().packed() for t in weight()[:3]]
    gate = ("silu", 7.0) if gated else ("relu2", None)
    return x, ids, weights, *(stacks if gated else [None] * 3 + stacks[3:]), 0, *gate


GPU = pytest.param("gpu", marks=pytest.mark.gpu)
SLOW = pytest.param("emulated", marks=pytest.mark.slow)


@pytest.mark.parametrize("place", ["emulated", GPU])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_on_ragged_tiles(place, config):
    product(place, config, False, int(config.split("x")[0]) + 9, 264, 320)


@pytest.mark.parametrize("place", [SLOW, GPU])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_with_a_gate(place, config):
    product(place, config, True, int(config.split("x")[0]) + 9, 136, 320, torch.float16)


@pytest.mark.parametrize("place", ["emulated", GPU])
def test_rings_wrap_and_a_tile_is_shared(place):
    product(place, "64x64", False, 9, 72, 7232)


@pytest.mark.parametrize("place", ["emulated", GPU])
def test_a_bad_or_loud_token_spoils_no_other(place):
    def spoil(x):
        x[1, 5], x[3, 300], x[5], x[7, 2] = math.nan, -math.inf, 0, 1e30
        return x

    product(place, "64x64", False, 9, 72, 320, spoil=spoil)


@pytest.mark.parametrize("place", ["emulated", GPU])
@pytest.mark.parametrize("largest", [1, 0x38, 0x7E])
def test_the_kernel_rounds_every_weight_as_a_cpu_does(place, largest):
    codes, scales = every_code_at_every_scale(largest)
    kernels, device = kernels_on(place, "64x64")
    x = torch.eye(32, 256, dtype=torch.bfloat16) * 448  # Each output is one weight, exactly.
    operands = (t.to(device) for t in (x, codes, to_blocked(scales)))
    output = kernels.fp8_gemm(
        next(operands), next(operands), None, *operands, None, 1.0, None, None, x.dtype
    )
    assert torch.equal(
        output.cpu().float(), 448 * fp8.round_weights(codes, to_blocked(scales)).T[:32]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["", *CONFIGS])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(1, 8, 64), (700, 4360, 1088), (130, 520, 65600)], ids=str)
def test_many_tiles_and_a_large_k(config, gated, shape):
    product("gpu", config, gated, *shape)


# A hidden value that rounds the other way in E4M3 moves by a sixteenth.
@pytest.mark.parametrize("place", [SLOW, GPU])
@pytest.mark.parametrize("config", EXPERT_CONFIGS)
@pytest.mark.parametrize("gated", [True, False])
def test_experts(place, config, gated):
    arguments = expert_arguments(310, 2, 2, 320, 192, gated)
    assert assert_as_on_a_cpu(place, config, "fp8_experts", *arguments, slack=128) < 0.01


@pytest.mark.parametrize("place", ["emulated", GPU])
def test_an_experts_tile_stops_at_its_last_row(place):
    arguments = expert_arguments(76, 2, 3, 128, 64)  # Each has about half a tile of rows.
    assert assert_as_on_a_cpu(place, "96x64", "fp8_experts", *arguments, slack=128) < 0.01


def layers(device, **options):
    gate, up = linears(2048, 2048)
    stack = torch.stack([gate.weight, up.weight])
    experts = NVFP4Experts.from_weights(stack, stack.flip(0), stack, **options).to(device)

    def routed(x):
        ids = torch.arange(len(x), device=device)[:, None] % 2
        return experts(x, ids, torch.ones(len(x), 1, device=device))

    linear, swiglu = (
        NVFP4Linear.from_linear(up, **options),
        NVFP4SwiGLU.from_linears(gate, up, **options),
    )
    return linear.to(device), swiglu.to(device), routed


@pytest.mark.parametrize("tokens", [1, 4096])
def test_layers_take_fp8_on_a_cpu_and_for_many_tokens_on_hopper(tokens, device):
    if device == "cpu":
        tokens = min(tokens, 64)
    is_taken = device == "cpu" or (tokens > 1 and _build.target() == binaries.FP8_TARGET)
    x = randn(tokens, 2048).to(device)
    for on, off in zip(layers(device, quantize_input="fp8"), layers(device), strict=True):
        error = (on(x).float() - off(x)).norm() / off(x).float().norm()
        assert 0.01 < error < 0.09 if is_taken else error == 0


def test_a_gpu_with_no_such_kernel_keeps_16_bits(monkeypatch):
    for target, expected in (("90a", True), ("100a", False), ("89", False)):
        monkeypatch.setenv("NVFP4_TARGET", target)
        assert fp8_choice.is_faster(None, 4096, 8192, 8192) == expected


def test_the_choice_is_part_of_the_state_and_compiles(device):
    layer = NVFP4SwiGLU.from_linears(*linears(), quantize_input="fp8").to(device)
    copy, x = NVFP4SwiGLU(192, 136, device=device), randn(5, 192).to(device)
    copy.load_state_dict(layer.state_dict())
    assert copy.quantize_input == "fp8" and "FP8" in repr(copy)
    assert same_bits(torch.compile(copy, fullgraph=True, backend="aot_eager")(x), layer(x))
    with pytest.raises(ValueError, match="must be None, False, True or \"fp8\", but is 'FP8'"):
        layer.quantize_input = "FP8"
