"""Where each operator's arguments and outputs go in its struct of csrc/host/calls.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import calls

_OPTIONS = ("first_expert", "activation", "limit", "all_experts", "out_dtype")
_QUANTIZED = ("out_codes", "out_scales", "out_factors")


class Signature(NamedTuple):
    arguments: Sequence[str]  # As registry.py names them. Those with a default may be absent.
    addresses: Sequence[str]  # They begin the struct. What is no argument or output is null.
    values: Sequence[str] = ()  # They come next. What is no argument is 1.
    outputs: Sequence[str] = ("out",)

    @property
    def options(self) -> slice:
        """The arguments on whose values a kind of call rests. They stand together."""
        places = [place for place, name in enumerate(self.arguments) if name in _OPTIONS]
        return slice(places[0], places[-1] + 1) if places else slice(0)

    def tensors(self, arguments: Sequence[Any]) -> calls.Tensors:
        named = zip(self.arguments, arguments, strict=False)
        return {name: t for name, t in named if name in self.addresses}


_GATED = (
    *("a", "b1", "b2", "sfa", "sfb1", "sfb2", "alpha1", "alpha2", "value1", "value2"),
    *("row_factors", "activation", "limit", "out_dtype"),
)
_EXPERTS = (*calls.EXPERTS_TENSORS[:-1], "first_expert", "activation", "limit", "all_experts")

GEMM = Signature(
    ("a", "b", "sfa", "sfb", "alpha", "value", "row_factors", "bias", "out_dtype", "out"),
    ("a", "b", "", "sfa", "sfb", "", "alpha", "", "row_factors", "bias", "out"),
    ("value", ""),
)
GATED_GEMM = Signature((*_GATED, "out"), calls.PRODUCT_TENSORS, ("value1", "value2"))
QUANTIZED_GATED_GEMM = Signature(
    (*_GATED, "next_factor"), calls.TENSORS["quantized_gated_gemm"], GATED_GEMM.values, _QUANTIZED
)
EXPERTS = Signature(_EXPERTS, calls.EXPERTS_TENSORS)
QUANTIZED_EXPERTS = Signature((*_EXPERTS, *calls.INPUT_TENSORS), calls.TENSORS["quantized_experts"])
QUANTIZE = Signature(
    ("x", "global_scale", "value"), ("x", "global_scale", "", *_QUANTIZED), ("value",), _QUANTIZED
)
QUANTIZE_TOKENS = Signature(
    ("x", "fixed1", "fixed2"), ("x", "fixed1", "fixed2", *_QUANTIZED), ("",), _QUANTIZED
)
