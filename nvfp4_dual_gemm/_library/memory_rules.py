"""What kernels ask of a tensor's place in memory. A CPU's arithmetic takes any."""

from torch import Tensor

from .rules import refuse, shape_text

ALIGNMENT_BYTES = 16  # What TMA asks of addresses and strides.


def require_memory(name: str, t: Tensor) -> None:
    if t.numel() and not t.data_ptr():
        refuse(f"{name} must have memory, but its address is null")


def require_aligned(name: str, t: Tensor) -> None:
    if t.numel() and (excess := t.data_ptr() % ALIGNMENT_BYTES):
        refuse(f"{name} must start at a multiple of 16 bytes, but starts {excess} past one")


def require_contiguous(name: str, t: Tensor) -> None:
    if not t.is_contiguous():
        strides = shape_text(t.stride())
        refuse(f"{name} must lie in memory as a contiguous tensor, but has strides {strides}")


def has_readable_rows(t: Tensor) -> bool:
    """Whether kernels can load the rows of a 16-bit matrix where they are. Others are copied."""
    (rows, k), (row_stride, k_stride) = t.shape, t.stride()
    spaced = rows == 1 or (row_stride >= k and 2 * row_stride % ALIGNMENT_BYTES == 0)
    return not t.numel() or (spaced and k_stride == 1 and t.data_ptr() % ALIGNMENT_BYTES == 0)


def checked_strides(name: str, t: Tensor) -> tuple[int, int]:
    """The bytes between the rows of (..., rows, K), and between the matrices of a stack."""
    if not t.numel():
        return ALIGNMENT_BYTES, ALIGNMENT_BYTES
    if t.stride(-1) != 1:
        refuse(f"{name} must have stride 1 along K, but has {t.stride(-1)}")
    require_aligned(name, t)

    def stride(axis: int, what: str, dense: int, least: int) -> int:
        if t.dim() < -axis or t.shape[axis] == 1:  # No step is ever taken.
            return dense
        found = t.stride(axis) * t.element_size()
        if found < least or found % ALIGNMENT_BYTES:
            refuse(
                f"{name} must have a {what} stride that is a multiple of 16 bytes and at least "
                f"{least}, but has {found}"
            )
        return found

    row_bytes = t.shape[-1] * t.element_size()
    row = stride(-2, "row", row_bytes, row_bytes)
    return row, stride(-3, "batch", row * t.shape[-2], ALIGNMENT_BYTES)


def span_bytes(t: Tensor) -> int:
    """From a tensor's first byte to just past its last."""
    last = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    return (last + 1) * t.element_size() if t.numel() else 0
