"""The operators of registry.py, on our kernels. They take the arguments that cpu.py's do.

This is the host's hot path. The rules are applied and a config is chosen at the first call of each
kind, and later calls only fill in addresses. Nothing of a tensor's contents is kept.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import binaries, calls, fp8_choice, memory_rules, rules
from .binaries import Binary
from .calls import Call, Fp8Choice

# Takes a struct of csrc/host/calls.h, and the tensors whose addresses begin it.
Launch = Callable[[bytes, Sequence[Tensor | None]], None]

_MOST_KINDS = 4096  # Each number of tokens is a kind of its own.

# The names under which each operator's tensors are refused, in the order of its struct.
_GEMM = ("a", "b", "", "sfa", "sfb", "", "alpha", "", "row_factors", "bias", "out")
_QUANTIZED_PRODUCT = (*calls.PRODUCT_TENSORS[:9], "next_factor")
_QUANTIZED_EXPERTS = (*calls.EXPERTS_TENSORS[:-1], *calls.INPUT_TENSORS)
_QUANTIZE = ("x", "global_scale", "")
_QUANTIZE_TOKENS = ("x", "fixed1", "fixed2")


class Kernels:
    """`launcher(binary, device)` gives the launch for one kind of call, on a GPU or an emulator."""

    def __init__(
        self,
        device_type: str,
        launcher: Callable[[Binary, torch.device], Launch],
        takes_fp8: Fp8Choice = fp8_choice.is_faster,
        has_binary: Callable[[Binary, torch.device], bool] = binaries.exists_for,
    ) -> None:
        self._has_binary = has_binary
        self._device_type, self.launcher = device_type, launcher
        self._kinds: dict[object, tuple[Call | None, Any]] = {}
        self.fp8_gated_gemm = partial(self.gated_gemm, takes_fp8=takes_fp8)
        self.fp8_gemm = partial(self.gemm, takes_fp8=takes_fp8)
        self.fp8_experts = partial(self.experts, takes_fp8=takes_fp8)

    def gated_gemm(self, *arguments: Any, takes_fp8: Fp8Choice = None) -> Tensor:
        *operands, value1, value2, row_factors, activation, limit, out_dtype = arguments[:14]
        tensors = *operands, row_factors, None, arguments[14] if len(arguments) > 14 else None
        options = out_dtype, activation, limit, takes_fp8
        return self._product(calls.PRODUCT_TENSORS, tensors, options, value1, value2)

    def gemm(self, *arguments: Any, takes_fp8: Fp8Choice = None) -> Tensor:
        a, b, sfa, sfb, alpha, value, row_factors, bias, out_dtype = arguments[:9]
        out = arguments[9] if len(arguments) > 9 else None
        tensors = a, b, None, sfa, sfb, None, alpha, None, row_factors, bias, out
        return self._product(_GEMM, tensors, (out_dtype, None, None, takes_fp8), value, 1.0)

    def experts(self, *arguments: Any, takes_fp8: Fp8Choice = None) -> Tensor:
        x, expert_ids, weights = arguments[:3]
        tensors = x, expert_ids.contiguous(), weights.contiguous(), *arguments[3:12]
        options = *arguments[12:15], arguments[15] if len(arguments) > 15 else 0, takes_fp8
        addresses, call, launch = self._admit(
            calls.experts, calls.EXPERTS_TENSORS, tensors, options
        )
        if call is None:
            return self.experts(_dense_copy(x), *arguments[1:], takes_fp8=takes_fp8)
        out = x.new_empty(*call.outputs[0][0])
        if call.end is None:
            return out.zero_()
        launch(calls.EXPERTS_START.pack(*addresses, out.data_ptr()) + call.end, (*tensors, out))
        return out

    def quantized_gated_gemm(self, *arguments: Any) -> tuple[Tensor, ...]:
        *operands, value1, value2, row_factors, activation, limit, dtype, next_factor = arguments
        tensors, options = (*operands, row_factors), (dtype, activation, limit, self._has_binary)
        (*addresses, factor), call, launch = self._admit(
            calls.quantized_product, _QUANTIZED_PRODUCT, (*tensors, next_factor), options
        )
        if call is None or call.end is None:
            return self.quantize_tokens(self.gated_gemm(*arguments[:-1]), next_factor, None)
        outputs = tuple([next_factor.new_empty(shape, dtype=kind) for shape, kind in call.outputs])
        start = factor, *map(Tensor.data_ptr, outputs), *addresses, 0, 0, value1, value2
        launch(
            calls.QUANTIZED_PRODUCT_START.pack(*start) + call.end, (next_factor, *outputs, *tensors)
        )
        return outputs

    def quantized_experts(self, *arguments: Any) -> Tensor:
        (x, expert_ids, weights), inputs = arguments[:3], arguments[16:]
        tensors = x, expert_ids.contiguous(), weights.contiguous(), *arguments[3:12]
        addresses, call, launch = self._admit(
            calls.quantized_experts, _QUANTIZED_EXPERTS, (*tensors, *inputs), arguments[12:16]
        )
        if call is None:
            return self.quantized_experts(_dense_copy(x), *arguments[1:])
        out = x.new_empty(call.outputs[0][0])
        if call.end is None:
            return out.zero_()
        start = calls.QUANTIZED_EXPERTS_START.pack(*addresses[12:], *addresses[:12], out.data_ptr())
        launch(start + call.end, (*inputs, *tensors, out))
        return out

    def quantize(self, x: Tensor, global_scale: Tensor | None, value: float) -> tuple[Tensor, ...]:
        return self._quantize(_QUANTIZE, (x, global_scale, None), value, by_token=False)

    def quantize_tokens(self, x: Tensor, *fixed: Tensor | None) -> tuple[Tensor, ...]:
        return self._quantize(_QUANTIZE_TOKENS, (x, *fixed), 1.0, by_token=True)

    def _product(
        self, names: Sequence[str], tensors: Sequence[Any], options: Sequence[Any], *values: float
    ) -> Tensor:
        addresses, call, launch = self._admit(calls.product, names, tensors, options)
        a, bias, out = tensors[0], tensors[-2], tensors[-1]
        if call is None:
            return self._product(names, (_dense_copy(a), *tensors[1:]), options, *values)
        if out is None:
            out = torch.empty(*call.outputs[0][0], dtype=options[0], device=a.device)
            addresses[-1] = out.data_ptr()
        else:
            _require_apart(out, zip(names, addresses, strict=True), call)
            torch.autograd.graph.increment_version(out)  # As any in-place operator does.
        if call.end is None:
            return out.zero_() if bias is None else out.copy_(bias)
        launch(calls.PRODUCT_START.pack(*addresses, *values) + call.end, (*tensors[:-1], out))
        return out

    def _quantize(
        self, names: Sequence[str], tensors: Sequence[Any], value: float, by_token: bool
    ) -> tuple[Tensor, ...]:
        addresses, call, launch = self._admit(calls.quantize, names, tensors, (by_token,))
        x = tensors[0]
        if call is None:
            return self._quantize(names, (_dense_copy(x), *tensors[1:]), value, by_token)
        device = x.device
        outputs = tuple(
            [torch.empty(*shape, dtype=dtype, device=device) for shape, dtype in call.outputs]
        )
        if call.end is not None:
            addresses += [*map(Tensor.data_ptr, outputs), 0][:3]
            launch(calls.QUANTIZE_START.pack(*addresses, value) + call.end, (*tensors, *outputs))
        return outputs

    def _admit(
        self,
        describe: Callable[..., Call | None],
        names: Sequence[str],
        tensors: Sequence[Tensor | None],
        options: Sequence[Any],
    ) -> tuple[list[int], Call | None, Launch]:
        """The tensors' addresses, and what has been worked out for calls like this one."""
        addresses, traits = [], [*options]
        try:
            for t in tensors:
                if t is None:
                    addresses.append(0)
                    traits.append(None)
                else:
                    addresses.append(at := t.data_ptr())
                    traits += t.dtype, t.shape, t.stride(), t.device, at and at % 16 + 1
        except RuntimeError:  # A sparse or nested tensor has no address or no strides.
            self._require_reachable(dict(zip(names, tensors, strict=False)))
            raise
        known = self._kinds.get(kind := tuple(traits))
        if known is None:
            named = dict(zip(names, tensors, strict=False))
            device = self._require_reachable(named)
            call = describe(named, *options)
            launch: Any = self.launcher(call.binary, device) if call and call.end else None
            known = call, launch
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            self._kinds[kind] = known
        return addresses, known[0], known[1]

    def _require_reachable(self, tensors: calls.Tensors) -> torch.device:
        first, device = next((name, t.device) for name, t in tensors.items())
        for name, t in tensors.items():
            if t is None:
                continue
            rules.require_dense(name, t)
            if t.device.type != self._device_type:
                rules.refuse(f"{name} must be a CUDA tensor, but is on {t.device}")
            if t.device != device:
                rules.refuse(f"{name} must be on {first}'s device, {device}, but is on {t.device}")
            memory_rules.require_memory(name, t)
        return torch.device(device)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _require_apart(out: Tensor, addresses: Iterable[tuple[str, int]], call: Call) -> None:
    """CTAs write the output while others still read."""
    start, size = out.data_ptr(), out.nbytes
    for name, address in addresses:
        if max(start, address) < min(start + size, address + call.spans.get(name, 0)):
            rules.refuse(f"out must not share memory with an input, but overlaps {name}")
