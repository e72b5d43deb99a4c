"""One projection's weights as module state, which every layer is made of.

Checkpoints have row-major scales, the kernels need blocked ones, and only one copy is kept. So the
state has two forms:

    as stored   The buffers are the checkpoint's tensors under ModelOpt's names, and a loader may
                assign them. A module on the meta device is so. Each call blocks the scales.
    ready       `weight_scale` is None and `blocked_scales` stands for it. Should a tool such as
                `functional_call` assign `weight_scale`, that is used instead.

A ready module with no fixed input factor has a non-persistent zero as `input_scale`. The kernel
tells the two cases apart, so a captured graph follows a load that changes one into the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import registry, rules
from .checkpoint.tensors import Projection, parse_linear, to_modelopt
from .layout import GROUP, block, unblock

if TYPE_CHECKING:
    from typing_extensions import Self

Device = torch.device | str | int | None


def require_weight_shape(n: int, k: int) -> None:
    if n < 0 or n % rules.N_MULTIPLE or k <= 0 or k % rules.K_MULTIPLE:
        raise ValueError(
            f"the weights must have N a multiple of {rules.N_MULTIPLE} and K a positive multiple "
            f"of {rules.K_MULTIPLE}, but have N = {n} and K = {k}"
        )


def _copy(t: Tensor) -> Tensor:
    """Dense and aligned, and keeps no file or fused tensor alive."""
    return t.detach().clone(memory_format=torch.contiguous_format)


class PackedWeight(nn.Module):
    """Weights of `shape`, which is (N, K), or (E, N, K) for experts. They start as zeros.

    Calling it returns what the kernels take. Layers do call it, because that is the moment at
    which an offloading hook fetches a module's tensors.
    """

    weight: Tensor
    weight_scale: Tensor | None
    weight_scale_2: Tensor
    input_scale: Tensor | None
    bias: Tensor | None
    blocked_scales: Tensor | None

    def __init__(
        self, shape: Sequence[int], *, input_scale: bool = False, device: Device = None
    ) -> None:
        super().__init__()
        *stack, n, k = shape
        require_weight_shape(n, k)
        self.out_features, self.in_features = n, k
        codes = torch.zeros(*stack, n, k // 2, dtype=torch.uint8, device=device)
        scales = codes.new_zeros(*stack, n, k // GROUP).view(torch.float8_e4m3fn)
        ones = codes.new_ones(stack, dtype=torch.float32)
        self.register_buffer("weight", codes)
        self.register_buffer("weight_scale", scales)
        self.register_buffer("weight_scale_2", ones)
        self.register_buffer("input_scale", ones.clone() if input_scale else None)
        self.register_buffer("bias", None)
        self.register_buffer("blocked_scales", None, persistent=False)
        self.hold(self.projection(), copy_codes=False)

    def forward(self) -> Any:
        return self.operands()

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The codes, the blocked scales, the weight factor and the input factor."""
        scales = self.weight_scale
        blocked = self.blocked_scales if scales is None else block(scales)
        assert blocked is not None
        return self.weight, blocked, self.weight_scale_2, self.input_scale

    def projection(self) -> Projection:
        """The state as a checkpoint has it. All but a ready module's scales are live."""
        scales = self.weight_scale
        if scales is None:
            assert self.blocked_scales is not None
            scales = unblock(self.blocked_scales, self.out_features, self.in_features // GROUP)
        input_factor = self.input_scale if self.has_input_scale else None
        return Projection(self.weight, scales, self.weight_scale_2, input_factor, self.bias)

    @property
    def has_input_scale(self) -> bool:
        return (
            self.input_scale is not None and "input_scale" not in self._non_persistent_buffers_set
        )

    def hold(self, projection: Projection, *, copy_codes: bool = True) -> None:
        """Takes new buffers on the projection's device. Unless that is meta, it is then ready."""
        codes, fixed = projection.codes, projection.input_factor
        self.weight = _copy(codes) if copy_codes or not codes.is_contiguous() else codes
        self.weight_scale_2 = _copy(projection.factor).to(codes.device)
        self.bias = None if projection.bias is None else _copy(projection.bias)
        input_scale = codes.new_zeros((), dtype=torch.float32)
        if codes.is_meta:
            self.weight_scale, self.blocked_scales = projection.scales, None
            self.register_buffer("input_scale", None if fixed is None else input_scale)
            return
        self.weight_scale, self.blocked_scales = None, block(projection.scales.view(torch.uint8))
        if fixed is not None:
            input_scale.copy_(fixed)
        self.register_buffer("input_scale", input_scale, persistent=fixed is not None)

    def finish_loading(self, name: str = "") -> None:
        """Validates tensors that a loader assigned, and becomes ready. `name` is for messages."""
        prefix = name and name + "."
        self.hold(self._parse(to_modelopt(self.projection(), prefix), prefix), copy_codes=False)

    def require_fit(self, projection: Projection, prefix: str) -> None:
        if projection.codes.shape != self.weight.shape:
            raise ValueError(
                f"the codes under {prefix!r} must be {tuple(self.weight.shape)} for each "
                f"projection, but are {tuple(projection.codes.shape)}"
            )
        if (projection.bias is None) != (self.bias is None):
            raise ValueError(
                f"the checkpoint lacks {prefix}bias"
                if projection.bias is None
                else f"{prefix}bias is a bias, but the module has none"
            )

    def _parse(self, tensors: Mapping[str, Tensor], prefix: str) -> Projection:
        projection = parse_linear(tensors, prefix, stacked=self.weight.dim() == 3)
        self.require_fit(projection, prefix)
        return projection

    def _overwrite(self, projection: Projection) -> None:
        """Loads in place, so that a captured graph computes the new layer."""
        if self.weight_scale is not None:
            self.hold(self.projection(), copy_codes=False)
        assert self.blocked_scales is not None and self.input_scale is not None
        fixed = projection.input_factor
        self.weight.copy_(projection.codes)
        self.blocked_scales.copy_(block(projection.scales.view(torch.uint8)))
        self.weight_scale_2.copy_(projection.factor)
        if self.bias is not None and projection.bias is not None:
            self.bias.copy_(projection.bias.detach())
        input_scale = self.input_scale.zero_() if fixed is None else self.input_scale.copy_(fixed)
        self.register_buffer("input_scale", input_scale, persistent=fixed is not None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets .to(), .half() and the like move the buffers, but convert only the bias."""
        bias = self.bias

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            unconverted = moved.dtype == buffer.dtype or buffer is bias
            return moved if unconverted else buffer.to(moved.device)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        if self.weight.is_meta:
            self.hold(self.projection())
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """A ready module's scales cannot be live, so nothing is: half a new layer is wrong."""
        tensors = to_modelopt(self.projection(), prefix)
        if self.weight_scale is None:
            tensors = {key: _copy(tensor) for key, tensor in tensors.items()}
        destination.update(tensors)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes whatever `from_checkpoint` does: all of the weights or, if not strict, none."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *others)
        metadata, _strict, missing_keys, _unexpected_keys, errors = others
        if not any(key.startswith(prefix) for key in state_dict):
            missing_keys += to_modelopt(self.projection(), prefix)
            return
        try:
            projection = self._parse(state_dict, prefix)
        except ValueError as error:
            errors.append(str(error))
            return
        if metadata.get("assign_to_params_buffers"):
            self.hold(projection)
        elif not self.weight.is_meta:
            self._overwrite(projection)
        elif not projection.codes.is_meta:
            errors.append(f"{prefix}weight is on the meta device: pass assign=True")


class PackedGroup(nn.Module):
    """A gated layer. It loads all of its projections or none, under any of their names."""

    PROJECTIONS: tuple[str, ...]  # The names of its PackedWeights.

    def __init__(self, activation: str, limit: float | None) -> None:
        super().__init__()
        try:
            rules.require_gate(activation, limit)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.activation = activation
        self.limit = None if limit is None or limit == math.inf else float(limit)

    def describe_gate(self) -> str:
        activation = f", activation={self.activation}" * (self.activation != "silu")
        return activation + f", limit={self.limit}" * (self.limit is not None)

    def stems(self, prefix: str) -> tuple[str, ...]:
        """What this layer's keys can start with."""
        raise NotImplementedError

    def parse(self, tensors: Mapping[str, Tensor], prefix: str) -> list[Projection]:
        raise NotImplementedError

    def packed(self) -> list[PackedWeight]:
        return [getattr(self, name) for name in self.PROJECTIONS]

    def hold(self, projections: Sequence[Projection]) -> Self:
        for weight, projection in zip(self.packed(), projections, strict=True):
            weight.hold(projection)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Rewrites this layer's keys to those of its children, which torch loads next."""
        super()._load_from_state_dict(state_dict, prefix, *others)
        *_, unexpected_keys, errors = others
        stems = self.stems(prefix)
        unexpected_keys[:] = [key for key in unexpected_keys if not key.startswith(stems)]
        tensors = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(stems)}
        if not tensors:
            return
        try:
            renamed: dict[str, Tensor] = {}
            projections = self.parse(tensors, prefix)
            for name, projection in zip(self.PROJECTIONS, projections, strict=True):
                getattr(self, name).require_fit(projection, prefix)
                renamed |= to_modelopt(projection, f"{prefix}{name}.")
            state_dict.update(renamed)
        except ValueError as error:
            errors.append(str(error))


def token_rows(x: Tensor, weight: Tensor) -> Tensor:
    """A layer's input (..., K) as a matrix, or a refusal. Under autocast, fp32 becomes 16-bit."""
    rules.require_dense("x", x)
    k = 2 * weight.shape[-1]
    if x.dim() == 0 or x.shape[-1] != k:
        rules.refuse(f"x must have shape (..., {k}), but has {tuple(x.shape)}")
    if x.device != weight.device:
        rules.refuse(f"x must be on the module's device, {weight.device}, but is on {x.device}")
    if x.dtype not in rules.HALF_DTYPES:
        if x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rules.require_dtype("x", x, *rules.HALF_DTYPES)
    return x if x.dim() == 2 else x.reshape(-1, k)


def first_operand(
    rows: Tensor, quantize: bool, fixed1: Tensor | None, fixed2: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The a, sfa and row_factors of a layer's product."""
    return registry.quantize_tokens(rows, fixed1, fixed2) if quantize else (rows, None, None)


def describe_input(weight: PackedWeight, quantize: bool) -> str:
    return f"{('static' if weight.has_input_scale else 'dynamic') if quantize else '16-bit'} input"
