"""What `bench` compares with. Each peer may prepare its operands before the clock starts."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from nvfp4_dual_gemm._bench import read
from nvfp4_dual_gemm._bench.kernels import Data
from nvfp4_dual_gemm._bench.shapes import Shape
from nvfp4_dual_gemm._bench.timing import Call
from nvfp4_dual_gemm._paths import reference

# Peers round both products to 16 bits before the gate, so they miss the contest's tolerance. This
# bound on the whole output's relative error only shows that they were called correctly.
_LOOSE_TOLERANCE = 0.01

# A call to time, and a function that gives C, as (L, M, N), from what that call returned.
Prepared = tuple[Call, Callable[..., Tensor]]


@dataclass
class Peer:
    name: str
    summary: str
    checked_calls: Callable[[Sequence[Data]], list[Call]]  # One for each input.


def available(shapes: Sequence[Shape]) -> list[Peer]:
    """The peers that this machine can run, with their kernels for `shapes` compiled."""
    summary = "one cuBLAS fp16 GEMM on operands decoded beforehand; no gate"
    peers = [Peer("dense", summary, partial(checked_calls, dense))]
    if find_spec("humming"):
        summary = "Humming on fp16 activations and repacked weights, then a gate pass"
        peers.append(Peer("humming", summary, partial(checked_calls, humming)))
        _compile_humming(shapes)
    if torch.cuda.get_device_capability()[0] >= 10:
        summary = "two torch._scaled_mm calls; no gate"
        peers.append(Peer("scaled_mm", summary, partial(checked_calls, scaled_mm)))
    return [*peers, Peer("read", "a kernel that only reads the operands", read.checked_calls)]


def checked_calls(prepare: Callable[[Data], Prepared], inputs: Sequence[Data]) -> list[Call]:
    prepared = [prepare(data) for data in inputs]
    call, to_c = prepared[-1]
    require_close(to_c(call()), reference().ref_kernel(inputs[-1]).permute(2, 0, 1))
    return [call for call, _ in prepared]


def require_close(output: Tensor, expected: Tensor, tolerance: float = _LOOSE_TOLERANCE) -> None:
    error = torch.dist(output.float(), expected.float()) / expected.float().norm()
    if not error <= tolerance:
        raise RuntimeError(f"its result has a relative error of {error:.2g}")


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate.float()) * up.float()


def _batches(tensor: Tensor) -> Tensor:
    """The bytes of (rows, columns, L), as (L, rows, columns)."""
    return tensor.view(torch.uint8).permute(2, 0, 1)


def _decoded(data: Data, operand: int) -> Tensor:
    """An operand as (L, rows, K) in fp16, which holds each of its values exactly."""
    batches = zip(_batches(data[operand]), _batches(data[3 + operand]), strict=True)
    return torch.stack([reference().decode(codes, scales).half() for codes, scales in batches])


def _require_one_batch(data: Data) -> None:
    if data[0].shape[2] != 1:
        raise RuntimeError("it takes only L = 1")


def dense(data: Data) -> Prepared:
    x = _decoded(data, 0).squeeze(0)
    weights = torch.cat([_decoded(data, 1), _decoded(data, 2)], dim=1).squeeze(0).mT
    out = x.new_empty(*x.shape[:-1], weights.shape[-1])
    return lambda: torch.matmul(x, weights, out=out), lambda both: _gate(*both.chunk(2, dim=-1))


def scaled_mm(data: Data) -> Prepared:
    _require_one_batch(data)
    a, b1, b2 = (tensor[..., 0] for tensor in data[:3])
    sfa, sfb1, sfb2 = (tensor.permute(5, 2, 4, 0, 1, 3).flatten() for tensor in data[6:9])
    products = ((b1.T, sfb1), (b2.T, sfb2))

    def call() -> list[Tensor]:
        return [torch._scaled_mm(a, b, sfa, sfb, out_dtype=torch.float16) for b, sfb in products]

    return call, lambda both: _gate(*both)


def _compile_humming(shapes: Sequence[Shape]) -> None:
    with contextlib.suppress(Exception):  # It will fail again, in the shape's own cell.
        from nvfp4_dual_gemm._bench.humming_layers import Product, compile_ahead

        compile_ahead(Product(m, 2 * n, k, torch.float16) for m, n, k, _ in shapes)


def humming(data: Data) -> Prepared:
    from nvfp4_dual_gemm._bench import humming_layers
    from nvfp4_dual_gemm._bench.passes import gate_pass

    _require_one_batch(data)
    x = _decoded(data, 0)[0]
    (m, k), n = x.shape, data[1].shape[0]
    codes, scales = (torch.cat([_batches(b)[0] for b in pair]) for pair in (data[1:3], data[4:6]))
    layer = humming_layers.layer(codes, scales, 1.0, x.dtype)
    options = humming_layers.options(humming_layers.Product(m, 2 * n, k, x.dtype))
    both, out = x.new_empty(m, 2 * n), x.new_empty(m, n)
    return lambda: gate_pass(layer(x, both, **options), out), lambda c: c
