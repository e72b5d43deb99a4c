"""The operators of registry.py, on our kernels. They take the arguments that cpu.py's do.

This is the host's hot path. The rules are applied and a config is chosen at the first call of each
kind, and later calls only take the steps of entry.py. Nothing of a tensor's contents is kept.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import binaries, calls, entry, fp8_choice, memory_rules, rules, signatures
from .binaries import Binary
from .calls import Call, Fp8Choice
from .entry import Arguments, Filling, Kind, Launch
from .signatures import Signature

Detour = Callable[[Arguments], Any]  # Makes a call by way of others.

_MOST_KINDS = 4096  # Each number of tokens is a kind of its own.


class Kernels:
    """`launcher(binary, device)` gives the launch for one kind of call, on a GPU or an emulator."""

    def __init__(
        self,
        device_type: str,
        launcher: Callable[[Binary, torch.device], Launch],
        takes_fp8: Fp8Choice = fp8_choice.is_faster,
        has_binary: Callable[[Binary, torch.device], bool] = binaries.exists_for,
    ) -> None:
        self._device_type, self.launcher = device_type, launcher
        self._kinds: dict[object, Kind | Detour] = {}
        define = self._define
        self.gemm = define(signatures.GEMM, calls.product)
        self.gated_gemm = define(signatures.GATED_GEMM, calls.product)
        self.experts = define(signatures.EXPERTS, calls.experts)
        self.fp8_gemm = define(signatures.GEMM, partial(calls.product, takes_fp8=takes_fp8))
        self.fp8_gated_gemm = define(
            signatures.GATED_GEMM, partial(calls.product, takes_fp8=takes_fp8)
        )
        self.fp8_experts = define(signatures.EXPERTS, partial(calls.experts, takes_fp8=takes_fp8))
        self.quantize = define(signatures.QUANTIZE, partial(calls.quantize, by_token=False))
        self.quantize_tokens = define(
            signatures.QUANTIZE_TOKENS, partial(calls.quantize, by_token=True)
        )
        self.quantized_experts = define(signatures.QUANTIZED_EXPERTS, calls.quantized_experts)
        self.quantized_gated_gemm = define(
            signatures.QUANTIZED_GATED_GEMM,
            partial(calls.quantized_product, has_binary=has_binary),
            otherwise=lambda a: self.quantize_tokens(self.gated_gemm(*a[:-1]), a[-1], None),
        )

    @cached_property
    def _entry_call(self) -> Callable[..., Any]:
        return entry.load().call

    def _define(
        self,
        signature: Signature,
        describe: Callable[..., Call | None],
        otherwise: Detour | None = None,
    ) -> Callable[..., Any]:
        """`otherwise` serves where `describe` gives None. By default it copies the tokens first."""
        names, options = signature.arguments, signature.options

        def work_out(arguments: Arguments) -> Kind | Detour:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            if any(isinstance(option, Tensor) for option in arguments[options]):
                raise TypeError("an option must not be a tensor, whose value a kind would outlast")
            tensors = signature.tensors(arguments)
            device = self._require_reachable(tensors)
            call = describe(tensors, **dict(zip(names[options], arguments[options], strict=False)))
            if call is None:
                return otherwise or (lambda later: operator(*_readable(names, later)))
            return self._kind(signature, dict(zip(names, arguments, strict=False)), call, device)

        def operator(*arguments: Any) -> Any:
            return self._entry_call(self._kinds, work_out, options, arguments)

        return operator

    def _kind(
        self, signature: Signature, given: Mapping[str, Any], call: Call, device: torch.device
    ) -> Kind:
        fills = given.get("out") is not None
        made = {} if fills else dict(zip(signature.outputs, call.outputs, strict=False))
        places = {name: place for place, name in enumerate([*given, *made])}
        addresses, values = (
            bytes(places.get(name, entry.ABSENT) for name in fields)
            for fields in (signature.addresses, signature.values)
        )
        if call.end is None:
            launch: Launch = partial(_sum_nothing, signature.addresses)
        else:
            launch = self.launcher(call.binary, device)
        outputs = tuple(entry.blank(*output, device) for output in made.values())
        filling = _filling(given, call) if fills else None
        return Kind(outputs, addresses, values, call.end or b"", launch, filling)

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


def _readable(names: Sequence[str], arguments: Arguments) -> Arguments:
    """With a dense copy of the tokens, or of their routing, where kernels cannot read those."""
    x, *rest = arguments
    if not memory_rules.has_readable_rows(x):
        x = x.clone(memory_format=torch.contiguous_format)
    if "expert_ids" in names:
        rest[:2] = rest[0].contiguous(), rest[1].contiguous()
    return x, *rest


def _sum_nothing(names: Sequence[str], _call: bytes, tensors: Sequence[Tensor | None]) -> None:
    """The launch for a call with a size of zero."""
    named = dict(zip(names, tensors, strict=True))
    if (out := named.get("out")) is not None:
        out.zero_() if (bias := named.get("bias")) is None else out.copy_(bias)


def _filling(given: Mapping[str, Any], call: Call) -> Filling:
    *inputs, _ = given
    spans = array("q", [*(call.spans.get(name, 0) for name in inputs), given["out"].nbytes])

    def refuse(place: int) -> None:
        rules.refuse(f"out must not share memory with an input, but overlaps {inputs[place]}")

    return Filling(spans.tobytes(), refuse)
