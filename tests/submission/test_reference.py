"""reference.py against values worked out on paper, and against torchao."""

import math

import pytest
import torch

import reference
from cases import B1, B2, A, C, Operands, bits, random_data


def as_data(codes, scales):
    """From one row each of A, B1 and B2, as bytes."""
    rows = ([torch.tensor([[row]], dtype=torch.uint8) for row in x] for x in (codes, scales))
    return reference.assemble(*rows)


def test_a_row_worked_out_on_paper():
    # The low nibble comes first: A = (1, -3, 0..., | 6, 0...), with scales 2 and 0.5.
    a = [0xD2] + [0] * 7 + [0x07] + [0] * 7
    b1 = [0x14] + [0] * 7 + [0x01] + [0] * 7  # (2, 0.5 | 0.5), with scales 1 and 1.
    b2 = [0x3E] + [0] * 7 + [0x05] + [0] * 7  # (-4, 1.5 | 3), with scales 0.25 and 3.
    data = as_data([a, b1, b2], [[0x40, 0x30], [0x38, 0x38], [0x28, 0x44]])
    gate = 2 * (1 * 2 - 3 * 0.5) + 0.5 * 6 * 0.5
    up = 2 * 0.25 * (1 * -4 - 3 * 1.5) + 0.5 * 3 * 6 * 3
    assert (gate, up) == (2.5, 22.75)
    assert reference.ref_kernel(data).item() == 52.5625  # 52.5606 to the nearest fp16.
    assert gate / (1 + math.exp(-gate)) * up == pytest.approx(52.5606, abs=1e-4)


def test_sums_keep_what_float32_would_lose():
    operands = Operands(1, 1, 48).fill(A, 6, 448).fill(B1, 6, count=1)
    operands.codes[B2][0, 0, [0, 16, 32]] = torch.tensor([7, 1, 15], dtype=torch.uint8)
    operands.scales[B2][0, 0] = torch.tensor([0x7E, 0x01, 0x7E])
    operands.scales[A][0, 0, 1] = 0x01
    # The up product is 2688^2 + (6 * 2^-9)(0.5 * 2^-9) - 2688^2, and the gate 2688 * 6.
    assert reference.ref_kernel(operands.data()).item() == pytest.approx(16128 * 3 * 2**-18, 1e-3)


def test_decoding_matches_torchao():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    codes = torch.arange(256, dtype=torch.uint8).repeat(127, 1)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 32)
    theirs = nvfp4.NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), 16, torch.float32)
    assert torch.equal(reference.decode(codes, scales), theirs.dequantize().double())


@pytest.mark.parametrize(("m", "k"), [(128, 64), (256, 448), (130, 208), (1, 16)])
def test_blocked_scales_match_torchao(m, k):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    data = Operands.random(m, 8, k, 2).data(padding=0)
    in_memory = bits(data[6]).permute(5, 2, 4, 0, 1, 3)
    assert in_memory.is_contiguous()
    for batch in range(2):
        theirs = utils.to_blocked(bits(data[3])[..., batch].contiguous())
        assert torch.equal(in_memory[batch].flatten(), theirs.flatten())


def test_input_has_the_contests_layout():
    m, n, k, l = 130, 264, 192, 2
    data = reference.generate_input(m, n, k, l, 1111)
    for operand, rows in enumerate((m, n, n)):
        codes, scales, blocked = data[operand:9:3]
        assert codes.dtype == torch.float4_e2m1fn_x2 and codes.shape == (rows, k // 2, l)
        assert scales.dtype == blocked.dtype == torch.float8_e4m3fn
        assert codes.stride() == (k // 2, 1, rows * k // 2)
        assert scales.stride() == (k // 16, 1, rows * k // 16)
        assert blocked.shape == (32, 4, math.ceil(rows / 128), 4, 3, l)
        r, g = torch.arange(rows)[:, None], torch.arange(k // 16)
        assert torch.equal(
            bits(blocked)[r % 32, r % 128 // 32, r // 128, g % 4, g // 4], bits(scales)
        )
    assert data[C].dtype == torch.float16 and data[C].stride() == (n, 1, m * n)
    assert data[C].isnan().all()


def test_input_has_the_contests_distribution_and_follows_its_seed():
    first, again, other = (reference.generate_input(128, 128, 1024, 1, s) for s in (1, 1, 2))
    assert bits(first[A]).unique().tolist() == [x for x in range(256) if not x & 0x44]
    assert first[3].float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert first[3].float().min() >= 0 and first[3].float().max() <= 1
    assert not torch.equal(bits(first[B1]), bits(first[B2]))
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(first, again, strict=True))
    assert not torch.equal(bits(first[A]), bits(other[A]))


@pytest.mark.parametrize("sizes", [(8, 8, 24, 1), (-1, 8, 64, 1)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes must be"):
        reference.generate_input(*sizes, 0)


def test_batches_and_pieces_of_rows_are_independent(monkeypatch):
    data = random_data(37, 24, 80, 3)
    whole = reference.ref_kernel(data)
    monkeypatch.setattr(reference, "_ROWS_AT_ONCE", 16)
    assert torch.equal(reference.ref_kernel([x[..., 2:] for x in data]), whole[..., 2:])
    assert whole.stride() == data[C].stride() and data[C].isnan().all()


@pytest.mark.parametrize(
    ("expected", "output", "passes"),
    [
        (0, 0.00099, True),
        (0, 0.00101, False),
        (1000, 1001, True),
        (1000, 1001.5, False),
        (math.nan, math.nan, True),
        (1, math.nan, False),
        (math.nan, 1, False),
        (math.inf, math.inf, True),
        (math.inf, -math.inf, False),
        (math.inf, 65504, False),
    ],
)
def test_tolerance(expected, output, passes):
    pair = (torch.full((1, 1, 1), x, dtype=torch.float16) for x in (output, expected))
    assert reference.compare(*pair)[0] == passes


def test_one_wrong_output_fails_and_is_located():
    data = random_data(40, 24, 64, 2)
    output = reference.ref_kernel(data)
    assert reference.check_implementation(data, output) == (True, "")
    output[33, 7, 1] = 500
    right, message = reference.check_implementation(data, output)
    assert not right and "1 of 1920 outputs" in message and "c[33, 7, 1] is 500, not" in message


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda c: None, "a tensor"), (lambda c: c[..., 0], "shape"), (torch.Tensor.float, "dtype")],
)
def test_a_malformed_output_fails(spoil, words):
    data = random_data(8, 8, 64)
    right, message = reference.check_implementation(data, spoil(reference.ref_kernel(data)))
    assert not right and words in message
