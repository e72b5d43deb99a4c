"""Puts the binaries in the folder NVFP4_PREBUILT into the wheel. `make wheel` sets that."""

import os
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Prebuilt(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if folder := os.environ.get("NVFP4_PREBUILT"):
            build_data["force_include"][folder] = "nvfp4_dual_gemm/_prebuilt"
            # They are linked to neither Python nor torch, so any version of either will do.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
            build_data["pure_python"] = False
