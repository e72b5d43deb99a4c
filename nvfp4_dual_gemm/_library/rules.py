"""What the operators ask of their arguments on any device. See memory_rules.py too."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor

from .layout import GROUP, SCALE_DTYPES, blocked_size

ACTIVATIONS = ("silu", "gelu_tanh")
CODE_DTYPES = (torch.float4_e2m1fn_x2, torch.uint8)
HALF_DTYPES = (torch.float16, torch.bfloat16)
K_MULTIPLE = 64
N_MULTIPLE = 8
MAX_SIZE = 2_000_000_000


def refuse(rule: str) -> NoReturn:
    raise RuntimeError(f"nvfp4_dual_gemm: {rule}")


def require(holds: bool, rule: str) -> None:
    if not holds:
        refuse(rule)


def _text(*dtypes: torch.dtype) -> str:
    return " or ".join(repr(dtype).removeprefix("torch.") for dtype in dtypes)


def shape_text(shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, shape))})"


def require_dense(name: str, t: Tensor) -> None:
    if t.is_nested or t.layout != torch.strided:
        kind = "nested" if t.is_nested else str(t.layout).removeprefix("torch.")
        refuse(f"{name} must be a dense tensor, but is {kind}")


def require_dtype(name: str, t: Tensor | None, *dtypes: torch.dtype) -> None:
    if t is None:  # torch's dispatcher lets it through.
        refuse(f"{name} must be a tensor, but is None")
    if t.dtype not in dtypes:
        refuse(f"{name} must have dtype {_text(*dtypes)}, but has {_text(t.dtype)}")


def require_rank(name: str, t: Tensor, rank: int, axes: str) -> None:
    if t.dim() != rank:
        refuse(f"{name} must have shape {axes}, but has {shape_text(t.shape)}")


def require_shape(name: str, t: Tensor, axes: str, *shape: int) -> None:
    if t.shape != shape:
        refuse(
            f"{name} must have shape {axes} = {shape_text(shape)}, but has {shape_text(t.shape)}"
        )


def checked_size(name: str, axis: str, size: int, multiple_of: int = 1) -> int:
    if size % multiple_of or size > MAX_SIZE:
        rule = f"a multiple of {multiple_of}" if size % multiple_of else f"at most {MAX_SIZE}"
        refuse(f"{name} must have {axis} {rule}, but has {axis} = {size}")
    return size


def require_blocked(name: str, t: Tensor, rows: int, k: int) -> None:
    size = blocked_size(rows, k // GROUP)
    require_dtype(name, t, *SCALE_DTYPES)
    if t.dim() not in (1, 2) or (size > 0 and t.shape == (rows, k // GROUP)):
        refuse(
            f"{name} must be blocked: pass row-major scales through to_blocked(), and flatten() "
            f"any that are blocked already. It has shape {shape_text(t.shape)}"
        )
    if t.numel() != size:
        wanted = f"{size} elements for {rows} rows and K = {k}"
        refuse(f"{name} must have {wanted}, but has {t.numel()}")


def require_factor(name: str, t: Tensor | None, columns: int | None = None) -> None:
    """With `columns`, there may be a factor for each."""
    if t is None:
        return
    require_dtype(name, t, torch.float32)
    if t.numel() != 1 and t.shape != (columns,):
        wanted = "one element" + (f" or shape (N) = ({columns})" if columns else "")
        refuse(f"{name} must have {wanted}, but has shape {shape_text(t.shape)}")


def is_by_column(alpha: Tensor | None, n: int) -> TypeGuard[Tensor]:
    """Whether `gemm`'s alpha has a factor for each of its N columns."""
    return alpha is not None and alpha.shape == (n,)


def require_gate(activation: str, limit: float | None, gated: bool = True) -> None:
    if not gated:
        require(
            activation == "relu2", f"activation must be relu2 with no gate, but is {activation}"
        )
        require(limit is None, f"limit must be None with no gate, but is {limit}")
        return
    require(activation in ACTIVATIONS, f"activation must be silu or gelu_tanh, but is {activation}")
    if limit is not None:
        require(0 < limit <= math.inf, f"limit must be positive, but is {limit:f}")


def require_tokens(x: Tensor, k_multiple: int = GROUP) -> None:
    require_dtype("x", x, *HALF_DTYPES)
    require_rank("x", x, 2, "(rows, K)")
    checked_size("x", "rows", x.shape[0])
    checked_size("x", "K", x.shape[1], k_multiple)


def checked_product(
    a: Tensor,
    sfa: Tensor | None,
    weights: Mapping[str, tuple[Tensor, Tensor, Tensor | None]],
    row_factors: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
) -> tuple[int, int, int]:
    """M, N and K. `weights` has codes, scales and alpha, by what follows "b" in their names."""
    packed = a.dtype in CODE_DTYPES
    if sfa is None:
        require(not packed, f"sfa must be given with an a of {_text(a.dtype)}, but is None")
        require_dtype("a", a, *HALF_DTYPES)
    else:
        require_dtype("a", a, *CODE_DTYPES)
    require_rank("a", a, 2, "(M, K/2)" if packed else "(M, K)")
    m = checked_size("a", "M", a.shape[0])
    k = checked_size("a", "K", a.shape[1] * (2 if packed else 1), K_MULTIPLE)
    if sfa is not None:
        require_blocked("sfa", sfa, m, k)

    first, (codes, *_) = next(iter(weights.items()))
    require_dtype(f"b{first}", codes, *CODE_DTYPES)
    require_rank(f"b{first}", codes, 2, "(N, K/2)")
    n = checked_size(f"b{first}", "N", codes.shape[0], N_MULTIPLE)
    for suffix, (codes, scales, alpha) in weights.items():
        require_dtype(f"b{suffix}", codes, *CODE_DTYPES)
        require_shape(f"b{suffix}", codes, "(N, K/2)", n, k // 2)
        require_blocked(f"sfb{suffix}", scales, n, k)
        require_factor(f"alpha{suffix}", alpha, None if suffix else n)

    if row_factors is not None:
        require(packed, "row_factors must be None with a 16-bit a, but is a tensor")
        require_dtype("row_factors", row_factors, torch.float32)
        require_shape("row_factors", row_factors, "(M)", m)
    require(
        out_dtype in HALF_DTYPES,
        f"out_dtype must be {_text(*HALF_DTYPES)}, but is {_text(out_dtype)}",
    )
    if out is not None:
        require_output_like("out", out, out_dtype, "(M, N)", m, n)
    if bias is not None:
        require_output_like("bias", bias, out_dtype, "(N)", n)
    return m, n, k


def require_fp8_tokens(a: Tensor, out_dtype: torch.dtype) -> None:
    """What FP8 asks beyond `checked_product`. The operator rounds the tokens itself."""
    require_dtype("a", a, *HALF_DTYPES)
    require(out_dtype == a.dtype, f"out_dtype must be a's with FP8, but is {_text(out_dtype)}")


def require_output_like(name: str, t: Tensor, dtype: torch.dtype, axes: str, *shape: int) -> None:
    require(
        t.dtype == dtype, f"{name} must have out_dtype, {_text(dtype)}, but has {_text(t.dtype)}"
    )
    require_shape(name, t, axes, *shape)


def require_next_input(a: Tensor, b1: Tensor, next_factor: Tensor) -> None:
    """What a gated product needs to quantise its outputs, whose N is the next product's K."""
    require_dtype("a", a, *CODE_DTYPES)
    require_rank("b1", b1, 2, "(N, K/2)")
    checked_size("b1", "N", b1.shape[0], K_MULTIPLE)
    require_factor("next_factor", next_factor)


def require_expert_inputs(inputs: Mapping[str, Any], gate: Tensor | None, up: Tensor) -> None:
    """Each projection that the experts have has a factor for each one's input."""
    if (inputs["gate_input"] is None) != (gate is None):
        found = "a tensor with none" if gate is None else "None with one"
        refuse(f"gate_input must be None with no gate, and only then, but is {found}")
    for name, factors in inputs.items():
        if factors is not None or name != "gate_input":
            require_dtype(name, factors, torch.float32)
            require_shape(name, factors, "(E)", len(up))


def checked_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    stacks: Sequence[Any],
    first_expert: int,
    activation: str,
    limit: float | None,
    all_experts: int,
) -> dict[str, Sequence[Tensor]]:
    """The codes, scales and factors of any gate, up and down, which `stacks` has in that order."""
    projections = {"gate": stacks[:3], "up": stacks[3:6], "down": stacks[6:9]}
    if absent := sum(t is None for t in projections["gate"]):
        rule = "gate, gate_scales and gate_factors must all be None or all be tensors"
        require(absent == 3, f"{rule}, but {absent} of them are None")
        del projections["gate"]
    require_gate(activation, limit, gated=not absent)
    require_tokens(x, K_MULTIPLE)
    tokens, k = x.shape
    require_dtype("expert_ids", expert_ids, torch.int64, torch.int32)
    require_rank("expert_ids", expert_ids, 2, "(T, top)")
    top = expert_ids.shape[1]
    require_shape("expert_ids", expert_ids, "(T, top)", tokens, top)
    checked_size("expert_ids", "T * top", tokens * top)
    require_dtype("weights", weights, torch.float32, *HALF_DTYPES)
    require_shape("weights", weights, "(T, top)", tokens, top)
    for name, value in (("first_expert", first_expert), ("all_experts", all_experts)):
        require(0 <= value <= MAX_SIZE, f"{name} must be from 0 to {MAX_SIZE}, but is {value}")

    first, (codes, *_) = next(iter(projections.items()))
    require_dtype(first, codes, *CODE_DTYPES)
    require_rank(first, codes, 3, "(E, N, K/2)")
    count = checked_size(first, "E", codes.shape[0])
    n = checked_size(first, "N", codes.shape[1], K_MULTIPLE)
    for name, (codes, scales, factors) in projections.items():
        rows, depth, axes = (k, n, "(E, K, N/2)") if name == "down" else (n, k, "(E, N, K/2)")
        require_dtype(name, codes, *CODE_DTYPES)
        require_shape(name, codes, axes, count, rows, depth // 2)
        require_dtype(f"{name}_scales", scales, *SCALE_DTYPES)
        size = blocked_size(rows, depth // GROUP)
        require_shape(f"{name}_scales", scales, "(E, blocked)", count, size)
        require_dtype(f"{name}_factors", factors, torch.float32)
        require_shape(f"{name}_factors", factors, "(E)", count)
    return projections
