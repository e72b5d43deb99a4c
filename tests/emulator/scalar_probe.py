"""Writes a kernel that applies single PTX instructions to edge cases and to random bits."""

import functools
import hashlib
import itertools
import math
import os
import random
import struct

import torch

from nvfp4_dual_gemm import _jit

# Each form names its operands by type: r and q are 32- and 64-bit words, h is 16 bits, and f, d, H
# and B hold float32, float64, two float16 and two bfloat16. The result comes first.
_INTEGER = """
    add.sat.s32 rrr; sub.s16 hhh; sub.s64 qqq; mul.lo.s32 rrr; mul.hi.s32 rrr; mul.hi.u32 rrr;
    mul.hi.s64 qqq; mul.hi.u64 qqq; mul.wide.s32 qrr; mul.wide.u16 rhh; mad.lo.s32 rrrr;
    mad.hi.u32 rrrr; mad.wide.u32 qrrq; mul24.lo.s32 rrr; div.s32 rrr; div.u32 rrr; rem.s32 rrr;
    rem.u32 rrr; sad.s32 rrrr; abs.s32 rr; neg.s64 qq; min.s32 rrr; max.u64 qqq; max.s16x2 rrr;
    min.relu.s32 rrr; add.u16x2 rrr; and.b32 rrr; or.b64 qqq; xor.b16 hhh; not.b32 rr; cnot.b32 rr;
    shl.b32 rrr; shl.b64 qqr; shr.s32 rrr; shr.u32 rrr; shr.s16 hhr; shr.s64 qqr;
    shf.l.wrap.b32 rrrr; shf.r.wrap.b32 rrrr; shf.l.clamp.b32 rrrr; shf.r.clamp.b32 rrrr;
    popc.b64 rq; clz.b32 rr; clz.b64 rq; bfind.s32 rr; bfind.shiftamt.u32 rr; brev.b32 rr;
    bfe.u32 rrrr; bfe.s32 rrrr; prmt.b32 rrrr; dp4a.s32.u32 rrrr; dp2a.hi.u32.s32 rrrr;
    set.lt.u32.s32 rrr; set.hs.s32.u64 rqq; cvt.s32.s8 rr; cvt.s64.s32 qr; cvt.u64.u16 qh;
    cvt.u16.u32 hr; cvt.sat.u8.s32 rr; cvt.sat.s16.s32 hr; cvt.sat.s32.u64 rq;
    bmsk.clamp.b32 rrr; bmsk.wrap.b32 rrr; szext.clamp.s32 rrr; szext.wrap.u32 rrr"""
_FLOATING = """
    add.rn.f32 fff; add.rz.f32 fff; sub.rm.f32 fff; add.rn.ftz.sat.f32 fff; mul.rp.f32 fff;
    mul.rn.ftz.f32 fff; fma.rn.f32 ffff; fma.rm.f32 ffff; fma.rn.ftz.f32 ffff; div.rn.f32 fff;
    div.rz.f32 fff; rcp.rn.f32 ff; sqrt.rp.f32 ff; neg.f32 ff; abs.ftz.f32 ff; copysign.f32 fff;
    min.f32 fff; max.f32 fff; max.NaN.f32 fff; add.rn.f64 ddd; fma.rz.f64 dddd; div.rn.f64 ddd;
    add.rn.f16x2 HHH; mul.rn.ftz.f16x2 HHH; fma.rn.relu.f16x2 HHHH; max.f16x2 HHH;
    fma.rn.bf16x2 BBBB; mul.rn.bf16x2 BBB; set.ltu.u32.f32 rff; set.ne.f32.f32 fff;
    set.ge.ftz.u32.f32 rff; set.gt.f16x2.f16x2 HHH; set.le.u32.f16x2 rHH"""
_CONVERSIONS = """
    cvt.rn.f32.s32 fr; cvt.rz.f32.u32 fr; cvt.rn.f32.u64 fq; cvt.rm.f32.s64 fq; cvt.rn.f64.s64 dq;
    cvt.rzi.s32.f32 rf; cvt.rni.u32.f32 rf; cvt.rmi.s16.f32 hf; cvt.rpi.s64.f32 qf;
    cvt.rzi.u64.f64 qd; cvt.rzi.s32.f64 rd; cvt.rni.f32.f32 ff; cvt.rmi.f32.f32 ff;
    cvt.sat.f32.f32 ff; cvt.f64.f32 df; cvt.rn.f32.f64 fd; cvt.rz.f32.f64 fd; cvt.f32.f16 fh;
    cvt.f32.bf16 fh; cvt.rn.f16.f32 hf; cvt.rp.f16.f32 hf; cvt.rn.f16x2.f32 Hff;
    cvt.rz.relu.f16x2.f32 Hff; cvt.rn.satfinite.f16x2.f32 Hff; cvt.rn.bf16x2.f32 Bff;
    cvt.rn.satfinite.e4m3x2.f32 hff; cvt.rn.satfinite.e5m2x2.f32 hff; cvt.rn.f16x2.e4m3x2 Hh;
    cvt.rn.satfinite.e4m3x2.f16x2 hH"""
_WITH_LITERALS = {
    "lop3.b32": ("rrrr", "lop3.b32 %0, %1, %2, %3, 0xB4;"),
    "bfi.b32": ("rrrr", "bfi.b32 %0, %1, %2, %3, 11;"),
    "add.cc": ("rrrr", "{ .reg .b32 t; add.cc.u32 t, %1, %2; addc.u32 %0, %3, 0; }"),
    "sub.cc": ("rrrr", "{ .reg .b32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 0; }"),
    "decimal": ("ff", "fma.rn.f32 %0, %1, -1.5, 0.1;"),
    "pack": ("rr", "{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %1; mov.b32 %0, {c, a, d, b}; }"),
}
FORMS = {
    opcode: (types, f"{opcode} {', '.join(f'%{i}' for i in range(len(types)))};")
    for opcode, types in map(str.split, f"{_INTEGER};{_FLOATING};{_CONVERSIONS}".split(";"))
} | _WITH_LITERALS

_REGISTERS = {"h": "h", "q": "l", "d": "l"}
_WORDS = {"h": "uint16_t", "r": "uint32_t", "l": "uint64_t"}
_REALS = [0.0, 1.0, 0.5, 2.5, 1 / 3, 448.0, 65519.0, 65520.0, 2.0**31, 2.0**63, 2.0**-24]
_REALS += [2.0**-126, 2.0**-140, 3.4e38, math.inf, math.nan]
_ROWS = 2048
_FLOAT_TYPES = {"f": torch.float32, "d": torch.float64, "H": torch.float16, "B": torch.bfloat16}


def _edge_cases(kind):
    if kind in "fd":
        word = {"f": "<I", "d": "<Q"}[kind]
        reals = [sign * x for x in _REALS for sign in (1, -1)]
        return [struct.unpack(word, struct.pack(f"<{kind}", x))[0] for x in reals]
    powers = [1 << bit for bit in (0, 1, 3, 5, 6, 7, 15, 31, 63)]
    return sorted({x % 2**64 for p in powers for x in (p, p - 1, -p)})


def operands(name):
    """Rows of three 64-bit words: every pair of edge cases, and then random ones."""
    kinds, generator = (FORMS[name][0][1:] + "rr")[:3], random.Random(name)

    def draw(kind):
        if kind == "f" and generator.random() < 0.7:  # Close enough in size to round and cancel.
            return generator.getrandbits(32) & 0x83FFFFFF | 0x3E000000
        return generator.getrandbits(generator.choice([5, 64, 64]))

    edges = [_edge_cases(kind) for kind in kinds]
    rows = [(a, b, generator.choice(edges[2])) for a, b in itertools.product(*edges[:2])]
    rows += [tuple(map(draw, kinds)) for _ in range(_ROWS - len(rows))]
    if name.startswith(("div.s", "div.u", "rem")):  # PTX leaves a zero divisor's result open.
        rows = [(a, b if b % 2**32 else 1, c) for a, b, c in rows]
    packed = bytearray(struct.pack(f"<{3 * _ROWS}Q", *itertools.chain(*rows)))
    return torch.frombuffer(packed, dtype=torch.int64).view(_ROWS, 3)


def without_nan_payloads(name, results):
    """PTX leaves the bits of a NaN open."""
    if dtype := _FLOAT_TYPES.get(FORMS[name][0][0]):
        reals = results.view(dtype)
        reals[reals.isnan()] = math.nan
    return results


@functools.cache
def source():
    cases = []
    for index, (types, ptx) in enumerate(FORMS.values()):
        result, *inputs = (_REGISTERS.get(kind, "r") for kind in types)
        bound = ", ".join(f'"{c}"({_WORDS[c]}(x[{i}]))' for i, c in enumerate(inputs))
        assembly = f'asm volatile("{ptx}" : "={result}"(y) : {bound});'
        # Stored at its own width: here ptxas 12.8 to 13.3 widen the 1.0f of `set` to the integer 1.
        word = _WORDS[result]
        cases.append(f"case {index}: {{ {word} y; {assembly} *({word}*)output = y; break; }}\n")
    text = f"""#include "emulator_entry.h"
__global__ void probe(int form, const uint64_t* x, uint64_t* output) {{
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  x += 3 * row, output += row;
  switch (form) {{ {"".join(cases)} }}
}}
void emulator_entry(const emu::Arguments& in) {{
  probe<<<{_ROWS // 256}, 256>>>(*in.pointer<int64_t>("settings"), in.pointer<uint64_t>("a"),
                                 in.pointer<uint64_t>("c"));
}}
"""
    _jit.cache_root().mkdir(parents=True, exist_ok=True)
    path = _jit.cache_root() / f"scalar_probe_{hashlib.sha256(text.encode()).hexdigest()[:12]}.cu"
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    return draft.replace(path)
