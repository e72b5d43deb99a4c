"""Builds CUDA source at first use, and caches it. `bundle` copies this file into submission.py."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_CAPABILITIES = ("8.0", "8.6", "8.7", "8.8", "8.9", "9.0a", "10.0a", "10.3a", "12.0a", "12.1a")
TARGETS = {each.rstrip("a"): each.replace(".", "") for each in _CAPABILITIES}
PTX_TARGET = "compute_80"  # The portable kernel as PTX, which the driver compiles for any GPU.
ALL_TARGETS = (PTX_TARGET, *TARGETS.values(), "120f")  # The last serves both 12.0 and 12.1.
# Hidden symbols keep two builds in one process from sharing their inline variables.
HOST_FLAGS = ("-O2", "-fvisibility=hidden")


def targets(device: torch.device | None = None) -> list[str]:
    """NVFP4_TARGET if set, else the GPU's target, else those in TORCH_CUDA_ARCH_LIST."""
    if named := os.environ.get("NVFP4_TARGET"):
        if named not in ALL_TARGETS:
            known = ", ".join(ALL_TARGETS)
            raise RuntimeError(f"NVFP4_TARGET must be one of {known}, but is {named}")
        return [named]
    if torch.cuda.is_available():
        wanted = ["{}.{}".format(*torch.cuda.get_device_capability(device))]
        found = f"{torch.cuda.get_device_name(device)} has {wanted[0]}"
    else:
        wanted = re.findall(r"\d+\.\d", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        found = "no GPU is visible, and TORCH_CUDA_ARCH_LIST names none of these to build for"
    if matches := [target for capability, target in TARGETS.items() if capability in wanted]:
        return matches
    raise RuntimeError(
        f"nvfp4_dual_gemm needs compute capability {', '.join(TARGETS)}, but {found}. "
        "`nvfp4-dual-gemm check --emulate` runs the Blackwell kernel on a CPU."
    )


def arch(target: str) -> int:
    """NVFP4_ARCH, which selects the kernels: 90, 100, 120, or 80 for those of any GPU."""
    return int(target[:-2]) * 10 if target.endswith(("a", "f")) else 80


def nvcc_flags(target: str) -> list[str]:
    code = target if target == PTX_TARGET else f"sm_{target}"
    gencode = f"-gencode=arch={code.replace('sm', 'compute')},code={code}"
    threads = ["--split-compile=16"] if target == "90a" else []  # It has the most configs.
    common = ["-I.", "-std=c++17", "-Xptxas=-v", f"-Xcompiler={','.join(HOST_FLAGS)}"]
    return [gencode, f"-DNVFP4_ARCH={arch(target)}", *common, *threads]


def toolkit(target: str = "100a") -> tuple[Path, str]:
    """The home and version of the first CUDA toolkit that is new enough for `target`."""
    minor = 9 if target in ("100a", "103a", "120f", "121a") else 8
    if home := os.environ.get("CUDA_HOME"):
        installed = [f"{home}/bin/nvcc"]
    else:
        installed = ["nvcc", "/usr/local/cuda/bin/nvcc"]
    from_pip = [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path]
    for nvcc in filter(None, map(shutil.which, installed + from_pip)):
        # It may be a wrapper script, so ask it where it lives.
        command = [os.path.realpath(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]
        steps = subprocess.run(command, capture_output=True, text=True).stderr
        version = re.findall(r"__CUDACC_VER_[A-Z]+__=(\d+)", steps)[:3]
        if [int(part) for part in version] >= [12, minor]:
            top = re.search(r" TOP=(.*)", steps)
            return Path(top[1] if top else Path(nvcc).parents[1]).resolve(), ".".join(version)
    raise RuntimeError(
        f"nvfp4_dual_gemm needs nvcc 12.{minor} or later with g++, and found none at {installed} "
        "or from pip. Point CUDA_HOME at a CUDA toolkit, or run "
        "`pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]>=13,<14'` (our `nvcc` extra)."
    )


def cache_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    return root.resolve() / "nvfp4_dual_gemm"


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keeps other threads and processes out of a folder of the cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Unlike a lock file, it dies with its owner.
            yield
    except OSError as error:
        raise RuntimeError(
            f"nvfp4_dual_gemm cannot build in {cache_root()}: {error}. "
            "Set TORCH_EXTENSIONS_DIR to a folder on a local disk."
        ) from error


def name_for(label: str, *inputs: object) -> str:
    return f"{label}_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


def is_whole(library: Path) -> bool:
    """A library ends with its own hash, since loading a damaged one can kill the process."""
    image = library.read_bytes() if os.path.isfile(library) else b""
    return image[-32:] == hashlib.sha256(image[:-32]).digest()


def cached(
    name: str, target: str, sources: Mapping[str, str], command: Callable[[Path, Path], list[str]]
) -> Path:
    """name.so from the cache. If it is not there, `command(toolkit, folder)` must make it.

    That runs in a new folder with `sources` in it, so the library appears whole or not at all.
    """
    library = cache_root() / name / f"{name}.so"
    if is_whole(library):
        return library
    cuda, log = toolkit(target)[0], library.with_name("build.log")
    environment = os.environ | {
        "CUDA_HOME": str(cuda),
        "PYTORCH_NVCC": f"'{(cuda / 'bin/nvcc').resolve()}'",  # conda's fails through its link.
        "PATH": f"{os.environ.get('PATH', os.defpath)}:{sysconfig.get_path('scripts')}",
        "PYTHONPATH": ":".join(map(os.path.abspath, sys.path)),
    }
    with holding(library.parent):
        if is_whole(library):
            return library
        for abandoned in library.parent.glob("tmp*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder, log.open("w") as out:
            for file, text in sources.items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_text(text.lstrip("\n"), encoding="utf-8")
            words = command(cuda, Path(folder))
            if subprocess.call(words, cwd=folder, env=environment, stdout=out, stderr=out):
                errors = re.findall(r"(?im)^.*(?:error ?:|fatal|not found).*", log.read_text())
                raise RuntimeError(
                    f"nvfp4_dual_gemm failed to build with the toolkit in {cuda}. It needs ninja "
                    "and a g++ that this nvcc accepts. CUDA_HOME picks another toolkit, and "
                    f"TORCH_EXTENSIONS_DIR another folder. From {log}:\n" + "\n".join(errors[:20])
                )
            built = Path(folder, library.name)
            image = built.read_bytes()
            built.write_bytes(image + hashlib.sha256(image).digest())
            built.replace(library)
    return library


def build(target: str, sources: Mapping[str, str], launcher: str, kernels: Sequence[str]) -> Path:
    """A torch extension, by load_inline: g++ compiles `launcher`, and nvcc the `kernels`."""
    if torch.version.cuda is None:
        raise RuntimeError(f"nvfp4_dual_gemm needs a CUDA build of torch, not {torch.__version__}")
    recipe = {
        "cpp_sources": f'#include "{launcher}"',
        "cuda_sources": [f'#include "{file}"' for file in kernels],
        "extra_cflags": [*HOST_FLAGS, "-I."],
        "extra_cuda_cflags": nvcc_flags(target),
        "with_cuda": True,
        "no_implicit_headers": True,
        "is_python_module": False,
        "verbose": True,
    }
    settings = torch.__version__, os.environ.get("CUDA_HOME"), cache_root()
    name = name_for(f"nvfp4_{target}", sources, recipe, settings)

    def in_a_child(cuda: Path, folder: Path) -> list[str]:
        """torch fixes its CUDA_HOME at import, and needs a sys.stdout."""
        arguments = recipe | {"name": name, "build_directory": str(folder)}
        if runtime := next(cuda.glob("lib*/libcudart.so.*"), None):
            (folder / "libcudart.so").symlink_to(runtime)  # pip's toolkit lacks this name.
            arguments["extra_ldflags"] = ["-L.", f"'-Wl,-rpath,{runtime.parent}'"]
        script = (
            "import json, sys; from torch.utils.cpp_extension import load_inline\n"
            "load_inline(**json.loads(sys.argv[1]))"
        )
        return [sys.executable, "-c", script, json.dumps(arguments)]

    return cached(name, target, sources, in_a_child)


def load(library: Path) -> Any:
    """The operators that `library` registers under the name TORCH_EXTENSION_NAME."""
    torch.ops.load_library(str(library))
    return getattr(torch.ops, library.stem)
