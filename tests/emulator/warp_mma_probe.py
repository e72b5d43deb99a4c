"""Operands for kernels/warp_mma_probe.cu, made so that every rounding rule has a say."""

import torch
from probing import KERNELS, random_bytes

FORMS = {
    "k16_f16": (16, torch.float16),
    "k16_bf16": (16, torch.bfloat16),
    "k8_f16": (8, torch.float16),
    "k8_bf16": (8, torch.bfloat16),
    "movmatrix": (0, torch.float16),
}
# By kind of data: the bits kept of random fp16, bf16 and fp32 words, and the bits then set.
KINDS = {
    "close": [(0x8FFF, 0x3000), (0x81FF, 0x3E00), (0x81FFFFFF, 0x3E000000)],
    "wide": [(0xBFFF, 0), (0x8FFF, 0x3000), (0xBFFFFFFF, 0)],
    "tiny": [(0x87FF, 0), (0x83FF, 0x1C00), (0x80FFFFFF, 0)],
    "subnormal": [(0x83FF, 0), (0xC07F, 0), (0x80000000, 0)],
    "sparse": [(0xC000, 0), (0xC000, 0), (0x8000000F, 0)],
    "anything": [(0xFFFF, 0), (0xFFFF, 0), (0xFFFFFFFF, 0)],
    "infinite": [(0xFC00, 0x7000), (0xFF80, 0x7E00), (0xFF800000, 0x7C000000)],
}
COUNT = 16


def operands(dtype, kind):
    """A, the transpose of B, and C, COUNT of each."""

    def draw(rows, columns, dtype, masks):
        words = random_bytes(COUNT * rows * columns * 8, seed=rows + columns).view(torch.int64)
        integer = torch.int32 if dtype == torch.float32 else torch.int16
        return (words & masks[0] | masks[1]).to(integer).view(dtype).view(COUNT, rows, columns)

    masks = KINDS[kind][dtype == torch.bfloat16]
    c = draw(16, 8, torch.float32, KINDS[kind][2]).flip(0)
    return draw(16, 16, dtype, masks), draw(8, 16, dtype, masks), c


def multiply(run, form, kind):
    parts = [each.flatten(1).view(torch.uint8) for each in operands(FORMS[form][1], kind)]
    output, settings = torch.full((COUNT, 16, 8), -1.0), [[*FORMS].index(form), COUNT]
    run(KERNELS / "warp_mma_probe.cu", torch.cat(parts, 1), torch.tensor(settings), output)
    return output.view(torch.int32)
