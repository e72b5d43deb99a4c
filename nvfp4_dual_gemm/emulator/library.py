"""The library's operators on an emulated GPU, through the same rules and calls as on a real one."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_dual_gemm._library import calls
from nvfp4_dual_gemm._library.binaries import Binary, Decision, all_for
from nvfp4_dual_gemm._library.kernels import Kernels
from nvfp4_dual_gemm.emulator import api
from nvfp4_dual_gemm.emulator.report import Report
from nvfp4_dual_gemm.emulator.source import TARGETS

_ENTRY = Path(__file__).with_name("entries") / "library.cu"
_WORKSPACE_ALIGNMENT = 256


class EmulatedKernels(Kernels):
    """Takes CPU tensors. `options` go to `call`, and `reports` has one for each call made.

    Every call that may take FP8 does.
    """

    def __init__(
        self, config: str = "", call: Callable[..., Report] = api.call, **options: Any
    ) -> None:
        built = all_for(TARGETS[options.get("arch", 100)])
        super().__init__(
            "cpu",
            lambda binary, _: partial(self._launch, binary),
            takes_fp8=lambda *_: True,
            has_binary=lambda binary, _: binary in built,
        )
        self._config, self._call, self._options = config, call, options
        self.reports: list[Report] = []
        self.decision = Decision()  # The latest.

    def _launch(self, binary: Binary, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        arguments: dict[str, Any] = dict(
            zip(calls.TENSORS[binary.operation], tensors, strict=False)
        )
        outputs = calls.spoil_outputs(binary, tensors)
        arguments["call"] = torch.frombuffer(bytearray(call), dtype=torch.uint8)
        arguments["decision"] = torch.frombuffer(self.decision, dtype=torch.uint8)
        options = {
            "writable": [*outputs, "workspace"],
            "defines": _defines(binary),
            **self._options,
        }
        self._call(_ENTRY, {**arguments, "config": self._config}, **options)
        if size := self.decision.workspace_bytes:
            arguments["workspace"] = _workspace(size)
        self.reports.append(self._call(_ENTRY, arguments, **options))


class EmulatedGpu:
    """A Subject of _library/checking.py. `options` go to `api.call`."""

    device = torch.device("cpu")

    def __init__(self, target: str, **options: Any) -> None:
        # Hopper's kernel needs wgmma, which the emulator lacks.
        known = {name: arch for arch, name in TARGETS.items() if arch != 90}
        if target not in known:
            raise RuntimeError(f"the target must be one of {', '.join(known)}, but is {target}")
        self.name, self.target = f"an emulated sm_{target}", target
        self._options = {"arch": known[target], **options}

    def config_names(self, binary: Binary) -> list[str]:
        return config_names(binary, **self._options)

    def kernels(self, config: str, decision: Decision) -> Kernels:
        kernels = EmulatedKernels(config, **self._options)
        kernels.decision = decision
        return kernels


def config_names(binary: Binary, **options: Any) -> list[str]:
    return api.config_names(path=_ENTRY, defines=_defines(binary), **options)


def chosen_config(binary: Binary, call: bytes) -> str:
    """On a B200. Nothing runs, so no address in the call is read."""
    decision = Decision()
    structs = {"call": bytearray(call), "decision": decision}
    arguments = {name: torch.frombuffer(each, dtype=torch.uint8) for name, each in structs.items()}
    api.call(_ENTRY, {**arguments, "config": ""}, defines=_defines(binary))
    return config_names(binary)[decision.config]


def _workspace(size: int) -> Tensor:
    """It starts as NaN. As a tensor, it may be touched only after griddepcontrol.wait."""
    room = torch.full((size + _WORKSPACE_ALIGNMENT,), 0xFF, dtype=torch.uint8)
    return room[-room.data_ptr() % _WORKSPACE_ALIGNMENT :][:size]


def _defines(binary: Binary) -> list[str]:
    return [f"NVFP4_SOURCE={binary.source}", *binary.defines]
