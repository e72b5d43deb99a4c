"""The pass that a peer without a fused epilogue needs. Triton comes with Humming."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS_AT_ONCE = 1024


@triton.jit
def _kernel(both, out, n: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * width + tl.arange(0, width)
    gate = tl.load(both + row * 2 * n + columns, columns < n).to(tl.float32)
    up = tl.load(both + row * 2 * n + n + columns, columns < n).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up, columns < n)


def gate_pass(both: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, (M, N), from the gate and up products side by side in `both`, (M, 2N)."""
    m, n = out.shape
    _kernel[m, triton.cdiv(n, _COLUMNS_AT_ONCE)](both, out, n, _COLUMNS_AT_ONCE)
    return out
