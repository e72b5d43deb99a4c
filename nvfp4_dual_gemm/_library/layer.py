"""What every layer has beside its weights: its options, and their place in its state.

The gate belongs to the layer, so a state with another gate is refused. `quantize_input` is the
caller's choice if there is one, or else the state's, or else follows the weights and the device.

The buffer `nvfp4_options` is None, unless it is there for a loader to assign on the meta device, or
a tool such as `functional_call` has assigned it. It then counts as a loaded state's would.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import migration, options
from .options import FP8, KEY, InputChoice, Options
from .packed import PackedWeight

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from typing_extensions import Self


class Layer(nn.Module):
    activation: str | None = None
    limit: float | None = None

    mesh: DeviceMesh | None = None  # The ranks over which a shard's output is summed.

    _chosen_input: InputChoice = None
    _stated_input: InputChoice = None
    _last_assigned: tuple[Tensor | None, Options | None] = None, None

    def packed(self) -> list[PackedWeight]:
        raise NotImplementedError

    def stems(self, prefix: str) -> tuple[str, ...]:
        """What the keys of this layer's weights can start with."""
        return (prefix,)

    @property
    def requested_input(self) -> InputChoice:
        """`quantize_input` as it was asked for. None leaves it to the weights and the device."""
        stated = self._stated_input
        assigned = self._buffers[KEY]
        if assigned is not None and (stored := self._read_assigned(assigned)):
            stated = stored.quantize_input
        return stated if self._chosen_input is None else self._chosen_input

    @property
    def quantize_input(self) -> InputChoice:
        """Whether the input is rounded to NVFP4, or "fp8". It can also be set, to None too."""
        requested = self.requested_input
        return self.packed()[0].gains_by_rounding if requested is None else requested

    @quantize_input.setter
    def quantize_input(self, choice: InputChoice) -> None:
        self._chosen_input, self._stated_input = options.checked_input(choice), None

    def describe_input(self) -> str:
        if self.quantize_input == FP8:
            return "FP8 or 16-bit input"
        kind = "static" if self.packed()[0].has_input_scale else "dynamic"
        return f"{kind if self.quantize_input else '16-bit'} input"

    def finish_loading(self, name: str = "") -> None:
        """Validates tensors that a loader assigned, and becomes ready. `name` is for messages."""
        prefix = options.dotted(name)
        self._heeding({prefix + KEY: self._buffers[KEY]}, prefix)
        for path, weight in self.named_modules(prefix=name):
            if weight in self.packed():
                PackedWeight.finish_loading(weight, path)  # type: ignore[arg-type]

    def _options(self) -> Options:
        return Options(self.activation, self.limit, self.requested_input)

    def _fitting_options(self, tensors: Mapping[str, Any], prefix: str) -> Options | None:
        """What `tensors` state, unless it clashes. They may be the states of smaller layers."""
        stems, found = (prefix + KEY, *self.stems(prefix)), None
        for key in tensors:
            if not (options.is_key(key) and key.startswith(stems)):
                continue
            if stored := options.read(tensors, key.removesuffix(KEY)):
                Options(self.activation, self.limit, self._chosen_input).joined(stored, key)
                found = found.joined(stored, key) if found else stored
        return found

    def _adopt(self, stored: Options | None) -> Self:
        if stored is not None:
            self._stated_input = stored.quantize_input
        self.register_buffer(KEY, None)
        return self

    def _heeding(self, tensors: Mapping[str, Any], prefix: str) -> Self:
        self._adopt(self._fitting_options(tensors, prefix))._await_loader()
        return self

    def _calibrated(self, has_input_scale: bool) -> Self:
        """A factor that the caller passes asks for rounding, until another state is loaded."""
        self._stated_input = has_input_scale or None
        return self

    def _await_loader(self) -> None:
        is_meta = self.packed()[0].weight.is_meta
        self.register_buffer(KEY, options.blank() if is_meta else None, persistent=not is_meta)

    def _read_assigned(self, assigned: Tensor) -> Options | None:
        if torch.compiler.is_compiling():  # A graph cannot follow the values, only check them.
            rounds = self._stated_input if self._chosen_input is None else self._chosen_input
            activation, limit, choice = Options(self.activation, self.limit, rounds).numbers()
            same = (assigned[0] == activation) & (assigned[1] == limit)
            fits = assigned[0].isnan() | same & ((assigned[2] == choice) | (assigned[2] == 0))
            torch._assert_async(fits, "a compiled layer must have the nvfp4_options it is given")
            return None
        if assigned is not self._last_assigned[0]:  # Reading it waits for the GPU.
            self._last_assigned = assigned, self._fitting_options({KEY: assigned}, "")
        return self._last_assigned[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._adopt(self._fitting_options(self._buffers, ""))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._await_loader()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + KEY] = self._options().tensor(self.packed()[0].weight.device)
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.upgrade_layer(self, PackedWeight)
