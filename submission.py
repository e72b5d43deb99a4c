#!POPCORN leaderboard modal_nvfp4_dual_gemm
#!POPCORN gpu B200
"""C = silu(A @ B1.T) * (A @ B2.T) on NVFP4 operands, in one launch on Hopper or Blackwell.

This file stands alone: it needs torch, ninja and nvcc. It builds at the first call, or beforehand
under `python submission.py`. The CUDA below the Python is generated from the project's csrc/.
"""

import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

_TARGETS = {"9.0": "90a", "10.0": "100a", "10.3": "103a"}  # By compute capability.
_SUPPORTED = "9.0 (H100, H200), 10.0 (B200) or 10.3 (B300)"


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """Takes the contest's ten tensors, fills the last and returns it."""
    a, b1, b2, _sfa, _sfb1, _sfb2, sfa_blocked, sfb1_blocked, sfb2_blocked, c = data
    _operators().run.default(a, b1, b2, sfa_blocked, sfb1_blocked, sfb2_blocked, c)
    return c


@functools.cache
def _operators() -> Any:
    """The operators of csrc/submission.cpp. `run` takes the name of a config as an extra."""
    return _load(_build(_targets()[0], _SOURCES))


def _targets(device: torch.device | None = None) -> list[str]:
    """What to build for: the GPU present, or with none, what TORCH_CUDA_ARCH_LIST names."""
    if torch.cuda.is_available():
        wanted = ["{}.{}".format(*torch.cuda.get_device_capability(device))]
        found = f"{torch.cuda.get_device_name(device)} has {wanted[0]}"
    else:
        wanted = re.findall(r"\d+\.\d", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        found = "no GPU is visible, and TORCH_CUDA_ARCH_LIST names none of these to build for"
    if targets := [target for capability, target in _TARGETS.items() if capability in wanted]:
        return targets
    raise RuntimeError(
        f"nvfp4_dual_gemm needs compute capability {_SUPPORTED}, but {found}. "
        "`nvfp4-dual-gemm check --emulate` runs the Blackwell kernel on a CPU."
    )


def _toolkit(target: str = "100a") -> tuple[Path, str]:
    """The home and version of the first CUDA toolkit that is new enough for `target`."""
    minor = 8 if target == "90a" else 9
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


def _cache_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    return root.resolve() / "nvfp4_dual_gemm"


def _build(
    target: str,
    sources: Mapping[str, str],
    launcher: str = "submission.cpp",
    kernels: Sequence[str] = ("kernels.cu",),
) -> Path:
    """Returns the shared library made of `sources`, building it unless it is in the cache."""
    if torch.version.cuda is None:
        raise RuntimeError(f"nvfp4_dual_gemm needs a CUDA build of torch, not {torch.__version__}")
    toolkit = _toolkit(target)
    sources = {file: text.lstrip("\n") for file, text in sources.items()}
    # Hidden symbols keep two builds in one process from sharing their inline variables.
    flags = ["-O2", "-fvisibility=hidden"]
    recipe = {
        "cpp_sources": f'#include "{launcher}"',
        "cuda_sources": [f'#include "{file}"' for file in kernels],
        "extra_cflags": flags,
        "extra_cuda_cflags": [
            f"-gencode=arch=compute_{target},code=sm_{target}",
            f"-DNVFP4_ARCH={90 if target == '90a' else 100}",
            *("-std=c++17", "-Xptxas=-v", f"-Xcompiler={','.join(flags)}"),
        ],
    }
    identity = repr((sources, recipe, toolkit, torch.__version__, _cache_root()))
    name = f"nvfp4_sm{target}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    library = _cache_root() / name / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.with_name("lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Unlike a lock file, it dies with its owner.
            if not library.exists():
                _compile(library, sources, recipe, toolkit[0])
    return library


def _compile(library: Path, sources: Mapping[str, str], recipe: dict[str, Any], cuda: Path) -> None:
    """Runs load_inline in a new folder, so that `library` appears whole or not at all.

    It runs in a child, because torch fixes its CUDA_HOME at import and needs a sys.stdout.
    """
    for abandoned in library.parent.glob("tmp*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        for file, text in sources.items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file).write_text(text, encoding="utf-8")
        link_flags = []
        if runtime := next(cuda.glob("lib*/libcudart.so.*"), None):
            Path(folder, "libcudart.so").symlink_to(runtime)  # pip's toolkit lacks this name.
            link_flags = ["-L.", f"'-Wl,-rpath,{runtime.parent}'"]
        arguments = recipe | {
            "name": library.stem,
            "build_directory": folder,
            "extra_include_paths": [folder],
            "extra_ldflags": link_flags,
            "no_implicit_headers": True,
            "is_python_module": False,
            "verbose": True,
        }
        environment = os.environ | {
            "CUDA_HOME": str(cuda),
            "PYTORCH_NVCC": f"'{(cuda / 'bin/nvcc').resolve()}'",  # conda's fails through its link.
            "PATH": f"{os.environ.get('PATH', os.defpath)}:{sysconfig.get_path('scripts')}",
            "PYTHONPATH": ":".join(map(os.path.abspath, sys.path)),
        }
        script = (
            "import json, sys; from torch.utils.cpp_extension import load_inline\n"
            "load_inline(**json.loads(sys.argv[1]))"
        )
        log = library.with_name("build.log")
        with log.open("w") as output:
            command = [sys.executable, "-c", script, json.dumps(arguments)]
            child = subprocess.run(command, env=environment, stdout=output, stderr=output)
        if child.returncode:
            errors = re.findall(r"(?im)^.*(?:error ?:|fatal|not found).*", log.read_text())
            raise RuntimeError(
                f"nvfp4_dual_gemm failed to build with the toolkit in {cuda}. It needs ninja and a "
                f"g++ that this nvcc accepts; CUDA_HOME picks another toolkit. From {log}:\n"
                + "\n".join(errors[:20])
            )
        Path(folder, library.name).replace(library)


def _load(library: Path) -> Any:
    torch.ops.load_library(str(library))
    return getattr(torch.ops, library.stem)


# BEGIN GENERATED by `nvfp4-dual-gemm bundle`: edit csrc/, not this.
_SOURCES: dict[str, str] = {}

_SOURCES["common/error.h"] = r"""
// Host errors. All are exceptions, which reach Python as RuntimeError: nothing here aborts.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace nvfp4 {

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else {
    return std::string(part);
  }
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error((std::string("nvfp4_dual_gemm: ") + ... + to_text(parts)));
}

// The message is put together only on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

inline void check_cuda(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail(call, " failed: ", cudaGetErrorString(status));
}

#define NVFP4_CHECK_CUDA(call) ::nvfp4::check_cuda(call, #call)

}  // namespace nvfp4
"""

_SOURCES["common/problem.h"] = r"""
// One call, after its arguments have been checked: what every kernel may assume.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

// Rows of E2M1 codes, two to a byte. The address and both strides are positive multiples of 16.
struct Codes {
  const void* data;
  int64_t row_stride_bytes;
  int64_t batch_stride_bytes;
};

// E4M3 scales, one for each 16 codes, in blocks of 512 bytes that serve 128 rows by 64 of K. The
// blocks of a batch are dense, K fastest. The address and the stride are positive multiples of 16.
struct Scales {
  const void* data;
  int64_t batch_stride_bytes;
};

// Multiplies one of the two products: by `value`, and by `*on_device` too unless that is null.
struct Factor {
  const float* on_device = nullptr;
  float value = 1.0f;

  __device__ float read() const { return on_device ? value * *on_device : value; }
};

enum class OutputType : int { kFloat16, kBfloat16 };

// c = silu(alpha1 * a @ b1.T) * (alpha2 * a @ b2.T), for each of l batches.
struct Problem {
  int m, n, k, l;  // Any may be zero. n is a multiple of 8, and k of 64.
  Codes a, b1, b2;
  Scales sfa, sfb1, sfb2;
  void* c;  // Dense (l, m, n), at a multiple of 16 bytes.
  OutputType output_type = OutputType::kFloat16;
  Factor alpha1, alpha2;
};

}  // namespace nvfp4
"""

_SOURCES["checks/tensor.h"] = r"""
// The rules that any launcher holds a tensor to. A refusal names the argument, the rule and the
// value. Nothing here sees torch, so the emulator refuses exactly what a GPU build does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/problem.h"

namespace nvfp4 {

inline constexpr int kMaxRank = 6;

struct TensorView {
  void* data;
  const char* dtype;  // As torch prints it, without "torch.".
  int device;         // The CUDA ordinal, or -1 for anything else.
  int rank;           // May exceed kMaxRank; the further dimensions are then left out.
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // In elements.
};

namespace checks {

using Dims = std::initializer_list<int64_t>;

inline constexpr int kAlignmentBytes = 16;       // What TMA asks of addresses and strides.
inline constexpr int64_t kMaxSize = 2000000000;  // Still an int when rounded up to whole tiles.

inline std::string tuple_text(const int64_t* values, int count) {
  std::string text = "(";
  for (int i = 0; i < std::min(count, kMaxRank); ++i) text += (i ? ", " : "") + to_text(values[i]);
  return text + (count > kMaxRank ? ", ...)" : ")");
}

inline bool is_empty(const TensorView& t) {
  return std::count(t.sizes, t.sizes + std::min(t.rank, kMaxRank), 0) > 0;
}

// `t` must be on the GPU that holds the call's first argument.
inline void require_device(const char* name, const TensorView& t, const char* first_name,
                           const TensorView& first) {
  require(t.device >= 0, name, " must be a CUDA tensor, but is not on a GPU");
  require(t.device == first.device, name, " must be on ", first_name,
          "'s device, cuda:", first.device, ", but is on cuda:", t.device);
}

inline void require_dtype(const char* name, const TensorView& t, std::string_view dtype) {
  require(t.dtype == dtype, name, " must have dtype ", dtype, ", but has ", t.dtype);
}

// `axes` spells the shape out for the reader, as in "(M, K/2, L)".
inline void require_rank(const char* name, const TensorView& t, int rank, const char* axes) {
  if (t.rank == rank) return;
  fail(name, " must have shape ", axes, ", but has ", tuple_text(t.sizes, t.rank));
}

inline void require_shape(const char* name, const TensorView& t, Dims shape, const char* axes) {
  const int rank = static_cast<int>(shape.size());
  if (t.rank == rank && std::equal(shape.begin(), shape.end(), t.sizes)) return;
  fail(name, " must have shape ", axes, " = ", tuple_text(shape.begin(), rank), ", but has ",
       tuple_text(t.sizes, t.rank));
}

// Holds the leading dimensions to `strides`. One of size 1 is never stepped along, so it is free.
inline void require_strides(const char* name, const TensorView& t, Dims strides,
                            const char* order) {
  if (is_empty(t)) return;
  const int count = static_cast<int>(strides.size());
  for (int i = 0; i < count; ++i) {
    if (t.sizes[i] == 1 || t.strides[i] == strides.begin()[i]) continue;
    fail(name, " must lie in memory as ", order, ", with strides ",
         tuple_text(strides.begin(), count), ", but has ", tuple_text(t.strides, count));
  }
}

inline void require_aligned(const char* name, const TensorView& t) {
  if (is_empty(t)) return;
  require(t.data != nullptr, name, " must have memory, but its address is null");
  const auto excess = reinterpret_cast<uintptr_t>(t.data) % kAlignmentBytes;
  require(excess == 0, name, " must start at a multiple of 16 bytes, but starts ", excess,
          " past one");
}

// Returns the size called `axis`, which the argument `name` gave.
inline int checked_size(const char* name, const char* axis, int64_t size, int multiple_of = 1) {
  require(size % multiple_of == 0, name, " must have ", axis, " a multiple of ", multiple_of,
          ", but has ", axis, " = ", size);
  require(size <= kMaxSize, name, " must have ", axis, " at most ", kMaxSize, ", but has ", axis,
          " = ", size);
  return static_cast<int>(size);
}

// The stride of dimension `dim` of a tensor of bytes, or `dense` where no step is ever taken.
inline int64_t checked_stride(const char* name, const TensorView& t, int dim, const char* what,
                              int64_t dense, int64_t least = kAlignmentBytes) {
  if (is_empty(t)) return kAlignmentBytes;
  if (dim >= t.rank || t.sizes[dim] == 1) return dense;
  const int64_t stride = t.strides[dim];
  require(stride >= least && stride % kAlignmentBytes == 0, name, " must have a ", what,
          " stride that is a multiple of 16 bytes and at least ", least, ", but has ", stride);
  return stride;
}

// Takes (rows, K/2) or (rows, K/2, L), with the shape and dtype already checked.
inline Codes checked_codes(const char* name, const TensorView& t) {
  require(is_empty(t) || t.strides[1] == 1, name, " must have stride 1 along K, but has ",
          t.strides[1]);
  require_aligned(name, t);
  const int64_t row_stride = checked_stride(name, t, 0, "row", t.sizes[1], t.sizes[1]);
  return {t.data, row_stride, checked_stride(name, t, 2, "batch", t.sizes[0] * row_stride)};
}

// CTAs write the output while others still read, so it may not lie within the span of an input,
// whose elements are bytes. The output is dense, and its elements take two bytes.
inline void require_apart(const char* output_name, const TensorView& output, const char* name,
                          const TensorView& input) {
  if (is_empty(output) || is_empty(input)) return;
  const auto begin = [](const TensorView& t) { return reinterpret_cast<uintptr_t>(t.data); };
  const auto end = [&](const TensorView& t, int element_bytes) {
    int64_t last = 0;
    for (int i = 0; i < t.rank; ++i) last += (t.sizes[i] - 1) * t.strides[i];
    return begin(t) + (last + 1) * element_bytes;
  };
  require(end(output, 2) <= begin(input) || end(input, 1) <= begin(output), output_name,
          " must not share memory with an input, but overlaps ", name);
}

}  // namespace checks
}  // namespace nvfp4
"""

_SOURCES["checks/contest.h"] = r"""
// Turns the contest's tensors into a Problem, or refuses them.
#pragma once

#include "checks/tensor.h"
#include "common/problem.h"

namespace nvfp4 {
namespace checks {

inline Scales checked_blocked_scales(const char* name, const TensorView& t, int64_t rows, int k,
                                     int l) {
  const int64_t row_blocks = (rows + 127) / 128, k_blocks = k / 64, block_bytes = 512;
  require_dtype(name, t, "float8_e4m3fn");
  require_shape(name, t, {32, 4, row_blocks, 4, k_blocks, l},
                "(32, 4, ceil(rows/128), 4, K/64, L)");
  require_strides(name, t, {16, 4, k_blocks * block_bytes, 1, block_bytes},
                  "(L, rows/128, K/64, 32, 4, 4), which clone() keeps and contiguous() does not");
  require_aligned(name, t);
  return {t.data, checked_stride(name, t, 5, "batch", row_blocks * k_blocks * block_bytes)};
}

}  // namespace checks

// Takes a, b1, b2, their blocked scales, and c.
inline Problem contest_problem(const TensorView (&t)[7]) {
  using namespace checks;
  static constexpr const char* kNames[] = {
      "a", "b1", "b2", "sfa_blocked", "sfb1_blocked", "sfb2_blocked", "c"};
  const auto& [a, b1, b2, sfa, sfb1, sfb2, c] = t;
  for (int i = 0; i < 7; ++i) require_device(kNames[i], t[i], "a", a);
  for (int i = 0; i < 3; ++i) require_dtype(kNames[i], t[i], "float4_e2m1fn_x2");

  Problem p;
  require_rank("a", a, 3, "(M, K/2, L)");
  require_rank("b1", b1, 3, "(N, K/2, L)");
  p.m = checked_size("a", "M", a.sizes[0]);
  p.k = checked_size("a", "K", 2 * a.sizes[1], 64);
  p.l = checked_size("a", "L", a.sizes[2]);
  p.n = checked_size("b1", "N", b1.sizes[0], 8);
  require_shape("b1", b1, {p.n, p.k / 2, p.l}, "(N, K/2, L)");
  require_shape("b2", b2, {p.n, p.k / 2, p.l}, "(N, K/2, L)");

  p.a = checked_codes("a", a);
  p.b1 = checked_codes("b1", b1);
  p.b2 = checked_codes("b2", b2);
  p.sfa = checked_blocked_scales(kNames[3], sfa, p.m, p.k, p.l);
  p.sfb1 = checked_blocked_scales(kNames[4], sfb1, p.n, p.k, p.l);
  p.sfb2 = checked_blocked_scales(kNames[5], sfb2, p.n, p.k, p.l);

  require_dtype("c", c, "float16");
  require_shape("c", c, {p.m, p.n, p.l}, "(M, N, L)");
  require_strides("c", c, {p.n, 1, int64_t{p.m} * p.n}, "(L, M, N)");
  require_aligned("c", c);
  for (int i = 0; i < 6; ++i) require_apart("c", c, kNames[i], t[i]);
  p.c = c.data;
  return p;
}

}  // namespace nvfp4
"""

_SOURCES["checks/torch_view.h"] = r"""
// What the checks need to know of a torch tensor.
#pragma once

#include <ATen/core/TensorBase.h>

#include "checks/tensor.h"

namespace nvfp4 {

inline const char* dtype_name(c10::ScalarType type) {
  using Type = c10::ScalarType;
  static constexpr std::pair<Type, const char*> kNames[] = {
      {Type::Float4_e2m1fn_x2, "float4_e2m1fn_x2"},
      {Type::Float8_e4m3fn, "float8_e4m3fn"},
      {Type::Float8_e5m2, "float8_e5m2"},
      {Type::Float8_e8m0fnu, "float8_e8m0fnu"},
      {Type::Half, "float16"},
      {Type::BFloat16, "bfloat16"},
      {Type::Float, "float32"},
      {Type::Double, "float64"},
      {Type::Byte, "uint8"},
      {Type::Char, "int8"},
      {Type::Int, "int32"},
      {Type::Long, "int64"},
  };
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return c10::toString(type);
}

inline TensorView view_of(const at::TensorBase& tensor) {
  TensorView view{nullptr, "none", -1};
  if (!tensor.is_cuda()) return view;  // That is the first thing refused. None arrives here too.
  view.dtype = dtype_name(tensor.scalar_type());
  view.device = tensor.get_device();
  view.data = tensor.data_ptr();
  view.rank = static_cast<int>(tensor.dim());
  std::copy_n(tensor.sizes().begin(), std::min(view.rank, kMaxRank), view.sizes);
  std::copy_n(tensor.strides().begin(), std::min(view.rank, kMaxRank), view.strides);
  return view;
}

}  // namespace nvfp4
"""

_SOURCES["common/plan.h"] = r"""
// The seam between kernels and launchers. An architecture turns a Problem into a Plan and launches
// nothing; a launcher decides where the Plan runs and knows no kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.h"
#include "common/problem.h"

namespace nvfp4 {

struct Plan {
  const void* kernel = nullptr;  // Null when the output is empty.
  unsigned ctas = 0;
  unsigned ctas_per_cluster = 1;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  alignas(128) unsigned char params[1152];  // The kernel's only argument.
};

// Plans `problem` for the current device. An empty `config` asks for the best one for the shape.
Plan plan(const Problem& problem, std::string_view config = {});

// The tile configs of this build. Each computes every Problem.
std::vector<std::string> config_names();

template <class Params>
Plan make_plan(void (*kernel)(Params), const Params& params, int64_t ctas,
               unsigned ctas_per_cluster, unsigned threads, unsigned shared_bytes) {
  static_assert(sizeof(Params) <= sizeof(Plan::params));
  require(ctas <= INT32_MAX, "c must fit a grid of 2^31 - 1 CTAs, but needs ", ctas);
  Plan plan{reinterpret_cast<const void*>(kernel), static_cast<unsigned>(ctas), ctas_per_cluster,
            threads, shared_bytes};
  std::memcpy(plan.params, &params, sizeof params);
  return plan;
}

// Raising a kernel's limit takes the host almost a microsecond, so a run of launches does it once.
// A kernel asks for the same amount at every launch.
inline void allow_shared_memory(const Plan& plan) {
  thread_local std::pair<const void*, int> allowed;  // The latest kernel, and its device.
  int device;
  NVFP4_CHECK_CUDA(cudaGetDevice(&device));
  if (allowed == std::pair(plan.kernel, device)) return;
  NVFP4_CHECK_CUDA(cudaFuncSetAttribute(plan.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        plan.shared_bytes));
  allowed = {plan.kernel, device};
}

// Enqueues `plan`. The caller sets where in `launch`, and may add one attribute of its own.
inline void enqueue(const Plan& plan, cudaLaunchConfig_t launch = {},
                    const cudaLaunchAttribute* extra = nullptr) {
  if (!plan.kernel) return;
  if (plan.shared_bytes) allow_shared_memory(plan);
  cudaLaunchAttribute attributes[2] = {};
  launch.attrs = attributes;
  launch.numAttrs = 0;
  if (plan.ctas_per_cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[launch.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {plan.ctas_per_cluster, 1, 1};
  }
  if (extra) attributes[launch.numAttrs++] = *extra;
  launch.gridDim = dim3(plan.ctas);
  launch.blockDim = dim3(plan.threads);
  launch.dynamicSmemBytes = plan.shared_bytes;
  void* arguments[] = {const_cast<unsigned char*>(plan.params)};
  NVFP4_CHECK_CUDA(cudaLaunchKernelExC(&launch, plan.kernel, arguments));
}

}  // namespace nvfp4
"""

_SOURCES["submission.cpp"] = r"""
// The host half of submission.py: it checks the tensors, plans the launch and enqueues it on CUDA's
// default queue, as the contest requires. It includes as little of torch as it can, since those
// headers are most of the build time.
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "checks/contest.h"
#include "checks/torch_view.h"
#include "common/plan.h"

namespace nvfp4 {
namespace {

void run(const at::Tensor& a, const at::Tensor& b1, const at::Tensor& b2, const at::Tensor& sfa,
         const at::Tensor& sfb1, const at::Tensor& sfb2, const at::Tensor& c,
         std::string_view config) {
  const Problem problem = contest_problem({view_of(a), view_of(b1), view_of(b2), view_of(sfa),
                                           view_of(sfb1), view_of(sfb2), view_of(c)});
  const c10::DeviceGuard on_their_gpu(a.device());
  enqueue(plan(problem, config));
}

// The name holds a hash of the source, since torch aborts if one name is registered twice.
// TORCH_LIBRARY pastes its argument, so it takes this second macro to expand the name first.
#define NVFP4_LIBRARY(name, library) TORCH_LIBRARY(name, library)

NVFP4_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def(
      "run(Tensor a, Tensor b1, Tensor b2, Tensor sfa_blocked, Tensor sfb1_blocked, "
      "Tensor sfb2_blocked, Tensor(c!) c, str config='') -> ()",
      &run);
  library.def("config_names", &config_names);
}

}  // namespace
}  // namespace nvfp4
"""

_SOURCES["common/config.h"] = r"""
// How an architecture lists its tile configs, and the measured choices among them.
#pragma once

#include <string_view>

#include "common/plan.h"

namespace nvfp4 {

struct Config {
  std::string_view name;
  // Both take a problem with no zero size, and the number of SMs.
  Plan (*plan)(const Problem&, int sms);
  double (*estimate_cycles)(const Problem&, int sms);  // Ranks configs on shapes not in the table.
};

// A row of a dispatch table: the config for one shape, with l = 1.
struct Choice {
  int m, n, k;
  std::string_view config;
};

}  // namespace nvfp4
"""

_SOURCES["ptx/cluster.cuh"] = r"""
// Where a thread is in its warp, cluster and grid, and the barriers among those.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// True in one lane of a converged warp, the same one each time.
__device__ inline bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The shuffle tells ptxas that the result is uniform, so what follows can use uniform registers.
__device__ inline int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

__device__ inline uint32_t cluster_ctarank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place as `address`, in the shared memory of the cluster's CTA `rank`.
__device__ inline uint32_t mapa(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores into another CTA, and credits the 16 bytes to a barrier there. Both addresses are mapped.
__device__ inline void st_async_v4(uint32_t address, float4 v, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void cluster_wait() {
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// These two do nothing unless the launcher asked for a programmatic dependent launch.
__device__ inline void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["common/zero_fill.cuh"] = r"""
// K = 0: both sums are empty, so every output is zero.
#pragma once

#include <algorithm>

#include "common/plan.h"
#include "ptx/cluster.cuh"

namespace nvfp4 {

struct ZeroFillParams {
  uint4* c;
  int64_t vectors;
};

static __global__ void zero_fill_kernel(const ZeroFillParams params) {
  ptx::griddepcontrol_wait();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < params.vectors; i += threads) {
    params.c[i] = {};
  }
}

static Plan plan_zero_fill(const Problem& p) {
  constexpr int kThreads = 256, kMostCtas = 1024;
  const ZeroFillParams params{static_cast<uint4*>(p.c), int64_t{p.l} * p.m * (p.n / 8)};
  const int64_t ctas = std::min<int64_t>(params.vectors / kThreads + 1, kMostCtas);
  return make_plan(zero_fill_kernel, params, ctas, 1, kThreads, 0);
}

}  // namespace nvfp4
"""

_SOURCES["ptx/wgmma.cuh"] = r"""
// Hopper's warpgroup MMA, with A in registers and B in shared memory, and the register budget.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// A K-major operand of 128-byte swizzled rows (PTX ISA, "Matrix Descriptor Format"). Adding
// bytes / 16 to the result moves its start.
__device__ constexpr uint64_t wgmma_descriptor(uint32_t address) {
  constexpr uint64_t kBytesBetweenRowGroups = 8 * 128, kSwizzle128 = 1;
  const uint64_t start = (address & 0x3FFFF) / 16;
  return start | kBytesBetweenRowGroups / 16 << 32 | kSwizzle128 << 62;
}

// Orders this thread's register writes before the wgmmas that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Emits nothing. It keeps the compiler from moving uses of `d` across a fence or a wait.
template <int kCount>
__device__ inline void pin_registers(float (&d)[kCount]) {
#pragma unroll
  for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}

#define NVFP4_SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NVFP4_SUMS_16(d, i) \
  NVFP4_SUMS_4(d, i), NVFP4_SUMS_4(d, i + 4), NVFP4_SUMS_4(d, i + 8), NVFP4_SUMS_4(d, i + 12)

// d += a @ b.T over 16 of K, in fp16 with fp32 sums. a has 64 rows, and b two for each of d's sums.
__device__ inline void wgmma(float (&d)[16], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
      "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma(float (&d)[32], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0), NVFP4_SUMS_16(d, 16)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma(float (&d)[64], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : NVFP4_SUMS_16(d, 0), NVFP4_SUMS_16(d, 16), NVFP4_SUMS_16(d, 32), NVFP4_SUMS_16(d, 48)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

#undef NVFP4_SUMS_16
#undef NVFP4_SUMS_4

template <int kRegisters>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nvfp4::ptx
"""

_SOURCES["common/ring.cuh"] = r"""
// A role's place in a ring of buffers.
#pragma once

#include <cstdint>

namespace nvfp4 {

// A reader waits on `phase`. A writer waits on `phase ^ 1`, which passes at once on the first lap.
template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

}  // namespace nvfp4
"""

_SOURCES["ptx/mbarrier.cuh"] = r"""
// mbarrier: a phase ends when its arrivals and its announced bytes are all in.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

__device__ inline void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Publishes this thread's initialisations at the next CTA or cluster barrier.
__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// On a barrier anywhere in the cluster, by its mapped address.
__device__ inline void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity has ended. On a fresh barrier, parity 1 already has.
__device__ inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["ptx/tma.cuh"] = r"""
// TMA: copies of one box of a tensor map.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace nvfp4::ptx {

// L2 eviction priorities, encoded as in CUTLASS's TMA::CacheHintSm90. They never change a result.
enum class CachePolicy : uint64_t {
  kEvictNormal = 0x1000'0000'0000'0000,
  kEvictFirst = 0x12F0'0000'0000'0000,
};

// The coordinates of a box in a tensor map, in elements, innermost first.
struct Box {
  uint32_t x, y, z;
};

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Credits the whole box's bytes to `barrier`. What lies outside the tensor arrives as zeros.
__device__ inline void tma_load(uint32_t destination, const CUtensorMap& map, Box box,
                                uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "l"(uint64_t(policy))
      : "memory");
}

// Leaves out what lies outside the tensor.
__device__ inline void tma_store(const CUtensorMap& map, Box box, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(source)
               : "memory");
}

// Copies from this CTA to another, and credits a barrier there. Both far addresses are mapped.
__device__ inline void bulk_copy_to_peer(uint32_t destination, uint32_t source, uint32_t bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(destination), "r"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once this thread's committed stores have read their shared memory.
__device__ inline void bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["ptx/math.cuh"] = r"""
// Special functions, conversions, and a logic instruction that the compiler would split up.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// 2^x within 2 ulp.
__device__ inline float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x within 1 ulp.
__device__ inline float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t cvt_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint32_t cvt_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The bits of `ones` where `mask` is set, and those of `zeros` elsewhere.
__device__ inline uint32_t lop3_select(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(ones) : "r"(ones), "r"(zeros), "r"(mask));
  return ones;
}

}  // namespace nvfp4::ptx
"""

_SOURCES["common/epilogue.cuh"] = r"""
// From two fp32 sums to one 16-bit output: the factors, SiLU, the product and the rounding.
#pragma once

#include "common/problem.h"
#include "ptx/math.cuh"

namespace nvfp4 {

// The part of a Problem that a kernel's epilogue needs.
struct EpilogueParams {
  Factor alpha1, alpha2;
  OutputType output_type;
};

inline EpilogueParams epilogue_params(const Problem& p) {
  return {p.alpha1, p.alpha2, p.output_type};
}

// An output is a gate times an up sum. The gate can be worked out before the up sum exists.
class Epilogue {
 public:
  // Reads the factors from device memory, so it must follow griddepcontrol.wait. `sum_scale` undoes
  // a power of two that the kernel's sums carry.
  __device__ explicit Epilogue(const EpilogueParams& params, float sum_scale = 1.0f)
      : bfloat16_(params.output_type == OutputType::kBfloat16) {
    const float alpha1 = params.alpha1.read() * sum_scale;
    to_exponent_ = alpha1 * -1.4426950408889634f;  // -log2(e)
    both_factors_ = alpha1 * (params.alpha2.read() * sum_scale);
  }

  // Turns each of two gate sums into silu(alpha1 * sum) * alpha2, to a few ulp. A sigmoid through
  // tanh.approx would be cheaper, but its error is absolute and swamps the negative tail.
  //
  // One reciprocal serves both. Exponentials of -|x| keep each denominator in [1, 2], so their
  // product cannot overflow, and saturation turns a NaN into 0 so that it cannot reach the other.
  __device__ void gate_pair(float& x, float& y) const {
    const float tx = x * to_exponent_, ty = y * to_exponent_;
    const float ex = __saturatef(ptx::ex2_approx(-fabsf(tx)));
    const float ey = __saturatef(ptx::ex2_approx(-fabsf(ty)));
    const float common = both_factors_ * ptx::rcp_approx((1.0f + ex) * (1.0f + ey));
    x = (tx > 0.0f ? x * ex : x) * fmaf(common, ey, common);
    y = (ty > 0.0f ? y * ey : y) * fmaf(common, ex, common);
  }

  // Rounds two outputs to nearest, in the output's type.
  __device__ uint32_t pack(float low, float high) const {
    return bfloat16_ ? ptx::cvt_bf16x2(low, high) : ptx::cvt_f16x2(low, high);
  }

 private:
  float to_exponent_, both_factors_;
  bool bfloat16_;
};

}  // namespace nvfp4
"""

_SOURCES["common/format.h"] = r"""
// The geometry of NVFP4 and of its blocked scales.
#pragma once

#include <cuda_runtime_api.h>

namespace nvfp4 {

// A scale block holds the 4 scales of 64 codes for each of 128 rows: one 32-bit word a row.
inline constexpr int kScaleBlockRows = 128;
inline constexpr int kScaleBlockK = 64;
inline constexpr int kScaleBlockBytes = 512;

// Both kernels load K in stages of 256 codes, which is one 128-byte swizzled row.
inline constexpr int kStageK = 256;
inline constexpr int kStageRowBytes = kStageK / 2;
inline constexpr int kStageScaleBytes = kStageK / kScaleBlockK * kScaleBlockBytes;

// The most dynamic shared memory that a CTA may ask for, on Hopper and Blackwell alike.
inline constexpr int kSharedCapacityBytes = 227 * 1024;

// Where a row's word lies in its scale block.
__host__ __device__ constexpr int scale_word_offset(int row) {
  return row % 32 * 16 + row % kScaleBlockRows / 32 * 4;
}

// For x >= 1. This form cannot overflow.
__host__ __device__ constexpr int ceil_div(int x, int y) { return (x - 1) / y + 1; }

}  // namespace nvfp4
"""

_SOURCES["common/tensor_map.h"] = r"""
// Tensor maps for codes, scales and the output, shared by both architectures.
//
// Every map has the coordinates (along K or N, along rows, batch) and the tensor's true extents.
// So a box that hangs over an edge loads zeros or stores nothing, and kernels need no edge cases.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>

#include "common/error.h"
#include "common/format.h"
#include "common/problem.h"

namespace nvfp4 {

// Taken through the runtime so that nothing links to libcuda, and a build loads without a driver.
inline PFN_cuTensorMapEncodeTiled_v12000 find_tensor_map_encoder() {
  void* encoder = nullptr;
  cudaDriverEntryPointQueryResult found;
  NVFP4_CHECK_CUDA(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000,
                                                    cudaEnableDefault, &found));
  require(found == cudaDriverEntryPointSuccess, "the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

// On Blackwell, a box that hangs over an edge may touch any of the 128 KiB from the tensor's start,
// unless bit 85 of the map is clear. Some drivers set it for a tensor that spans less, if that is
// not dense, and a load can then fault. NVIDIA's remedy is to clear it: see the known issues of
// driver 595.71.05.
inline void keep_loads_within_span(CUtensorMap& map, int64_t span_bytes) {
  if (NVFP4_ARCH == 100 && span_bytes < 128 * 1024) map.opaque[85 / 64] &= ~(1ull << 85 % 64);
}

inline CUtensorMap encode_tensor_map(const void* data, CUtensorMapDataType type, int element_bytes,
                                     std::array<int64_t, 3> extents,
                                     std::array<int64_t, 2> stride_bytes, std::array<int, 2> box,
                                     CUtensorMapSwizzle swizzle) {
  static const auto encode = find_tensor_map_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(extents[0]), cuuint64_t(extents[1]),
                              cuuint64_t(extents[2])};
  const cuuint64_t strides[] = {cuuint64_t(stride_bytes[0]), cuuint64_t(stride_bytes[1])};
  const cuuint32_t box_sizes[] = {cuuint32_t(box[0]), cuuint32_t(box[1]), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(data), sizes, strides, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with CUresult ", int(status));
  keep_loads_within_span(map, extents[0] * element_bytes + (extents[1] - 1) * stride_bytes[0] +
                                  (extents[2] - 1) * stride_bytes[1]);
  return map;
}

// A box is one stage of `box_rows` rows, swizzled. Stage s starts at x = s * kStageRowBytes.
inline CUtensorMap codes_map(const Problem& p, const Codes& codes, int rows, int box_rows) {
  return encode_tensor_map(codes.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, {p.k / 2, rows, p.l},
                           {codes.row_stride_bytes, codes.batch_stride_bytes},
                           {kStageRowBytes, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// Scales travel as 8-byte elements, since a box may be only 256 elements wide.
inline constexpr int kStageScaleElements = kStageScaleBytes / 8;

// A box is one stage of `box_blocks` 128-row blocks. Stage s starts at x = s * kStageScaleElements.
inline CUtensorMap scales_map(const Problem& p, const Scales& scales, int rows, int box_blocks) {
  const int64_t block_row_bytes = int64_t{p.k / kScaleBlockK} * kScaleBlockBytes;
  return encode_tensor_map(scales.data, CU_TENSOR_MAP_DATA_TYPE_INT64, 8,
                           {block_row_bytes / 8, ceil_div(rows, kScaleBlockRows), p.l},
                           {block_row_bytes, scales.batch_stride_bytes},
                           {kStageScaleElements, box_blocks}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// Serves fp16 and bf16 alike: a copy sees only 16-bit elements.
inline CUtensorMap output_map(const Problem& p, int box_columns, int box_rows,
                              CUtensorMapSwizzle swizzle) {
  const int64_t row_bytes = int64_t{p.n} * 2;
  return encode_tensor_map(p.c, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {p.n, p.m, p.l},
                           {row_bytes, row_bytes * p.m}, {box_columns, box_rows}, swizzle);
}

}  // namespace nvfp4
"""

_SOURCES["ptx/memory.cuh"] = r"""
// Memory accesses, fences and CTA barriers. A shared address is always a uint32_t.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint32_t ld_shared_b32(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline uint4 ld_shared_v4(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Stores four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void stmatrix_x4(uint32_t row_address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// Likewise for two matrices, each transposed. Lanes 0 to 15 give the addresses.
__device__ inline void stmatrix_x2_trans(uint32_t row_address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :
               : "r"(row_address), "r"(first), "r"(second)
               : "memory");
}

// Stores one whole 32-byte sector. Blackwell only.
__device__ inline void st_global_v8(void* sector, const uint32_t (&v)[8]) {
  asm volatile("st.global.L1::no_allocate.v8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
               :
               : "l"(__cvta_generic_to_global(sector)), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]),
                 "r"(v[4]), "r"(v[5]), "r"(v[6]), "r"(v[7])
               : "memory");
}

// Makes this thread's ordinary shared stores visible to TMA and the tensor cores.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barrier 0 belongs to __syncthreads.
__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["sm90/decode.cuh"] = r"""
// NVFP4 to fp16, exactly, in registers.
//
// A dot product does not care in which order K is visited, as long as both operands agree. So the
// order is whatever makes the loads widest, and weights and activations share this one reader.
// A quad of lanes shares a row. Of a stage's 256 codes lane c takes codes 64c to 64c + 63, which
// are 32 adjacent bytes and one word of scales. Step j of the stage is every lane's block j of 16.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/format.h"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace nvfp4::sm90 {

inline constexpr int kStepK = 64;
inline constexpr int kStepsPerStage = kStageK / kStepK;

// Decoded values are 2^-14 times the true ones, so a sum of products is short by this factor.
inline constexpr float kSumScale = 0x1p28f;

// Beside a running wgmma, the logic pipe and the multiply pipe each issue once in four cycles.
// Shifting left by factors that the compiler cannot see gives each pipe seven of the 14 below.
static __constant__ uint32_t times_2 = 2, times_256 = 256;

// Decodes the 8 codes of a word in 14 instructions. Register i holds codes i and i + 4.
//
// With its sign at bit 15 and its other bits at 11 to 9, a code is an fp16 of 2^-14 times its
// value, subnormals included. Multiplying by a scale rounds nothing: the product has at most 6
// significant bits, and is a multiple of 2^-14 * 0.5 * 2^-9, which is fp16's smallest step.
__device__ inline uint4 decode_word(uint32_t codes, __half2 scale) {
  const auto finish = [scale](uint32_t bits) {
    bits &= 0x8E008E00;
    const __half2 product = __hmul2(reinterpret_cast<const __half2&>(bits), scale);
    return reinterpret_cast<const uint32_t&>(product);
  };
  // Each byte of `low` and `high` becomes the top byte of an fp16, but for bits that the mask
  // drops. A low nibble's sign rides a carry up to bit 7; a high nibble's is there already.
  const uint32_t low = (codes & 0x0F0F0F0F) * times_2 + 0x70707070;
  const uint32_t high = ptx::lop3_select(0x80808080, codes, codes >> 3);
  return {finish(low * times_256), finish(high * times_256), finish(low), finish(high)};
}

// One lane's share of one row, as it moves through a stage.
class RowReader {
 public:
  RowReader() = default;

  // `row` counts from the start of the tile, and `first_row` is the tile's place in its matrix.
  __device__ RowReader(int row, int first_row) {
    const int quad_lane = threadIdx.x % 4;
    codes_offset_ = row * kStageRowBytes + (2 * quad_lane ^ row % 8) * 16;
    const int scale_row = first_row % kScaleBlockRows + row;
    scales_offset_ = scale_row / kScaleBlockRows * kStageScaleBytes + quad_lane * kScaleBlockBytes +
                     scale_word_offset(scale_row);
  }

  // Loads what `step` needs and earlier steps have not. Even steps load for two.
  __device__ void load(int step, uint32_t codes, uint32_t scales) {
    if (step == 0) scales_ = ptx::ld_shared_b32(scales + scales_offset_);
    if (step % 2 == 0) codes_ = ptx::ld_shared_v4(codes + (codes_offset_ ^ step / 2 * 16));
  }

  // The first or second 8 codes of this lane's block in `step`, as four pairs of fp16.
  __device__ uint4 decode(int step, int word) const {
    const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(scales_ >> step / 2 * 16, __NV_E4M3);
    if (step % 2 == 0) return decode_word(word ? codes_.y : codes_.x, __low2half2(scales));
    return decode_word(word ? codes_.w : codes_.z, __high2half2(scales));
  }

 private:
  uint32_t codes_offset_, scales_offset_;
  uint4 codes_;
  uint32_t scales_;
};

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/tile.cuh"] = r"""
// The Hopper kernel's tile: its sizes, its shared memory, and where a CTA finds its own.
#pragma once

#include "common/epilogue.cuh"
#include "common/tensor_map.h"
#include "ptx/tma.cuh"
#include "sm90/decode.cuh"

namespace nvfp4::sm90 {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * 32;

// One wgmma accumulator has 64 rows of weights: B1's and B2's for a panel of 32 output columns.
inline constexpr int kPanelColumns = 32;

// CTAs come in pairs, and either way of pairing halves how much of A each decodes. Doing both
// would take clusters of four, and an H200 cannot run 32 of those at once.
enum class Pairing {
  kShareA,  // Two tiles side by side. Each CTA decodes half of the rows and copies them across.
  kSplitK,  // One tile. Each CTA sums half of K, then finishes half of the rows.
};
inline constexpr int kPairCtas = 2;

template <int kRows_, int kColumns_, Pairing kPairing>
struct TileConfig {
  static constexpr int kRows = kRows_;        // Of A and of C.
  static constexpr int kColumns = kColumns_;  // Of C; rows of B1 and of B2.
  static constexpr bool kSplitsK = kPairing == Pairing::kSplitK;

  // What the pair covers, and one CTA's share of it.
  static constexpr int kPairColumns = kSplitsK ? kColumns : kPairCtas * kColumns;
  static constexpr int kPartsOfK = kSplitsK ? kPairCtas : 1;
  static constexpr int kDecodedRows = kSplitsK ? kRows : kRows / kPairCtas;
  static constexpr int kOutputRows = kRows / kPartsOfK;

  // Four consumers would have too few registers each, so four panels go to two.
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelsEach = kPanels == 4 ? 2 : 1;
  static constexpr int kConsumers = kPanels / kPanelsEach;
  static constexpr int kThreads = (2 + kConsumers) * kWarpgroupThreads;

  // A thread's registers by role. A CTA starts with equal shares, in multiples of 8.
  static constexpr int kCourierRegisters = 24;
  static constexpr int kDecoderRegisters = 72;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (2 + kConsumers) - kCourierRegisters - kDecoderRegisters) /
      kConsumers;

  // A width that does not divide 128 can straddle two blocks of scales.
  static constexpr int kWeightScaleBlocks = kScaleBlockRows % kColumns == 0 ? 1 : 2;

  // Packed operands for 256 of K, as TMA writes them.
  struct Stage {
    uint8_t a[kDecodedRows * kStageRowBytes];
    uint8_t b[2][kColumns * kStageRowBytes];
    uint8_t sfa[kStageScaleBytes];
    uint8_t sfb[2][kWeightScaleBlocks * kStageScaleBytes];
  };

  // A in fp16 for 64 of K, as wgmma reads it. There is one slot for each step of a stage.
  static constexpr int kSlotRowBytes = kStepK * sizeof(half);
  using Slot = uint8_t[kRows * kSlotRowBytes];

  static constexpr int kBarrierBytes = 1024;
  static constexpr int kStages = static_cast<int>(
      (kSharedCapacityBytes - kBarrierBytes - kStepsPerStage * sizeof(Slot)) / sizeof(Stage));

  struct Shared {
    Stage stages[kStages];
    Slot slots[kStepsPerStage];
    uint64_t a_loaded[kStages];
    uint64_t b_loaded[kStages];
    uint64_t slot_written[kStepsPerStage];
    uint64_t slot_ready[kStepsPerStage];
    uint64_t slot_consumed[kStepsPerStage];
    uint64_t peer_has_room[1];
    uint64_t peer_sums_arrived[kPanels];
  };

  static_assert(kDecodedRows % (8 * kWarpgroupWarps) == 0, "a warp decodes 8 rows at a time");
  static_assert(kStages >= 3, "consumers, decoder and TMA each work on a stage of their own");
  static_assert(sizeof(Stage) % 1024 == 0, "swizzled tiles start at multiples of 1024 bytes");
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);
};

struct Params {
  CUtensorMap a, sfa, b[2], sfb[2], c;
  int pairs_down, pairs_across;  // In one batch of C.
  int stages;                    // For each CTA. A stage past the end of K loads as zeros.
  ptx::CachePolicy cache_policy;
  EpilogueParams epilogue;
};

// Where one CTA's share lies.
struct Work {
  uint32_t rank;  // In the pair.
  uint32_t decoded_row, output_row, column, batch, first_stage;
};

// Rows vary fastest, so that CTAs which run together read the same weights.
template <class Tile>
__device__ Work find_work(const Params& params) {
  const unsigned pair = blockIdx.x / kPairCtas, strip = pair / params.pairs_down;
  Work work{};
  work.rank = blockIdx.x % kPairCtas;
  work.decoded_row = work.output_row = pair % params.pairs_down * Tile::kRows;
  work.column = strip % params.pairs_across * Tile::kPairColumns;
  work.batch = strip / params.pairs_across;
  if constexpr (Tile::kSplitsK) {
    work.first_stage = work.rank * params.stages;
    work.output_row += work.rank * Tile::kOutputRows;
  } else {
    work.decoded_row += work.rank * Tile::kDecodedRows;
    work.column += work.rank * Tile::kColumns;
  }
  return work;
}

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/feed.cuh"] = r"""
// The two roles that keep Hopper's consumers fed: the decoder of A, and the couriers.
#pragma once

#include "common/ring.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "sm90/tile.cuh"

namespace nvfp4::sm90 {

using ptx::shared_address;

// Starts loading the CTA's stage `index`. A goes first, since it has further to go.
template <class Tile>
__device__ void load_stage(const Params& params, typename Tile::Shared& shared, const Work& work,
                           unsigned index) {
  const unsigned place = index % Tile::kStages, k = work.first_stage + index;
  const auto load = [&](void* codes, const CUtensorMap& codes_map, void* scales,
                        const CUtensorMap& scales_map, unsigned row, uint32_t loaded) {
    ptx::tma_load(shared_address(codes), codes_map, {k * kStageRowBytes, row, work.batch}, loaded,
                  params.cache_policy);
    ptx::tma_load(shared_address(scales), scales_map,
                  {k * kStageScaleElements, row / kScaleBlockRows, work.batch}, loaded,
                  params.cache_policy);
  };
  auto& stage = shared.stages[place];
  const uint32_t a_loaded = shared_address(&shared.a_loaded[place]);
  ptx::mbarrier_arrive_expect_tx(a_loaded, sizeof stage.a + sizeof stage.sfa);
  load(stage.a, params.a, stage.sfa, params.sfa, work.decoded_row, a_loaded);

  const uint32_t b_loaded = shared_address(&shared.b_loaded[place]);
  ptx::mbarrier_arrive_expect_tx(b_loaded, sizeof stage.b + sizeof stage.sfb);
  load(stage.b[0], params.b[0], stage.sfb[0], params.sfb[0], work.column, b_loaded);
  load(stage.b[1], params.b[1], stage.sfb[1], params.sfb[1], work.column, b_loaded);
}

// The rows of slot `step` that this CTA decodes.
template <class Tile>
__device__ uint32_t own_rows(typename Tile::Shared& shared, const Work& work, int step) {
  const int first = Tile::kSplitsK ? 0 : work.rank * Tile::kDecodedRows;
  return shared_address(&shared.slots[step][first * Tile::kSlotRowBytes]);
}

// Each register that a lane decodes is its part of an 8x8 matrix. So stmatrix lays A out in the
// very order of K in which a consumer's registers hold the weights.
template <class Tile>
__device__ void run_decoder(const Params& params, typename Tile::Shared& shared, const Work& work,
                            int warp) {
  constexpr int kGroups = Tile::kDecodedRows / kWarpgroupWarps / 8;
  const int lane = threadIdx.x % 32, first_row = warp * kGroups * 8;
  // Where K is split, the rows that this CTA will finish go first.
  const int first_source_row = first_row ^ (Tile::kSplitsK ? work.rank * Tile::kOutputRows : 0);
  RowReader readers[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    readers[group] = RowReader(first_source_row + 8 * group + lane / 4, work.decoded_row);
  }
  const uint32_t offset = (first_row + lane % 8) * Tile::kSlotRowBytes + (lane / 8 ^ lane % 8) * 16;

  RingCursor<Tile::kStages> ring;
  for (int index = 0; index < params.stages; ++index, ring.advance()) {
    auto& stage = shared.stages[ring.stage];
    ptx::mbarrier_wait(shared_address(&shared.a_loaded[ring.stage]), ring.phase);
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
#pragma unroll
      for (RowReader& reader : readers) {
        reader.load(step, shared_address(stage.a), shared_address(stage.sfa));
      }
      ptx::mbarrier_wait(shared_address(&shared.slot_consumed[step]), index % 2 ^ 1);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t rows = own_rows<Tile>(shared, work, step) + 8 * group * Tile::kSlotRowBytes;
        ptx::stmatrix_x4(rows + offset, readers[group].decode(step, 0));
        ptx::stmatrix_x4(rows + (offset ^ 64), readers[group].decode(step, 1));
      }
      __syncwarp();
      if (lane == 0) ptx::mbarrier_arrive(shared_address(&shared.slot_written[step]));
    }
  }
}

// One thread for each slot does what would stall the decoder: the proxy fence, the copy to the
// peer, and TMA.
template <class Tile>
__device__ void run_courier(const Params& params, typename Tile::Shared& shared, const Work& work,
                            int step) {
  // Step 2 is the last to read packed data. Once its slot has been written anew, consumers and
  // decoder have all left the stage before. So that slot's courier does the reloading.
  const bool reloads = step == 2;
  const uint32_t peer = work.rank ^ 1;
  const uint32_t rows = own_rows<Tile>(shared, work, step);
  const uint32_t ready = shared_address(&shared.slot_ready[step]);

  // The rest of the ring holds back, so as not to delay the loads that everyone is waiting for.
  // Then the couriers with the most time to spare start on it.
  const int first = kStepsPerStage - step, filled = min(Tile::kStages, params.stages);
  if (first < filled) ptx::mbarrier_wait(shared_address(&shared.b_loaded[0]), 0);
#pragma unroll 1
  for (int index = first; index < filled; index += kStepsPerStage) {
    load_stage<Tile>(params, shared, work, index);
  }
#pragma unroll 1
  for (int index = 0; index < params.stages; ++index) {
    ptx::mbarrier_wait(shared_address(&shared.slot_written[step]), index % 2);
    ptx::fence_proxy_async();
    if constexpr (Tile::kSplitsK) {
      ptx::mbarrier_arrive(ready);
    } else {
      constexpr int kBytes = Tile::kDecodedRows * Tile::kSlotRowBytes;
      ptx::bulk_copy_to_peer(ptx::mapa(rows, peer), rows, kBytes, ptx::mapa(ready, peer));
      ptx::mbarrier_arrive_expect_tx(ready, kBytes);  // What the peer sends in return.
    }
    const int next = index - 1 + Tile::kStages;
    if (reloads && index > 0 && next < params.stages) load_stage<Tile>(params, shared, work, next);
  }
  if (Tile::kSplitsK && reloads) {
    ptx::mbarrier_arrive_cluster(ptx::mapa(shared_address(shared.peer_has_room), peer));
  }
}

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/output.cuh"] = r"""
// What a Hopper consumer does after its last wgmma: join the halves of K, apply the gate, store.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "sm90/tile.cuh"

namespace nvfp4::sm90 {

// A thread's part of one panel, whose sums come in fours. Those at 4i are the gate for rows
// 8i + 2c and 8i + 2c + 1 of the slot, then the up value for the same two, where c is the lane's
// place in its quad. The quad picks the column.
template <class Tile>
using PanelSums = float[Tile::kRows / 2];

// Named barriers: one for each panel's store, then one for each consumer's turn.
inline constexpr int kFirstPanelBarrier = 1;
inline constexpr int kFirstTurnBarrier = 8;

// One panel on its way out.
template <class Tile>
class PanelOutput {
 public:
  __device__ PanelOutput(const Params& params, typename Tile::Shared& shared, int panel)
      : panel_(panel),
        scratch_(find_scratch(params, shared, panel)),
        arrived_(ptx::shared_address(&shared.peer_sums_arrived[panel])) {}

  // The second half of the sums is for the rows that the peer finishes.
  __device__ void send_half(const PanelSums<Tile>& sums, uint32_t peer) const {
    if (thread() == 0) ptx::mbarrier_arrive_expect_tx(arrived_, sizeof scratch_.peer_sums);
    const uint32_t inbox = ptx::mapa(ptx::shared_address(&scratch_.peer_sums[0][thread()]), peer);
    const uint32_t arrived = ptx::mapa(arrived_, peer);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* s = &sums[4 * (kFours + i)];
      ptx::st_async_v4(inbox + i * sizeof scratch_.peer_sums[0], {s[0], s[1], s[2], s[3]}, arrived);
    }
  }

  __device__ void add_peers_half(PanelSums<Tile>& sums) const {
    ptx::mbarrier_wait(arrived_, 0);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float* s = &sums[4 * i];
      const float4 theirs = scratch_.peer_sums[i][thread()];
      s[0] += theirs.x, s[1] += theirs.y, s[2] += theirs.z, s[3] += theirs.w;
    }
  }

  // Finishes the outputs, transposes them into rows of C with a 64-byte swizzle, and starts TMA.
  __device__ void store(const PanelSums<Tile>& sums, const Epilogue& epilogue, const Params& params,
                        const Work& work) const {
    const auto two_outputs = [&](const float* s) {
      float first = s[0], second = s[1];
      epilogue.gate_pair(first, second);
      return epilogue.pack(first * s[2], second * s[3]);
    };
    const int warp = thread() / 32, row = thread() % 16;
    const int column = (warp ^ row / 2 % 4) * 8;
#pragma unroll
    for (int i = 0; i < kFours; i += 2) {
      ptx::stmatrix_x2_trans(ptx::shared_address(&scratch_.output[8 * i + row][column]),
                             two_outputs(&sums[4 * i]), two_outputs(&sums[4 * i + 4]));
    }
    ptx::fence_proxy_async();
    ptx::bar_sync(kFirstPanelBarrier + panel_, kWarpgroupThreads);
    if (thread() == 0) {
      ptx::tma_store(params.c, {work.column + panel_ * kPanelColumns, work.output_row, work.batch},
                     ptx::shared_address(scratch_.output));
      ptx::bulk_commit_group();
    }
  }

 private:
  static constexpr int kFours = Tile::kOutputRows / 8;  // Of sums that a thread finishes.
  static constexpr int kFreeStages = Tile::kStages - 1;

  struct Scratch {
    uint16_t output[Tile::kOutputRows][kPanelColumns];
    float4 peer_sums[Tile::kSplitsK ? kFours : 1][kWarpgroupThreads];
  };
  static_assert(sizeof(Scratch) % 512 == 0, "the 64-byte swizzle repeats every 512 bytes");
  static_assert(ceil_div(Tile::kPanels, kFreeStages) * sizeof(Scratch) <=
                sizeof(typename Tile::Stage));

  // When any consumer finishes, the others may still be reading the last stage, but no earlier
  // one. So the panels spread their scratch space over the rest of the ring.
  __device__ static Scratch& find_scratch(const Params& params, typename Tile::Shared& shared,
                                          unsigned panel) {
    auto& stage = shared.stages[(params.stages + panel % kFreeStages) % Tile::kStages];
    return reinterpret_cast<Scratch*>(&stage)[panel / kFreeStages];
  }

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }

  const int panel_;
  Scratch& scratch_;
  const uint32_t arrived_;
};

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/kernel.cuh"] = r"""
// The Hopper kernel. Its tensor cores have no FP4, so both operands are decoded to fp16 on the way.
//
// It computes the transposed product, because wgmma takes only its first operand from registers:
// the weights are decoded there and go no further, and A is decoded into shared memory. A stage is
// 256 of K, packed; a step is 64 of K, and has a slot for its decoded A.
//
//   warpgroup 0   couriers, one thread for each slot: fences, copies to the peer, TMA
//   warpgroup 1   the decoder: A, from stages into slots
//   the others    consumers: decode B1 and B2, multiply them by the slots, finish the output
//
//   barrier            who arrives                   who waits    what is then safe
//   a_loaded           TMA's bytes                   the decoder  reading the stage's A
//   b_loaded           TMA's bytes                   consumers    reading the stage's weights
//   slot_written       the decoder's warps           its courier  publishing the slot; for slot 2,
//                                                                 reloading the stage before
//   slot_ready         its courier, the peer's copy  consumers    multiplying by the slot
//   slot_consumed      the warps of all consumers    the decoder  refilling the slot, here and in
//                      that use these rows                        a peer that shares A
//   peer_has_room      the peer's courier            consumers    sending sums to the peer
//   peer_sums_arrived  the peer's bytes              a consumer   adding them
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/feed.cuh"
#include "sm90/output.cuh"

namespace nvfp4::sm90 {

// A lane's rows of one panel. A fragment's row g comes from B1 and its row g + 8 from B2, so a
// column's gate and up values meet in one thread.
struct WeightReader {
  RowReader gate, up;

  template <class Stage>
  __device__ void load(int step, const Stage& stage) {
    gate.load(step, shared_address(stage.b[0]), shared_address(stage.sfb[0]));
    up.load(step, shared_address(stage.b[1]), shared_address(stage.sfb[1]));
  }

  __device__ void decode(int step, uint4 (&fragments)[4]) const {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const uint4 g = gate.decode(step, word), u = up.decode(step, word);
      fragments[2 * word] = {g.x, u.x, g.y, u.y};
      fragments[2 * word + 1] = {g.z, u.z, g.w, u.w};
    }
  }
};

// Starts one panel's four wgmmas for a step, and waits for the four before them.
template <int kSums>
__device__ void multiply_step(float (&sums)[kSums], const uint4 (&fragments)[4], uint64_t slot) {
  constexpr int kWgmmaRowBytes = 16 * sizeof(half);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) ptx::wgmma(sums, fragments[i], slot + i * kWgmmaRowBytes / 16);
  ptx::wgmma_commit_group();
  ptx::wgmma_wait_group<1>();
}

// Releases a slot with one arrival from this warp in each CTA that writes to it.
template <class Tile>
class SlotReleaser {
 public:
  __device__ SlotReleaser(typename Tile::Shared& shared, const Work& work)
      : barriers_(shared_address(shared.slot_consumed)),
        arrives_(threadIdx.x % 32 < (Tile::kSplitsK ? 1 : kPairCtas)) {
    if constexpr (!Tile::kSplitsK) barriers_ = ptx::mapa(barriers_, work.rank ^ threadIdx.x % 2);
  }

  __device__ void release_if(bool wanted, int step) const {
    if (!(arrives_ & wanted)) return;
    const uint32_t barrier = barriers_ + step * sizeof(uint64_t);
    Tile::kSplitsK ? ptx::mbarrier_arrive(barrier) : ptx::mbarrier_arrive_cluster(barrier);
  }

 private:
  uint32_t barriers_;
  bool arrives_;
};

// The main loop. While the tensor cores work on one panel's step, the next one is decoded and the
// one after that is read.
template <class Tile>
__device__ void multiply(PanelSums<Tile> (&sums)[Tile::kPanelsEach], const Params& params,
                         typename Tile::Shared& shared, const Work& work, int consumer) {
  constexpr int kLastStep = kStepsPerStage - 1;
  const uint64_t first_slot = ptx::wgmma_descriptor(shared_address(shared.slots));
  const SlotReleaser<Tile> slots(shared, work);
  RingCursor<Tile::kStages> ring;
  WeightReader weights[Tile::kPanelsEach];
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    const int panel = consumer * Tile::kPanelsEach + p;
    const RowReader row(panel * kPanelColumns + threadIdx.x % kWarpgroupThreads / 4, work.column);
    weights[p] = {row, row};
  }
  ptx::mbarrier_wait(shared_address(&shared.b_loaded[0]), 0);
#pragma unroll
  for (WeightReader& reader : weights) reader.load(0, shared.stages[0]);

  int index = 0;
  do {
    const bool last = index == params.stages - 1;
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
#pragma unroll
      for (int p = 0; p < Tile::kPanelsEach; ++p) {
        uint4 fragments[4];
        weights[p].decode(step, fragments);
        if (step == kLastStep && p == 0) {
          if (!last) ring.advance();  // Reading the last stage again is cheaper than a branch.
          ptx::mbarrier_wait(shared_address(&shared.b_loaded[ring.stage]), ring.phase);
        }
        weights[p].load((step + 1) % kStepsPerStage, shared.stages[ring.stage]);

        if (p == 0) ptx::mbarrier_wait(shared_address(&shared.slot_ready[step]), index % 2);
        multiply_step(sums[p], fragments, first_slot + step * sizeof(typename Tile::Slot) / 16);
        // The step before is now complete. Nobody waits for the last stage's slots.
        if (p == 0 && step == 0) slots.release_if(index > 0, kLastStep);
        if (p == 0 && step > 0) slots.release_if(!last, step - 1);
      }
      // Consumers take turns at the last stage, so one's sums travel while the next multiplies.
      if (Tile::kSplitsK && last) {
        if (step == 0 && consumer > 0) {
          ptx::bar_sync(kFirstTurnBarrier + consumer, 2 * kWarpgroupThreads);
        }
        if (step == kLastStep && consumer + 1 < Tile::kConsumers) {
          ptx::bar_arrive(kFirstTurnBarrier + consumer + 1, 2 * kWarpgroupThreads);
        }
      }
    }
  } while (++index < params.stages);
  ptx::wgmma_wait_group<0>();
}

template <class Tile>
__device__ void run_consumer(const Params& params, typename Tile::Shared& shared, const Work& work,
                             int consumer) {
  const Epilogue epilogue(params.epilogue, kSumScale);
  const auto output = [&](int p) {
    return PanelOutput<Tile>(params, shared, consumer * Tile::kPanelsEach + p);
  };
  PanelSums<Tile> sums[Tile::kPanelsEach] = {};
#pragma unroll
  for (auto& panel : sums) ptx::pin_registers(panel);
  multiply<Tile>(sums, params, shared, work, consumer);
#pragma unroll
  for (auto& panel : sums) ptx::pin_registers(panel);

  if constexpr (Tile::kSplitsK) {
    ptx::mbarrier_wait(shared_address(shared.peer_has_room), 0);
#pragma unroll
    for (int p = 0; p < Tile::kPanelsEach; ++p) output(p).send_half(sums[p], work.rank ^ 1);
  } else {
    ptx::cluster_arrive_relaxed();  // Every copy from the peer is in.
  }
#pragma unroll
  for (int p = 0; p < Tile::kPanelsEach; ++p) {
    if constexpr (Tile::kSplitsK) output(p).add_peers_half(sums[p]);
    output(p).store(sums[p], epilogue, params, work);
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (!Tile::kSplitsK) ptx::cluster_wait();
  ptx::bulk_wait_group_read();
}

template <int kCount>
__device__ void init_barriers(uint64_t (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (uint64_t& barrier : barriers) ptx::mbarrier_init(shared_address(&barrier), arrivals);
}

// Three warps share the set-up, so that little stands before the first load.
template <class Tile>
__device__ void set_up(const Params& params, typename Tile::Shared& shared, int warp) {
  if (warp == 0) {
    init_barriers(shared.a_loaded, 1);
    init_barriers(shared.b_loaded, 1);
    ptx::fence_mbarrier_init();
  } else if (warp == 1) {
    for (const CUtensorMap* map : {&params.a, &params.sfa, &params.b[0], &params.sfb[0],
                                   &params.b[1], &params.sfb[1], &params.c}) {
      ptx::prefetch_tensormap(*map);
    }
  } else if (warp == 2) {
    constexpr int kReaders = Tile::kConsumers * (Tile::kSplitsK ? 1 : kPairCtas);
    init_barriers(shared.slot_written, kWarpgroupWarps);
    init_barriers(shared.slot_ready, 1);
    init_barriers(shared.slot_consumed, kReaders * kWarpgroupWarps);
    init_barriers(shared.peer_has_room, 1);
    init_barriers(shared.peer_sums_arrived, 1);
    ptx::fence_mbarrier_init();
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);
  const int warp = ptx::warp_index(), warpgroup = warp / kWarpgroupWarps;

  if (ptx::elect_sync()) set_up<Tile>(params, shared, warp);
  const Work work = find_work<Tile>(params);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (warp == 0 && ptx::elect_sync()) load_stage<Tile>(params, shared, work, 0);
  __syncthreads();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();

  if (warpgroup == 0) {
    ptx::setmaxnreg_dec<Tile::kCourierRegisters>();
    if (ptx::elect_sync()) run_courier<Tile>(params, shared, work, warp);
  } else if (warpgroup == 1) {
    ptx::setmaxnreg_dec<Tile::kDecoderRegisters>();
    run_decoder<Tile>(params, shared, work, warp % kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_inc<Tile::kConsumerRegisters>();
    run_consumer<Tile>(params, shared, work, warpgroup - 2);
  }
}

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/configs.cuh"] = r"""
// Hopper's tile configs: how each is launched, and the estimate that chooses among them.
#pragma once

#include <algorithm>

#include "common/config.h"
#include "sm90/kernel.cuh"

namespace nvfp4::sm90 {

template <class Tile>
int64_t count_pairs(const Problem& p) {
  return int64_t{ceil_div(p.m, Tile::kRows)} * ceil_div(p.n, Tile::kPairColumns) * p.l;
}

template <class Tile>
int64_t count_waves(const Problem& p, int sms) {
  return (count_pairs<Tile>(p) - 1) / (sms / kPairCtas) + 1;
}

template <class Tile>
int count_stages(const Problem& p) {
  return ceil_div(p.k, kStageK * Tile::kPartsOfK);
}

template <class Tile>
Plan plan_tiles(const Problem& p, int sms) {
  const auto weights = [&](const Codes& b) { return codes_map(p, b, p.n, Tile::kColumns); };
  const auto scales = [&](const Scales& sfb) {
    return scales_map(p, sfb, p.n, Tile::kWeightScaleBlocks);
  };
  // In one wave, all who need a byte read it at about the same time, so L2 need not keep it. On an
  // H200, sparing the rest of L2 lets the next launch start up to 0.4 us sooner.
  const bool one_wave = count_waves<Tile>(p, sms) == 1;
  const Params params{
      codes_map(p, p.a, p.m, Tile::kDecodedRows),
      scales_map(p, p.sfa, p.m, 1),
      {weights(p.b1), weights(p.b2)},
      {scales(p.sfb1), scales(p.sfb2)},
      output_map(p, kPanelColumns, Tile::kOutputRows, CU_TENSOR_MAP_SWIZZLE_64B),
      ceil_div(p.m, Tile::kRows),
      ceil_div(p.n, Tile::kPairColumns),
      count_stages<Tile>(p),
      one_wave ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      epilogue_params(p),
  };
  return make_plan(dual_gemm_kernel<Tile>, params, count_pairs<Tile>(p) * kPairCtas, kPairCtas,
                   Tile::kThreads, sizeof(typename Tile::Shared));
}

// Waves, times a CTA's fixed cost plus its steps. A step takes the tensor cores' time, unless the
// rows that it decodes crowd them out. The constants are a fit to cycle counts on an H200.
template <class Tile>
double estimate_cycles(const Problem& p, int sms) {
  constexpr double kTensor = 2 * Tile::kRows * Tile::kPanels;
  constexpr double kCrowded = 150 + 0.55 * kTensor + Tile::kDecodedRows + 2 * Tile::kColumns;
  constexpr double kFixed = 4000 + kTensor * (Tile::kSplitsK ? 4 : 2.5);
  const double steps = count_stages<Tile>(p) * kStepsPerStage;
  return count_waves<Tile>(p, sms) * (kFixed + steps * std::max(kTensor, kCrowded));
}

template <int kRows, int kColumns, Pairing kPairing>
constexpr Config config(std::string_view name) {
  using Tile = TileConfig<kRows, kColumns, kPairing>;
  return {name, plan_tiles<Tile>, estimate_cycles<Tile>};
}

// Named for one CTA's rows x columns of C, with "/2" where the pair splits K.
constexpr Config kConfigs[] = {
    config<128, 128, Pairing::kShareA>("128x128"),   config<128, 96, Pairing::kShareA>("128x96"),
    config<128, 64, Pairing::kShareA>("128x64"),     config<64, 128, Pairing::kShareA>("64x128"),
    config<128, 128, Pairing::kSplitK>("128x128/2"), config<128, 96, Pairing::kSplitK>("128x96/2"),
    config<128, 64, Pairing::kSplitK>("128x64/2"),   config<64, 64, Pairing::kSplitK>("64x64/2"),
    config<32, 64, Pairing::kSplitK>("32x64/2"),
};

}  // namespace nvfp4::sm90
"""

_SOURCES["sm90/table.h"] = r"""
// The config for each listed shape on Hopper. `nvfp4-dual-gemm tune` rewrites this file.
#pragma once

#include "common/config.h"

namespace nvfp4::sm90 {

constexpr Choice kTable[] = {
    {256, 4096, 7168, "128x128/2"},  // Timed on NVIDIA H200.
    {512, 4096, 7168, "128x128"},    // Timed on NVIDIA H200.
    {256, 3072, 4096, "128x96/2"},   // Timed on NVIDIA H200.
    {512, 3072, 7168, "128x96"},     // Timed on NVIDIA H200.
};

}  // namespace nvfp4::sm90
"""

_SOURCES["ptx/tcgen05.cuh"] = r"""
// Blackwell's tensor cores and tensor memory (TMEM), always for a pair of CTAs (cta_group::2).
//
// TMEM is 128 lanes by 512 columns of 32-bit cells in each CTA. An address is lane << 16 | column.
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

inline constexpr int kTmemLanes = 128;
inline constexpr int kTmemColumns = 512;

// The pair as a mask of cluster ranks. A cluster is one pair.
inline constexpr uint16_t kBothCtas = 0b11;

__device__ constexpr uint32_t tmem_offset(int lane, int column) { return lane << 16 | column; }

// One whole warp of each CTA executes these three. The address goes to shared memory at `result`.
__device__ inline void tcgen05_alloc(uint32_t result, uint32_t columns) {
  asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"
               :
               : "r"(result), "r"(columns)
               : "memory");
}

__device__ inline void tcgen05_relinquish_alloc_permit() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" ::: "memory");
}

__device__ inline void tcgen05_dealloc(uint32_t tmem, uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;"
               :
               : "r"(tmem), "r"(columns)
               : "memory");
}

// Copies 32 rows of 16 bytes into 4 columns, repeated in each quarter of the lanes. Each CTA's TMEM
// is filled from that CTA's own shared memory.
__device__ inline void tcgen05_cp_32x128b(uint32_t tmem, uint64_t source) {
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;"
               :
               : "r"(tmem), "l"(source)
               : "memory");
}

// Whether an MMA keeps its A operand for the next one, takes the kept one, or does neither.
enum class CollectorA { kDiscard, kFill, kLastUse };

#define NVFP4_TCGEN05_MMA(collector)                                                      \
  asm volatile(                                                                           \
      "{ .reg .pred add; setp.ne.u32 add, %6, 0;\n"                                       \
      "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.block16" collector             \
      " [%0], %1, %2, %3, [%4], [%5], add; }"                                             \
      :                                                                                   \
      : "r"(d), "l"(a), "l"(b), "r"(shape), "r"(sfa), "r"(sfb), "r"(uint32_t{accumulate}) \
      : "memory")

// d = a @ b.T (+ d) over 64 of K. d and the scales are in TMEM; a and b are matrix descriptors.
template <CollectorA kCollector>
__device__ inline void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t shape, uint32_t sfa,
                                   uint32_t sfb, bool accumulate) {
  if constexpr (kCollector == CollectorA::kFill) {
    NVFP4_TCGEN05_MMA(".collector::a::fill");
  } else if constexpr (kCollector == CollectorA::kLastUse) {
    NVFP4_TCGEN05_MMA(".collector::a::lastuse");
  } else {
    NVFP4_TCGEN05_MMA("");
  }
}

#undef NVFP4_TCGEN05_MMA

// Arrives on `barrier` in both CTAs once all this thread's MMAs and copies are done.
__device__ inline void tcgen05_commit(uint32_t barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
      " [%0], %1;"
      :
      : "r"(barrier), "h"(kBothCtas)
      : "memory");
}

// Thread t gets 16 columns of lane t, counted from `tmem`. Warp w can reach only the 32 lanes from
// 32 * (w % 4).
__device__ inline void tcgen05_ld_32x32b(float (&v)[16], uint32_t tmem) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]), "=f"(v[6]),
        "=f"(v[7]), "=f"(v[8]), "=f"(v[9]), "=f"(v[10]), "=f"(v[11]), "=f"(v[12]), "=f"(v[13]),
        "=f"(v[14]), "=f"(v[15])
      : "r"(tmem)
      : "memory");
}

__device__ inline void tcgen05_wait_ld() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// A barrier orders tcgen05 work only with the first of these before it and the second after it.
__device__ inline void tcgen05_fence_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void tcgen05_fence_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["ptx/tcgen05_descriptors.cuh"] = r"""
// The descriptors that tcgen05 instructions take (PTX ISA, tcgen05, "Matrix Descriptors").
#pragma once

#include <cstdint>

namespace nvfp4::ptx {

// A K-major matrix in shared memory, in groups of 8 dense rows.
class MatrixDescriptor {
 public:
  // Rows of 128 bytes, as TMA's 128-byte swizzle leaves them at a multiple of 1024.
  __device__ static MatrixDescriptor swizzled_rows(uint32_t address) {
    return {address, /*row_bytes=*/128, /*swizzle=*/2};
  }

  // Rows of 16 bytes with no swizzle, which is what a block of scales is.
  __device__ static MatrixDescriptor plain_rows(uint32_t address) {
    return {address, /*row_bytes=*/16, /*swizzle=*/0};
  }

  // The descriptor of what starts `bytes` further on. The swizzle acts on final addresses, so this
  // also steps along K inside a swizzled row.
  __device__ uint64_t at(uint32_t bytes) const {
    return uint64_t{layout_} << 32 | (start_ + bytes / kUnitBytes);
  }

 private:
  static constexpr uint32_t kUnitBytes = 16;
  // A shared address holds its CTA's rank above these bits. A pair reads the same offset in both.
  static constexpr uint32_t kOffsetMask = (1 << 18) - 1;
  static constexpr uint32_t kVersion = 1;

  __device__ MatrixDescriptor(uint32_t address, uint32_t row_bytes, uint32_t swizzle)
      : start_((address & kOffsetMask) / kUnitBytes),
        layout_(8 * row_bytes / kUnitBytes | kVersion << (46 - 32) | swizzle << (61 - 32)) {}

  uint32_t start_;   // Bits 0-31. The leading-dimension offset is unused in both layouts.
  uint32_t layout_;  // Bits 32-63, beginning with the distance between groups of rows.
};

// The instruction descriptor of an m x n x 64 NVFP4 MMA, where m and n are the pair's totals. The
// fields left zero mean dense, K-major, not negated, and E4M3 scales from byte 0 of their cells.
__host__ __device__ constexpr uint32_t nvfp4_instruction_descriptor(uint32_t m, uint32_t n) {
  constexpr uint32_t kE2M1 = 1;
  const uint32_t a_type = kE2M1 << 7, b_type = kE2M1 << 10;
  return a_type | b_type | n / 8 << 17 | m / 128 << 27;
}

}  // namespace nvfp4::ptx
"""

_SOURCES["ptx/tcgen05_pair.cuh"] = r"""
// The loads and barrier operations through which the two CTAs of a tcgen05 pair work as one.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"

namespace nvfp4::ptx {

__device__ inline void tma_prefetch_l2(const CUtensorMap& map, Box box, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               :
               : "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "l"(uint64_t(policy))
               : "memory");
}

// Loads into this CTA and credits the whole box to `barrier`, which may be in either of the pair.
__device__ inline void tma_load_pair(uint32_t destination, const CUtensorMap& map, Box box,
                                     uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "l"(uint64_t(policy))
      : "memory");
}

// Loads into both CTAs and credits both copies to the one `barrier`.
__device__ inline void tma_multicast_pair(uint32_t destination, const CUtensorMap& map, Box box,
                                          uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
      :
      : "r"(destination), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier),
        "h"(kBothCtas), "l"(uint64_t(policy))
      : "memory");
}

// Arrives on a mapped barrier and orders no memory: a release at this scope would cost a GPU-wide
// fence. Between the two tcgen05 fences it still hands TMEM over.
__device__ inline void mbarrier_arrive_relaxed_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

// As mbarrier_wait, for a barrier that the other CTA signals. It acquires shared memory alone: a
// full acquire at this scope would invalidate L1 on every call.
__device__ inline void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }\n"
      "fence.acquire.sync_restrict::shared::cluster.cluster;"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

}  // namespace nvfp4::ptx
"""

_SOURCES["sm100/layout.cuh"] = r"""
// The tile of a CTA pair, and what it occupies in shared and tensor memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/format.h"
#include "ptx/tcgen05.cuh"

namespace nvfp4::sm100 {

inline constexpr int kPairCtas = 2;
inline constexpr int kCtaRows = ptx::kTmemLanes;
inline constexpr int kTileRows = kPairCtas * kCtaRows;

// One MMA covers one block of scales, which takes a TMEM column for each 32 rows.
inline constexpr int kMmasPerStage = kStageK / kScaleBlockK;
inline constexpr int kRowsPerScaleColumn = 32;
inline constexpr int kScaleBlockColumns = kScaleBlockRows / kRowsPerScaleColumn;

inline constexpr int kLoadWarp = 0;
inline constexpr int kMmaWarp = 1;
inline constexpr int kFirstEpilogueWarp = 2;
inline constexpr int kEpilogueWarps = 8;
inline constexpr int kThreads = 32 * (kFirstEpilogueWarp + kEpilogueWarps);

// A pair computes kTileRows x kWidth_ outputs.
template <int kWidth_>
struct Layout {
  static constexpr int kWidth = kWidth_;
  static_assert(kWidth == 64 || kWidth == 128, "a tile's scales must be a block or half of one");

  // Each CTA holds its own rows of A and half the rows of B1 and B2, but the scales of all of them.
  static constexpr int kCtaWeightRows = kWidth / kPairCtas;

  struct Stage {
    alignas(1024) uint8_t a[kCtaRows * kStageRowBytes];
    alignas(1024) uint8_t b1[kCtaWeightRows * kStageRowBytes];
    alignas(1024) uint8_t b2[kCtaWeightRows * kStageRowBytes];
    uint8_t sfa[kStageScaleBytes], sfb1[kStageScaleBytes], sfb2[kStageScaleBytes];
  };
  static constexpr int kUpBytes = sizeof(Stage::b2) + sizeof(Stage::sfb2);
  static constexpr int kGateBytes = sizeof(Stage) - kUpBytes;

  // TMEM: | gate sums | up sums | stage 0: sfa, sfb1, sfb2 | stage 1 ... |. With scale columns of
  // its own for each stage, no copy can overwrite what an earlier MMA is still reading.
  static constexpr int kGateColumn = 0;
  static constexpr int kUpColumn = kWidth;
  static constexpr int kScalesColumn = 2 * kWidth;
  static constexpr int kOperandScaleColumns = kMmasPerStage * kScaleBlockColumns;
  static constexpr int kStageScaleColumns = 3 * kOperandScaleColumns;

  static constexpr int kBarrierBytes = 1024;
  static constexpr int kStages =
      std::min<int>((kSharedCapacityBytes - kBarrierBytes) / sizeof(Stage),
                    (ptx::kTmemColumns - kScalesColumn) / kStageScaleColumns);

  struct Shared {
    Stage stages[kStages];
    uint64_t gate_loaded[kStages], up_loaded[kStages], stage_free[kStages];
    uint64_t gate_done, up_done, sums_free;
    uint32_t tmem;
  };
  static_assert(sizeof(Shared) <= kSharedCapacityBytes);

  // Published B200 rates: one product's MMAs for a stage, and SiLU on a CTA's outputs at three
  // special-function operations for two outputs and 16 operations a cycle.
  static constexpr int kProductCycles = kWidth == 64 ? 174 : 256;
  static constexpr int kSiluCycles = kCtaRows * kWidth * 3 / 2 / 16;

  // The gate product finishes this many K steps early: enough for the up product's remaining MMAs
  // to cover the SiLU, if the ring can hold them.
  static constexpr int kGateLeadSteps = std::min(kStages, ceil_div(kSiluCycles, kProductCycles));
};

}  // namespace nvfp4::sm100
"""

_SOURCES["sm100/schedule.cuh"] = r"""
// The order of work: which tiles a pair takes, and how it walks along K in each.
#pragma once

#include <cstdint>

#include "common/error.h"
#include "common/problem.h"
#include "common/ring.cuh"
#include "sm100/layout.cuh"

namespace nvfp4::sm100 {

// Division of numbers below 2^31 as a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  uint32_t value, multiplier, shift = 31;

  explicit Divisor(uint32_t divisor) : value(divisor) {
    while (uint64_t{1} << (shift - 31) < divisor) ++shift;
    multiplier = ((uint64_t{1} << shift) + divisor - 1) / divisor;
  }

  __device__ uint32_t quotient(uint32_t x) const { return uint64_t{x} * multiplier >> shift; }
};

// Where a tile starts in c.
struct Tile {
  uint32_t row, column, batch;
};

inline int64_t count_tiles(const Problem& p, int width) {
  return int64_t{ceil_div(p.m, kTileRows)} * ceil_div(p.n, width) * p.l;
}

// Pair i takes tiles i, i + pairs, and so on. Tiles that run together sweep the smaller of A and
// the weights, which can then stay in L2 while the larger is read once.
struct TileOrder {
  uint32_t tiles;
  uint32_t width;
  bool rows_first;
  Divisor inner, outer;

  static TileOrder of(const Problem& p, int width) {
    const int64_t tiles = count_tiles(p, width);
    require(tiles <= INT32_MAX, "c must have fewer than 2^31 tiles, but has ", tiles);
    const Divisor down(ceil_div(p.m, kTileRows)), across(ceil_div(p.n, width));
    const bool rows_first = p.m <= 2 * int64_t{p.n};
    return {uint32_t(tiles), uint32_t(width), rows_first, rows_first ? down : across,
            rows_first ? across : down};
  }

  __device__ Tile locate(uint32_t index) const {
    const uint32_t sweep = inner.quotient(index), batch = outer.quotient(sweep);
    const uint32_t i = index - sweep * inner.value, j = sweep - batch * outer.value;
    return {(rows_first ? i : j) * kTileRows, (rows_first ? j : i) * width, batch};
  }

  __device__ Tile first() const { return locate(blockIdx.x / kPairCtas); }

  // Calls visit(tile, round) for each of this pair's tiles. The caller brings first(), which it can
  // work out while it waits for something else.
  template <class Visit>
  __device__ void for_each(Tile tile, Visit visit) const {
    for (uint32_t round = 0, index = blockIdx.x / kPairCtas;; ++round) {
      visit(tile, round);
      index += gridDim.x / kPairCtas;
      if (index >= tiles) break;
      tile = locate(index);
    }
  }
};

// The products that one visit to a K step serves.
template <bool kGate_, bool kUp_>
struct Products {
  static constexpr bool kGate = kGate_, kUp = kUp_;
};

// Calls visit(products, step, slot) along one tile's K: both products together, except that the
// last steps are walked twice, first for the gate and then for the up product. Loads follow this
// order too. Loading is the bottleneck, so the gate can finish early only if its operands do.
template <class L, class Visit>
__device__ void walk_k(int steps, RingCursor<L::kStages>& ring, Visit visit) {
  const int split = max(steps - L::kGateLeadSteps, 0);
#pragma unroll 1
  for (int step = 0; step < split; ++step, ring.advance()) {
    visit(Products<true, true>{}, step, ring);
  }
  RingCursor<L::kStages> ahead = ring;
#pragma unroll 1
  for (int step = split; step < steps; ++step, ahead.advance()) {
    visit(Products<true, false>{}, step, ahead);
  }
#pragma unroll 1
  for (int step = split; step < steps; ++step, ring.advance()) {
    visit(Products<false, true>{}, step, ring);
  }
}

}  // namespace nvfp4::sm100
"""

_SOURCES["sm100/kernel.cuh"] = r"""
// The Blackwell kernel. A pair of CTAs computes 256 x kWidth tiles of c with block-scaled
// tcgen05.mma, and keeps the sums of both products in tensor memory. CTA 0 is the leader.
//
//   warp 0     loader      fills this CTA's stages with TMA, 256 of K at a time
//   warp 1     multiplier  owns TMEM; in the leader, issues the pair's scale copies and MMAs
//   warps 2-9  epilogue    takes SiLU of the gate sums while the up product finishes, then stores
//
// The first two run their loops as whole warps and elect a lane only to issue. ptxas then keeps
// addresses and descriptors in uniform registers, which it will not do in one lane's loop.
//
//   barrier         in      arrivals                      waiter      then it is safe to
//   gate_loaded[s]  leader  its loader; both CTAs' bytes  multiplier  read A, B1 and their scales
//   up_loaded[s]    leader  its loader; both CTAs' bytes  multiplier  read B2 and its scales
//   stage_free[s]   both    a commit                      loader      refill the stage
//   gate_done       both    a commit                      epilogue    read the gate sums
//   up_done         both    a commit                      epilogue    read the up sums
//   sums_free       leader  both CTAs' epilogue warps     multiplier  write both CTAs' TMEM
//
// A stage's scale columns are free when its shared memory is: the commit that frees the stage comes
// before the loads that the multiplier waits for.
#pragma once

#include "common/epilogue.cuh"
#include "common/tensor_map.h"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tcgen05_descriptors.cuh"
#include "ptx/tcgen05_pair.cuh"
#include "ptx/tma.cuh"
#include "sm100/layout.cuh"
#include "sm100/schedule.cuh"

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209
#error "The Blackwell kernel needs nvcc 12.9 or later"
#endif

namespace nvfp4::sm100 {

using ptx::shared_address;

struct Params {
  CUtensorMap a, b1, b2, sfa, sfb1, sfb2;
  TileOrder order;
  int steps;  // Stages along K. The last is padded with zeros.
  ptx::CachePolicy weight_policy;
  uint16_t* c;
  int m, n;
  bool rows_start_sectors;  // Every row of c starts at a multiple of 32 bytes.
  EpilogueParams epilogue;
};

inline constexpr int kLeader = 0;
inline constexpr auto kActivationPolicy = ptx::CachePolicy::kEvictNormal;

__device__ inline void wait(uint64_t& barrier, uint32_t parity) {
  ptx::mbarrier_wait_cluster(shared_address(&barrier), parity);
}

template <class Shared>
__device__ void init_barriers(Shared& shared, int rank) {
  const auto init = [](uint64_t& barrier, int arrivals) {
    ptx::mbarrier_init(shared_address(&barrier), arrivals);
  };
  if (rank == kLeader) {
    for (uint64_t& barrier : shared.gate_loaded) init(barrier, 1);
    for (uint64_t& barrier : shared.up_loaded) init(barrier, 1);
    init(shared.sums_free, kPairCtas * kEpilogueWarps);
  }
  for (uint64_t& barrier : shared.stage_free) init(barrier, 1);
  init(shared.gate_done, 1);
  init(shared.up_done, 1);
  ptx::fence_mbarrier_init();
}

// The boxes that one CTA loads for a K step of a tile.
template <class L>
struct Boxes {
  ptx::Box a, b, sfa, sfb;

  __device__ Boxes(Tile tile, int step, int rank) {
    const uint32_t codes = step * kStageRowBytes, scales = step * kStageScaleElements;
    a = {codes, tile.row + rank * kCtaRows, tile.batch};
    b = {codes, tile.column + rank * L::kCtaWeightRows, tile.batch};
    sfa = {scales, a.y / kScaleBlockRows, tile.batch};
    sfb = {scales, tile.column / kScaleBlockRows, tile.batch};
  }
};

// Each CTA fetches the scales of one weight matrix for both.
__device__ inline const CUtensorMap& weight_scales(const Params& p, int rank) {
  return rank == kLeader ? p.sfb1 : p.sfb2;
}

__device__ inline void prefetch_maps(const Params& p, int rank) {
  for (const CUtensorMap* map : {&p.b1, &p.b2, &p.a, &weight_scales(p, rank), &p.sfa}) {
    ptx::prefetch_tensormap(*map);
  }
}

// Requests this CTA's share of a stage. Weights go first because they come from further away: other
// pairs bring A into L2.
template <class L, class Products>
__device__ void load_stage(const Params& p, typename L::Shared& shared, int index,
                           const Boxes<L>& box, int rank) {
  using ptx::tma_load_pair, ptx::tma_multicast_pair;
  constexpr bool kGate = Products::kGate, kUp = Products::kUp;
  const auto& stage = shared.stages[index];
  const uint32_t gate_loaded = shared_address(&shared.gate_loaded[index]);
  const uint32_t up_loaded = shared_address(&shared.up_loaded[index]);
  const uint32_t gate = ptx::mapa(gate_loaded, kLeader), up = ptx::mapa(up_loaded, kLeader);

  if (kGate) tma_load_pair(shared_address(stage.b1), p.b1, box.b, gate, p.weight_policy);
  if (kUp) tma_load_pair(shared_address(stage.b2), p.b2, box.b, up, p.weight_policy);
  if (kGate) tma_load_pair(shared_address(stage.a), p.a, box.a, gate, kActivationPolicy);
  if (kGate && rank == kLeader) {
    tma_multicast_pair(shared_address(stage.sfb1), p.sfb1, box.sfb, gate, p.weight_policy);
  }
  if (kUp && rank != kLeader) {
    tma_multicast_pair(shared_address(stage.sfb2), p.sfb2, box.sfb, up, p.weight_policy);
  }
  if (kGate) tma_load_pair(shared_address(stage.sfa), p.sfa, box.sfa, gate, kActivationPolicy);

  // Bytes may land before they are announced: the phase stays open until this arrival.
  if (rank == kLeader) {
    if (kGate) ptx::mbarrier_arrive_expect_tx(gate_loaded, kPairCtas * L::kGateBytes);
    if (kUp) ptx::mbarrier_arrive_expect_tx(up_loaded, kPairCtas * L::kUpBytes);
  }
}

template <class L>
__device__ void run_loader(const Params& p, typename L::Shared& shared, int rank) {
  // All this is done while the barriers are being set up.
  const Tile first = p.order.first();
  ptx::griddepcontrol_wait();
  if (ptx::elect_sync()) {
    const Boxes<L> box(first, 0, rank);
    ptx::tma_prefetch_l2(weight_scales(p, rank), box.sfb, p.weight_policy);
    ptx::tma_prefetch_l2(p.sfa, box.sfa, kActivationPolicy);
  }
  __syncwarp();
  ptx::cluster_wait();

  RingCursor<L::kStages> ring;
  p.order.for_each(first, [&](Tile tile, uint32_t round) {
    const int fresh_stages = round == 0 ? L::kStages : 0;
    walk_k<L>(p.steps, ring, [&](auto products, int step, auto slot) {
      using P = decltype(products);
      if (P::kGate && step >= fresh_stages) wait(shared.stage_free[slot.stage], slot.phase ^ 1);
      if (ptx::elect_sync()) load_stage<L, P>(p, shared, slot.stage, {tile, step, rank}, rank);
    });
  });

  // A CTA must not exit while a commit is on its way to one of its barriers.
#pragma unroll 1
  for (int i = 0; i < L::kStages; ++i, ring.advance()) {
    wait(shared.stage_free[ring.stage], ring.phase ^ 1);
  }
}

// Issues one stage's scale copies and MMAs. Each copy stands just before the first MMA to need it.
// `sfb_skip` is the number of scale columns that lie before the tile's rows in their block.
template <class L, class Products>
__device__ void multiply_stage(typename L::Shared& shared, int index, uint32_t tmem, int sfb_skip,
                               bool accumulate) {
  using ptx::CollectorA, ptx::MatrixDescriptor;
  constexpr bool kGate = Products::kGate, kUp = Products::kUp;
  // Where both products run together, the second takes A from the collector, not shared memory.
  constexpr CollectorA kGateA = kUp ? CollectorA::kFill : CollectorA::kDiscard;
  constexpr CollectorA kUpA = kGate ? CollectorA::kLastUse : CollectorA::kDiscard;
  constexpr uint32_t kShape = ptx::nvfp4_instruction_descriptor(kTileRows, L::kWidth);

  const auto& first = shared.stages[0];
  const auto a = MatrixDescriptor::swizzled_rows(shared_address(first.a));
  const auto b1 = MatrixDescriptor::swizzled_rows(shared_address(first.b1));
  const auto b2 = MatrixDescriptor::swizzled_rows(shared_address(first.b2));
  const auto sfa = MatrixDescriptor::plain_rows(shared_address(first.sfa));
  const auto sfb1 = MatrixDescriptor::plain_rows(shared_address(first.sfb1));
  const auto sfb2 = MatrixDescriptor::plain_rows(shared_address(first.sfb2));
  const uint32_t stage_bytes = index * sizeof first;
  const uint32_t stage_scales = tmem + L::kScalesColumn + index * L::kStageScaleColumns;

#pragma unroll
  for (int i = 0; i < kMmasPerStage; ++i) {
    const uint32_t codes = stage_bytes + i * (kStageRowBytes / kMmasPerStage);
    const uint32_t scales = stage_bytes + i * kScaleBlockBytes;
    const uint32_t sfa_tmem = stage_scales + i * kScaleBlockColumns;
    const uint32_t sfb1_tmem = sfa_tmem + L::kOperandScaleColumns;
    const uint32_t sfb2_tmem = sfb1_tmem + L::kOperandScaleColumns;
    const bool add = accumulate || i > 0;

    if (kGate) ptx::tcgen05_cp_32x128b(sfa_tmem, sfa.at(scales));
    if (kGate) ptx::tcgen05_cp_32x128b(sfb1_tmem, sfb1.at(scales));
    if (kUp) ptx::tcgen05_cp_32x128b(sfb2_tmem, sfb2.at(scales));
    if (kGate) {
      ptx::tcgen05_mma<kGateA>(tmem + L::kGateColumn, a.at(codes), b1.at(codes), kShape, sfa_tmem,
                               sfb1_tmem + sfb_skip, add);
    }
    if (kUp) {
      ptx::tcgen05_mma<kUpA>(tmem + L::kUpColumn, a.at(codes), b2.at(codes), kShape, sfa_tmem,
                             sfb2_tmem + sfb_skip, add);
    }
  }
}

template <class L>
__device__ void run_multiplier(const Params& p, typename L::Shared& shared, uint32_t tmem) {
  const auto commit = [](uint64_t& barrier) { ptx::tcgen05_commit(shared_address(&barrier)); };
  RingCursor<L::kStages> ring;
  p.order.for_each(p.order.first(), [&](Tile tile, uint32_t round) {
    const int sfb_skip = tile.column % kScaleBlockRows / kRowsPerScaleColumn;
    wait(shared.sums_free, round % 2);
    walk_k<L>(p.steps, ring, [&](auto products, int step, auto slot) {
      using P = decltype(products);
      if (P::kGate) wait(shared.gate_loaded[slot.stage], slot.phase);
      if (P::kUp) wait(shared.up_loaded[slot.stage], slot.phase);
      ptx::tcgen05_fence_after_thread_sync();
      if (ptx::elect_sync()) {
        multiply_stage<L, P>(shared, slot.stage, tmem, sfb_skip, /*accumulate=*/step > 0);
        if (P::kGate != P::kUp && step == p.steps - 1) {
          commit(P::kGate ? shared.gate_done : shared.up_done);
        }
        if (P::kUp) commit(shared.stage_free[slot.stage]);
      }
    });
  });
}

// A thread handles a row's outputs in runs that fill one 32-byte sector of c.
inline constexpr int kRun = 16;

// Stores as much of a run as lies inside c: `columns_left` is a multiple of 8, and may be negative.
__device__ inline void store_run(uint16_t* run, const uint32_t (&pairs)[kRun / 2], int columns_left,
                                 bool is_sector) {
  if (is_sector) {
    if (columns_left > 0) ptx::st_global_v8(run, pairs);
  } else {
    uint4* halves = reinterpret_cast<uint4*>(run);
    if (columns_left > 0) halves[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    if (columns_left > kRun / 2) halves[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
}

// A warp can reach only one quarter of TMEM's lanes, so two warps share each 32 rows by columns.
template <class L>
__device__ void run_epilogue(const Params& p, typename L::Shared& shared, uint32_t tmem, int rank,
                             int warp) {
  constexpr int kWarpColumns = L::kWidth / (kEpilogueWarps / 4), kRuns = kWarpColumns / kRun;
  const int warp_row = warp % 4 * 32, warp_column = (warp - kFirstEpilogueWarp) / 4 * kWarpColumns;
  const uint32_t sums = tmem + ptx::tmem_offset(warp_row, warp_column);
  const auto wait_for_sums = [](uint64_t& done, uint32_t parity) {
    wait(done, parity);
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();
  };

  ptx::griddepcontrol_wait();
  const Epilogue epilogue(p.epilogue);
  p.order.for_each(p.order.first(), [&](Tile tile, uint32_t round) {
    // For the first tile, this tells the leader that this CTA's TMEM has been allocated.
    ptx::tcgen05_fence_before_thread_sync();
    __syncwarp();
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_relaxed_cluster(ptx::mapa(shared_address(&shared.sums_free), kLeader));
    }

    const int first_row = tile.row + rank * kCtaRows + warp_row, row = first_row + threadIdx.x % 32;
    const int column = tile.column + warp_column;
    const int columns_left = row < p.m ? p.n - column : 0;
    uint16_t* out = p.c + (int64_t{tile.batch} * p.m + row) * p.n + column;

    // Warps below the last row skip the SiLU. Without a branch here ptxas lifts the second wait,
    // which can suspend the warp, into the middle of it.
    float gate[kRuns][kRun] = {};
    wait_for_sums(shared.gate_done, round % 2);
    if (first_row < p.m) {
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        ptx::tcgen05_ld_32x32b(gate[r], sums + L::kGateColumn + r * kRun);
        ptx::tcgen05_wait_ld();
#pragma unroll
        for (int i = 0; i < kRun; i += 2) epilogue.gate_pair(gate[r][i], gate[r][i + 1]);
      }
    }

    wait_for_sums(shared.up_done, round % 2);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      float up[kRun];
      uint32_t pairs[kRun / 2];
      ptx::tcgen05_ld_32x32b(up, sums + L::kUpColumn + r * kRun);
      ptx::tcgen05_wait_ld();
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        pairs[i / 2] = epilogue.pack(gate[r][i] * up[i], gate[r][i + 1] * up[i + 1]);
      }
      store_run(out + r * kRun, pairs, columns_left - r * kRun, p.rows_start_sectors);
      __syncwarp();
    }
  });
}

// Allocates all of TMEM and gives its address to the MMA and epilogue warps. The loader does not
// take part, so that no load waits for this.
template <class Shared>
__device__ uint32_t allocate_tmem(Shared& shared, int warp) {
  constexpr int kAllocated = 1;  // A named barrier.
  if (warp == kMmaWarp) {
    ptx::tcgen05_alloc(shared_address(&shared.tmem), ptx::kTmemColumns);
    ptx::tcgen05_relinquish_alloc_permit();
  }
  ptx::tcgen05_fence_before_thread_sync();
  ptx::bar_sync(kAllocated, 32 * (1 + kEpilogueWarps));
  ptx::tcgen05_fence_after_thread_sync();
  return __shfl_sync(0xffffffff, shared.tmem, 0);  // The shuffle marks it as uniform.
}

template <class L>
__global__ void __cluster_dims__(kPairCtas) __launch_bounds__(kThreads, 1)
    dual_gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename L::Shared*>(shared_bytes);
  const int warp = ptx::warp_index(), rank = ptx::cluster_ctarank();

  // Past the wait for this cluster barrier, the other CTA is running and its barriers are ready.
  if (warp == kMmaWarp && ptx::elect_sync()) init_barriers(shared, rank);
  if (warp == kFirstEpilogueWarp && ptx::elect_sync()) prefetch_maps(p, rank);
  __syncwarp();
  ptx::cluster_arrive_relaxed();

  uint32_t tmem = 0;
  if (warp == kLoadWarp) {
    run_loader<L>(p, shared, rank);
  } else {
    ptx::cluster_wait();
    tmem = allocate_tmem(shared, warp);
    // No sooner: the next kernel could take the TMEM and then wait for this one.
    ptx::griddepcontrol_launch_dependents();
    if (warp != kMmaWarp) {
      run_epilogue<L>(p, shared, tmem, rank, warp);
    } else if (rank == kLeader) {
      run_multiplier<L>(p, shared, tmem);
    }
  }

  // Past this one, neither CTA touches TMEM or the other's shared memory again.
  __syncwarp();
  ptx::tcgen05_fence_before_thread_sync();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::tcgen05_fence_after_thread_sync();
  if (warp == kMmaWarp) ptx::tcgen05_dealloc(tmem, ptx::kTmemColumns);
}

}  // namespace nvfp4::sm100
"""

_SOURCES["sm100/configs.cuh"] = r"""
// The Blackwell tile configs: how each turns a Problem into a launch, and its likely cost.
#pragma once

#include <algorithm>

#include "common/config.h"
#include "sm100/kernel.cuh"

namespace nvfp4::sm100 {

// One CTA fills an SM, so more pairs than this would only queue. These loop instead.
inline int resident_pairs(int sms) { return std::max(sms / kPairCtas, 1); }

template <class L>
Plan plan_tiles(const Problem& p, int sms) {
  const TileOrder order = TileOrder::of(p, L::kWidth);
  const uint32_t pairs = std::min<uint32_t>(order.tiles, resident_pairs(sms));
  // In a single wave, everything that needs a weight reads it at about the same time.
  const bool one_wave = pairs == order.tiles;
  const Params params{
      codes_map(p, p.a, p.m, kCtaRows),
      codes_map(p, p.b1, p.n, L::kCtaWeightRows),
      codes_map(p, p.b2, p.n, L::kCtaWeightRows),
      scales_map(p, p.sfa, p.m, 1),
      scales_map(p, p.sfb1, p.n, 1),
      scales_map(p, p.sfb2, p.n, 1),
      order,
      ceil_div(p.k, kStageK),
      one_wave ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
      static_cast<uint16_t*>(p.c),
      p.m,
      p.n,
      p.n % kRun == 0 && reinterpret_cast<uintptr_t>(p.c) % (kRun * sizeof(uint16_t)) == 0,
      epilogue_params(p),
  };
  return make_plan(dual_gemm_kernel<L>, params, kPairCtas * pairs, kPairCtas, kThreads,
                   sizeof(typename L::Shared));
}

// A stage takes as long as the slower of its loads and its MMAs, at published B200 rates.
template <class L>
double estimate_cycles(const Problem& p, int sms) {
  constexpr double kFillBytesPerCycle = 58;
  const double stage =
      std::max(sizeof(typename L::Stage) / kFillBytesPerCycle, 2.0 * L::kProductCycles);
  const int64_t waves = (count_tiles(p, L::kWidth) - 1) / resident_pairs(sms) + 1;
  return waves * (ceil_div(p.k, kStageK) * stage + L::kSiluCycles);
}

constexpr Config kConfigs[] = {
    {"256x64", plan_tiles<Layout<64>>, estimate_cycles<Layout<64>>},
    {"256x128", plan_tiles<Layout<128>>, estimate_cycles<Layout<128>>},
};

}  // namespace nvfp4::sm100
"""

_SOURCES["sm100/table.h"] = r"""
// The config for each listed shape on Blackwell. `nvfp4-dual-gemm tune` rewrites this file.
// Untimed.
#pragma once

#include "common/config.h"

namespace nvfp4::sm100 {

constexpr Choice kTable[] = {
    {256, 4096, 7168, "256x64"},
    {512, 4096, 7168, "256x128"},
    {256, 3072, 4096, "256x64"},
    {512, 3072, 7168, "256x128"},
};

}  // namespace nvfp4::sm100
"""

_SOURCES["kernels.cu"] = r"""
// The device half of a build: one architecture's kernels, and the choice among them.
// It never sees torch: nvcc -std=c++17 -Icsrc -DNVFP4_ARCH=90 -gencode=arch=compute_90a,code=sm_90a
#include <algorithm>
#include <iterator>

#include "common/config.h"
#include "common/zero_fill.cuh"

#if NVFP4_ARCH == 90
#include "sm90/configs.cuh"
#include "sm90/table.h"
namespace arch = nvfp4::sm90;
#elif NVFP4_ARCH == 100
#include "sm100/configs.cuh"
#include "sm100/table.h"
namespace arch = nvfp4::sm100;
#else
#error "Define NVFP4_ARCH as 90 (for sm_90a) or 100 (for sm_100a and sm_103a)"
#endif

namespace nvfp4 {
namespace {

const Config& config_named(std::string_view name) {
  for (const Config& config : arch::kConfigs) {
    if (config.name == name) return config;
  }
  std::string names;
  for (const std::string& known : config_names()) names += known + ", ";
  fail("config must be one of ", names, "but is ", name);
}

// The table's row for this shape if there is one, else the config with the lowest estimate.
const Config& choose_config(const Problem& p, int sms) {
  for (const Choice& row : arch::kTable) {
    if (row.m == p.m && row.n == p.n && row.k == p.k && p.l == 1) return config_named(row.config);
  }
  return *std::min_element(std::begin(arch::kConfigs), std::end(arch::kConfigs),
                           [&](const Config& x, const Config& y) {
                             return x.estimate_cycles(p, sms) < y.estimate_cycles(p, sms);
                           });
}

}  // namespace

std::vector<std::string> config_names() {
  std::vector<std::string> names;
  for (const Config& config : arch::kConfigs) names.emplace_back(config.name);
  return names;
}

Plan plan(const Problem& problem, std::string_view config) {
  const Config* requested = config.empty() ? nullptr : &config_named(config);
  // A tensor map cannot describe an empty tensor, so these sizes never reach an architecture.
  if (problem.m == 0 || problem.n == 0 || problem.l == 0) return {};
  if (problem.k == 0) return plan_zero_fill(problem);

  int device, sms;
  NVFP4_CHECK_CUDA(cudaGetDevice(&device));
  // The tensor-map encoder needs a current context, which a new thread lacks until this call.
  NVFP4_CHECK_CUDA(cudaSetDevice(device));
  NVFP4_CHECK_CUDA(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  return (requested ? *requested : choose_config(problem, sms)).plan(problem, sms);
}

}  // namespace nvfp4
"""
# END GENERATED

if __name__ == "__main__":
    try:
        for _target in _targets():
            print(f"built {_build(_target, _SOURCES)}")
    except RuntimeError as error:
        sys.exit(str(error))
