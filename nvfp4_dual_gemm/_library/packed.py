"""One projection's weights as module state, which every layer is made of.

Checkpoints have row-major scales and any sizes. The kernels need blocked scales and codes that are
padded with zeros, and only one copy is kept. So the state has two forms:

    as stored   The buffers are the checkpoint's tensors under ModelOpt's names, and a loader may
                assign them. A module on the meta device is so. Each call blocks and pads them.
    ready       `weight` is padded, `weight_scale` is None and `blocked_scales` stands for it.
                Should a tool such as `functional_call` assign `weight_scale`, that is used instead.

Tools take a persistent buffer to be the state's tensor of that name, so padded codes are not one.

A ready module with no fixed input factor has a non-persistent zero as `input_scale`. The kernel
tells the two cases apart, so a captured graph follows a load that changes one into the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import inputs, memory_rules, migration, options, rules
from .checkpoint.merged import parse_merged
from .checkpoint.tensors import Projection, parse_linear, to_modelopt
from .layout import GROUP, block, unblock

if TYPE_CHECKING:
    from typing_extensions import Self

Device = torch.device | str | int | None
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]

# Those that a ready module may lack come last, or torch.export miscounts the others.
_BUFFERS = "weight", "weight_scale_2", "blocked_scales", "input_scale", "bias", "weight_scale"


def require_weight_shape(n: int, k: int) -> None:
    if n < 0 or k <= 0 or k % GROUP:
        raise ValueError(
            f"the weights must have K a positive multiple of {GROUP}, but have N = {n} and K = {k}"
        )


def _copy(t: Tensor) -> Tensor:
    """Dense and aligned, and keeps no file or fused tensor alive."""
    return t.detach().clone(memory_format=torch.contiguous_format)


def _kernels_can_read(codes: Tensor) -> bool:
    """Each matrix is dense. Those of experts may lie apart, as the halves of a fused stack do."""
    places = codes.data_ptr(), *codes.stride()[:-1]
    return codes.stride()[-2:] == (codes.shape[-1], 1) and not any(
        place % memory_rules.ALIGNMENT_BYTES for place in places
    )


class PackedWeight(nn.Module):
    """Weights of `shape`, which is (N, K), or (E, N, K) for experts. They start as zeros."""

    weight: Tensor
    weight_scale: Tensor | None
    weight_scale_2: Tensor
    input_scale: Tensor | None
    bias: Tensor | None
    blocked_scales: Tensor | None

    gains_by_rounding: bool  # It has a factor for its input, and a GPU that multiplies in FP4.

    def __init__(
        self,
        shape: Sequence[int],
        *,
        input_scale: bool = False,
        merged: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        *stack, n, k = shape
        require_weight_shape(n, k)
        self.out_features, self.in_features = n, k
        codes = torch.zeros(*stack, n, k // 2, dtype=torch.uint8, device=device)
        scales = codes.new_zeros(*stack, n, k // GROUP).view(torch.float8_e4m3fn)
        factor = codes.new_ones([n] if merged else stack, dtype=torch.float32)
        for name in _BUFFERS:
            self.register_buffer(name, None, persistent=name != "blocked_scales")
        fixed = factor.new_ones(stack) if input_scale else None
        self.hold(Projection(codes, scales, factor, fixed), copy_codes=False)

    def forward(self) -> Any:
        return self.operands()

    def fetch(self) -> Operands:
        """`operands`, for a parent. Offloading hooks bring a module's tensors when it is called."""
        if self._forward_pre_hooks or self._forward_hooks or "forward" in self.__dict__:
            return self()
        return self.operands()

    def held(self) -> Mapping[str, Any]:
        """The tensors by name, for a fraction of what nn.Module's __getattr__ costs."""
        return {**self._buffers, **self._parameters} if self._parameters else self._buffers

    def operands(self) -> Operands:
        """The padded codes, the blocked scales, the weight factor and the input factor."""
        held = self.held()
        codes, blocked = held["weight"], held["blocked_scales"]
        if held["weight_scale"] is not None:
            codes, blocked = self._padded(codes), block(held["weight_scale"])
        return codes, blocked, held["weight_scale_2"], held["input_scale"]

    def projection(self) -> Projection:
        """The state as a checkpoint has it. All but a ready module's scales are live."""
        n, k, scales = self.out_features, self.in_features, self.weight_scale
        if scales is None:
            assert self.blocked_scales is not None
            scales = unblock(self.blocked_scales, n, k // GROUP)
        codes = self.weight if self.weight_scale is not None else self.weight[..., :n, : k // 2]
        input_factor = self.input_scale if self.has_input_scale else None
        return Projection(codes, scales, self.weight_scale_2, input_factor, self.bias)

    @property
    def has_input_scale(self) -> bool:
        return (
            self.input_scale is not None and "input_scale" not in self._non_persistent_buffers_set
        )

    def hold(self, projection: Projection, *, copy_codes: bool = True) -> None:
        """Takes new buffers on the projection's device. Unless that is meta, it is then ready."""
        codes, fixed = projection.codes.detach(), projection.input_factor
        self.weight_scale_2 = _copy(projection.factor).to(codes.device)
        self.bias = None if projection.bias is None else _copy(projection.bias)
        input_scale = codes.new_zeros(codes.shape[:-2], dtype=torch.float32)
        if codes.is_meta:
            self.register_buffer("weight", _copy(codes))
            self.weight_scale, self.blocked_scales = projection.scales, None
            self.gains_by_rounding = False
            self.register_buffer("input_scale", None if fixed is None else input_scale)
            return
        padded = self._padded(codes)
        can_keep = _kernels_can_read(padded) and (padded is not codes or not copy_codes)
        kept = padded if can_keep else _copy(padded)
        self.register_buffer("weight", kept, persistent=padded is codes)
        self.weight_scale, self.blocked_scales = None, block(projection.scales.view(torch.uint8))
        self._set_input_factor(input_scale, fixed)

    def finish_loading(self, name: str = "") -> None:
        """Validates tensors that a loader assigned, and becomes ready. `name` is for messages."""
        prefix = name and name + "."
        projection = self._parse(to_modelopt(self.projection(), prefix), prefix, assign=True)
        self.hold(projection, copy_codes=False)

    def require_fit(self, projection: Projection, prefix: str) -> None:
        shape = *self.weight.shape[:-2], self.out_features, self.in_features // 2
        if projection.codes.shape != shape:
            raise ValueError(
                f"the codes under {prefix!r} must be {shape} for each projection, "
                f"but are {tuple(projection.codes.shape)}"
            )
        if (projection.bias is None) != (self.bias is None):
            raise ValueError(
                f"the checkpoint lacks {prefix}bias"
                if projection.bias is None
                else f"{prefix}bias is a bias, but the module has none"
            )

    def _padded(self, codes: Tensor) -> Tensor:
        """An expert's N is the K of its next projection. Blocked scales have the room already."""
        *stack, n, half_k = codes.shape
        rows = -n % (rules.K_MULTIPLE if stack else rules.N_MULTIPLE)
        columns = -half_k % (rules.K_MULTIPLE // 2)
        return functional.pad(codes, (0, columns, 0, rows)) if rows or columns else codes

    def _set_input_factor(self, buffer: Tensor, fixed: Tensor | None) -> None:
        buffer = buffer.zero_() if fixed is None else buffer.copy_(fixed)
        self.register_buffer("input_scale", buffer, persistent=fixed is not None)
        self._notice_device()

    def _notice_device(self) -> None:
        self.gains_by_rounding = self.has_input_scale and inputs.multiplies_in_fp4(
            self.weight.device
        )

    def _parse(self, tensors: Mapping[str, Tensor], prefix: str, assign: bool) -> Projection:
        if self.weight.dim() == 3:
            projection = parse_linear(tensors, prefix, stacked=True)
        else:
            projection = parse_merged(tensors, prefix)
        self.require_fit(projection, prefix)
        if not assign and projection.factor.dim() > self.weight_scale_2.dim():
            raise ValueError(
                f"{prefix}weight_scale_2 has a factor for each output, but the module has room "
                "for one: build it with merged=True, or load with assign=True"
            )
        return projection

    def _overwrite(self, projection: Projection) -> None:
        """Loads in place, so that a captured graph computes the new layer."""
        if self.weight_scale is not None:
            self.hold(self.projection(), copy_codes=False)
        assert self.blocked_scales is not None and self.input_scale is not None
        self.weight.copy_(self._padded(projection.codes))
        self.blocked_scales.copy_(block(projection.scales.view(torch.uint8)))
        self.weight_scale_2.copy_(projection.factor)
        if self.bias is not None and projection.bias is not None:
            self.bias.detach().copy_(projection.bias.detach())
        self._set_input_factor(self.input_scale, projection.input_factor)

    def _load(self, tensors: Mapping[str, Tensor], prefix: str, assign: bool) -> None:
        projection = self._parse(tensors, prefix, assign)
        if assign:
            self.hold(projection)
        elif not self.weight.is_meta:
            self._overwrite(projection)
        elif not projection.codes.is_meta:
            raise ValueError(f"{prefix}weight is on the meta device: pass assign=True")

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
        self._notice_device()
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
        if not options.without(state_dict, prefix):
            missing_keys += to_modelopt(self.projection(), prefix)
            return
        try:
            self._load(state_dict, prefix, bool(metadata.get("assign_to_params_buffers")))
        except ValueError as error:
            errors.append(str(error))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.upgrade_weight(self)
        self._notice_device()  # torch.load may have moved the tensors.
