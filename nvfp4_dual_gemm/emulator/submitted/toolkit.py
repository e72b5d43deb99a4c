"""Sets the real CUDA toolkit up to build for the emulator, in this process and in its children.

nvcc is asked for PTX beside whatever it was to make, and the linker takes the emulator for CUDA's
libraries. Nothing else differs, so it does not matter who runs the build, or how.
"""

import contextlib
import os
import re
import shlex
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from nvfp4_dual_gemm.emulator import build, cache, ninja
from nvfp4_dual_gemm.emulator.ninja import Step
from nvfp4_dual_gemm.emulator.source import target_flags

NO_CUTLASS = "is not installed, and an empty file stood in for it"

_HERE = Path(__file__).resolve().parent
_TORCH = Path(torch.__file__).parent
_LIBRARIES = ("cuda", "cudart", "cublas", "cublasLt")  # Files often link cuBLAS and never call it.
# With a version of their own, these are not mistaken for those of the libcudart that torch loads.
_EXPORTS = """EMULATOR {
  global: cu*; __cuda*; emulator_*; __wrap_*; extern "C++" { c10::cuda::*; at::cuda::*; };
  local: *;
};"""
_LINKER = """#!/bin/sh
case " $* " in *" -shared "*) set -- {link} "$@" ;; esac
exec {compiler} "$@"
"""


def runtime() -> Path:
    """The core as a library that all extensions share, with the stand-ins for torch's GPU."""
    if torch.version.cuda is None:
        raise RuntimeError(f"a submission needs a CUDA build of torch, not {torch.__version__}")
    folders = (build.CORE, build.cuda_include(), _TORCH / "include")
    command = [build.compiler(), "-std=c++20", *build.HOST_FLAGS, *(f"-I{f}" for f in folders)]
    libraries = [_TORCH / "lib" / name for name in ("libc10.so", "libtorch_cpu.so")]
    steps = [
        *(
            Step(f"{unit}.o", [*command, "-c", f"{unit}.cpp", "-o", f"{unit}.o"], "compile its GPU")
            for unit in ("torch", "refusals")
        ),
        build.link_step(
            ["torch.o", "refusals.o"], ["-Wl,--version-script=exports", *libraries], "link its GPU"
        ),
    ]
    files = {
        "torch.cpp": "".join(f'#include "{file}"\n' for file in sorted(_HERE.glob("*.cpp"))),
        "refusals.cpp": _refusals(),
        "exports": _EXPORTS,
        "identity": torch.__version__,
    }
    return ninja.build("runtime", steps, files) / "kernel.so"


@contextlib.contextmanager
def installed(library: Path, file: Path, arch: int) -> Iterator[None]:
    """Points the environment at `library`, and at a folder for what `file` builds."""
    link = [*build.WRAP_FLAGS, "-Wl,--push-state,--no-as-needed", str(library), "-Wl,--pop-state"]
    files = {
        "identity": f"{file} {arch} {os.environ.get('CPATH')}",
        "bin/emulated-g++": _LINKER.format(
            link=f'{shlex.join(link)} "-L${{0%/*}}/../lib"', compiler=shlex.quote(build.compiler())
        ),
        **{f"lib/lib{name}.so": "/* An empty linker script. */" for name in _LIBRARIES},
        # The contest's runner has CUTLASS, and many files include it without using it.
        **{
            f"include/{header}": f'#warning "{header} {NO_CUTLASS}"\n'
            for header in re.findall(
                r'#\s*include\s*[<"](cut(?:e|lass)/[\w/]+\.\w+)', file.read_text(errors="replace")
            )
        },
    }
    with cache.folder("submission", files) as folder:
        (folder / "bin/emulated-g++").chmod(0o755)
        for abandoned in folder.glob("built/*/lock"):  # torch would wait on it for ever.
            abandoned.unlink()

        def extended(name: str, *folders: object) -> str:
            return ":".join(map(str, filter(None, (os.environ.get(name), *folders))))

        from_pip = sorted(_TORCH.parent.glob("nvidia/*/include"))  # torch's headers need cuBLAS's.
        os.environ |= {
            "CUDA_HOME": str(build.toolkit()[0]),
            "PYTORCH_NVCC": shlex.quote(str(build.nvcc())),
            "NVCC_APPEND_FLAGS": " ".join(target_flags(arch)),
            "CXX": "emulated-g++",
            "PATH": extended("PATH", folder / "bin", sysconfig.get_path("scripts")),
            "CPLUS_INCLUDE_PATH": extended("CPLUS_INCLUDE_PATH", *from_pip, folder / "include"),
            "TORCH_CUDA_ARCH_LIST": f"{arch // 10}.0",
            "TORCH_EXTENSIONS_DIR": str(folder / "built"),
        }
        yield


def _refusals() -> str:
    """A function for every CUDA call, which the core's own replaces if there is one."""
    headers = (build.cuda_include() / name for name in ("cuda.h", "cuda_runtime_api.h"))
    text = "".join(header.read_text(errors="replace") for header in headers)
    names = sorted(set(re.findall(r"\bcu(?:da)?[A-Z]\w+(?:(?=\()|_v\d\b)", text)))
    return 'extern "C" int emulator_refuse(const char*);\n' + "".join(
        f'extern "C" __attribute__((weak, visibility("default"))) int {name}() '
        f'{{ return emulator_refuse("{name}"); }}\n'
        for name in names
    )
