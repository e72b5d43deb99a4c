"""What `bench` compares with. Each peer may prepare its operands before the clock starts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from nvfp4_dual_gemm._commands.kernels import Data
from nvfp4_dual_gemm._commands.timing import Call
from nvfp4_dual_gemm._paths import reference

# Peers round both products to fp16 before the gate, so they miss the contest's tolerance. This
# bound on the whole output's relative error only shows that they were called correctly.
_LOOSE_TOLERANCE = 0.01

# A call to time, and a function that gives C, as (L, M, N), from what that call returned.
Prepared = tuple[Call, Callable[..., Tensor]]


@dataclass
class Peer:
    name: str
    summary: str
    prepare: Callable[[Data], Prepared]

    def checked_calls(self, inputs: Sequence[Data]) -> list[Call]:
        prepared = [self.prepare(data) for data in inputs]
        call, to_c = prepared[-1]
        expected = reference().ref_kernel(inputs[-1]).permute(2, 0, 1).float()
        error = torch.dist(to_c(call()).float(), expected) / expected.norm()
        if not error <= _LOOSE_TOLERANCE:
            raise RuntimeError(f"its result has a relative error of {error:.2g}")
        return [call for call, _ in prepared]


def available() -> list[Peer]:
    peers = [Peer("dense", "one cuBLAS fp16 GEMM on operands decoded beforehand; no gate", _dense)]
    if find_spec("humming"):
        summary = "Humming on fp16 activations and repacked weights, then a gate pass"
        peers.append(Peer("humming", summary, _humming))
    if torch.cuda.get_device_capability()[0] >= 10:
        peers.append(Peer("scaled_mm", "two torch._scaled_mm calls; no gate", _scaled_mm))
    return peers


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


def _dense(data: Data) -> Prepared:
    x = _decoded(data, 0).squeeze(0)
    weights = torch.cat([_decoded(data, 1), _decoded(data, 2)], dim=1).squeeze(0).mT
    out = x.new_empty(*x.shape[:-1], weights.shape[-1])
    return lambda: torch.matmul(x, weights, out=out), lambda both: _gate(*both.chunk(2, dim=-1))


def _scaled_mm(data: Data) -> Prepared:
    _require_one_batch(data)
    a, b1, b2 = (tensor[..., 0] for tensor in data[:3])
    sfa, sfb1, sfb2 = (tensor.permute(5, 2, 4, 0, 1, 3).flatten() for tensor in data[6:9])
    products = ((b1.T, sfb1), (b2.T, sfb2))

    def call() -> list[Tensor]:
        return [torch._scaled_mm(a, b, sfa, sfb, out_dtype=torch.float16) for b, sfb in products]

    return call, lambda both: _gate(*both)


def _humming(data: Data) -> Prepared:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    from nvfp4_dual_gemm._commands.gate_pass import gate_pass

    _require_one_batch(data)
    x = _decoded(data, 0)[0]
    (m, k), n = x.shape, data[1].shape[0]
    weights = {
        "weight": torch.cat([_batches(b)[0] for b in data[1:3]]),
        "weight_scale": torch.cat([_batches(sfb)[0] for sfb in data[4:6]]).view(data[4].dtype),
        "weight_scale_2": torch.ones(1),
    }
    with x.device:
        schema = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        layer = HummingLayer(2 * n, k, schema, torch_dtype=torch.float16)
    layer.load_from_tensors(weights)
    layer.transform()
    # Left alone it would compile a kernel for every range of M. This is its own choice for ours.
    ranges = get_heuristics_config(layer.humming_config)
    tuning = json.dumps(next(config for low, high, config in ranges if low < m <= high))
    both, out = x.new_empty(m, 2 * n), x.new_empty(m, n)
    return lambda: gate_pass(layer(x, both, tuning_config=tuning), out), lambda c: c
