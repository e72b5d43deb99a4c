"""The passes that a peer needs between and after its GEMMs, each as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS_AT_ONCE = 1024


@triton.jit
def _gate(both, out, n: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * width + tl.arange(0, width)
    gate = tl.load(both + row * 2 * n + columns, columns < n).to(tl.float32)
    up = tl.load(both + row * 2 * n + n + columns, columns < n).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up, columns < n)


def gate_pass(both: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, (M, N), from the gate and up products side by side in `both`, (M, 2N)."""
    m, n = out.shape
    _gate[m, triton.cdiv(n, _COLUMNS_AT_ONCE)](both, out, n, _COLUMNS_AT_ONCE)
    return out


@triton.jit
def _sum(  # type: ignore[no-untyped-def]
    rows, weights, places, out, k: tl.constexpr, top: tl.constexpr, width: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * width + tl.arange(0, width)
    total = tl.zeros([width], tl.float32)
    for i in tl.static_range(top):
        row = token * top + i
        weight = tl.load(weights + row)
        if places is not None:
            row = tl.load(places + row)
        total += weight * tl.load(rows + row * k + columns, columns < k).to(tl.float32)
    tl.store(out + token * k + columns, total, columns < k)


def weighted_sum(rows: Tensor, weights: Tensor, places: Tensor | None = None) -> Tensor:
    """Sums each token's `rows` by its `weights`, (T, top). They are in order, or at `places`."""
    (tokens, top), k = weights.shape, rows.shape[1]
    out = rows.new_empty(tokens, k)
    grid = tokens, triton.cdiv(k, _COLUMNS_AT_ONCE)
    _sum[grid](rows, weights, places, out, k, top, _COLUMNS_AT_ONCE)
    return out
