"""Random operands and checkpoints, and float64 arithmetic that shares no code with the library."""

import json

import torch

from cases import VALUES
from nvfp4_dual_gemm import NVFP4Experts, to_blocked

RTOL = {torch.float16: 1e-3, torch.bfloat16: 4e-3}  # Half an ulp of bf16 is up to 3.9e-3.
PREFIX = "model.layers.1.mlp"


def bits(t):
    return t.reshape(-1).view(torch.uint8).cpu()


def same_bits(x, y):
    return x.shape == y.shape and x.dtype == y.dtype and torch.equal(bits(x), bits(y))


def randn(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


X = randn(2, 17, 192)  # An input for the default Checkpoint.


def random_matrix(rows, k, seed):
    """All 16 codes, and row-major scales that spread sums over the range where SiLU bends."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (rows, k // 2), generator=generator, dtype=torch.uint8)
    scales = torch.rand(rows, k // 16, generator=generator) / max(k, 1) ** 0.25
    return codes, scales.to(torch.float8_e4m3fn)


def decode(codes, scales):
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long().cpu()
    return torch.tensor(VALUES).double()[nibbles] * scales.cpu().double().repeat_interleave(16, 1)


def unblock(blocked, rows, groups):
    r, g = torch.meshgrid(torch.arange(rows), torch.arange(groups), indexing="ij")
    block = r // 128 * -(-groups // 4) + g // 4
    offsets = block * 512 + r % 32 * 16 + r % 128 // 32 * 4 + g % 4
    return bits(blocked)[offsets].view(torch.float8_e4m3fn)


def swiglu(a, b1, b2, activation="silu", limit=None):
    gate, up = a @ b1.T, a @ b2.T
    if activation == "relu2":  # There is no gate.
        return up.relu() ** 2
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        return torch.nn.functional.silu(gate) * up
    return torch.nn.functional.gelu(gate, approximate="tanh") * up


def as_quantised(x, factor=None):
    """What a layer makes of its input, under a fixed factor or under each token's own."""
    groups = x.cpu().float().unflatten(-1, (-1, 16))
    amax = groups.abs().amax(-1, keepdim=True)
    factor = torch.tensor(factor) if factor else amax.amax(-2, keepdim=True) / 2688
    scales = (amax / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn).float()
    grid = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # Even codes first, so that they win ties.
    sizes = (groups.abs() * (1 / factor / scales)).clamp(max=6)
    nearest = grid[(sizes[..., None] - grid).abs().argmin(-1)]
    return (nearest.copysign(groups).double() * scales * factor).flatten(-2)


def nans(*shape, device, dtype=torch.float16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def linears(n=136, k=192, bias=False, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(k, n, bias), torch.nn.Linear(k, n, bias)


def save(folder, tensors, header=None, **configs):
    """Writes model.safetensors, and NAME.json for each of `configs`."""
    from safetensors.torch import save_file

    save_file({k: t.clone() for k, t in tensors.items()}, folder / "model.safetensors", header)
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def assert_close(output, expected):
    torch.testing.assert_close(output.cpu().double(), expected, rtol=RTOL[output.dtype], atol=1e-3)


class Problem:
    """The operands of dual_gemm. With a `dtype`, a is 16-bit."""

    def __init__(self, m, n, k, device, seed=0, dtype=None):
        self.matrices = [random_matrix(rows, k, seed + i) for i, rows in enumerate((m, n, n))]
        self.operands = [codes.to(device) for codes, _ in self.matrices]
        self.operands += [to_blocked(scales.to(device)) for _, scales in self.matrices]
        self.x = dtype and randn(m, k, seed=seed, dtype=dtype) / max(k, 1) ** 0.25
        if dtype:
            self.operands[0], self.operands[3] = self.x.to(device), None

    @property
    def single(self):
        """The operands of gemm."""
        return [self.operands[i] for i in (0, 1, 3, 4)]

    def values(self):
        a, b1, b2 = (decode(*matrix) for matrix in self.matrices)
        return a if self.x is None else self.x.double(), b1, b2

    def expected(self, alpha1=1.0, alpha2=1.0, **gate):
        a, b1, b2 = self.values()
        return swiglu(a, alpha1 * b1, alpha2 * b2, **gate)

    def product(self):
        a, b1, _ = self.values()
        return a @ b1.T


class Checkpoint:
    """One random layer, with three different factors, and the ways of storing it."""

    def __init__(self, n=136, k=192, factors=(0.75, 1.5), input_factor=2**-9, seed=0):
        self.matrices = [random_matrix(n, k, seed + i) for i in (1, 2)]
        self.factors, self.input_factor = factors, input_factor

    def weights(self):
        return [decode(*m) * factor for m, factor in zip(self.matrices, self.factors, strict=True)]

    def tensors(self, layout="modelopt", names=("gate_proj", "up_proj")):
        if layout == "modelopt":
            keys, power = ("weight", "weight_scale_2", "input_scale"), 1
        else:
            keys, power = ("weight_packed", "weight_global_scale", "input_global_scale"), -1
        tensors = {}
        for name, parts in zip(names, [[0, 1]] if len(names) == 1 else [[0], [1]], strict=True):
            stem = f"{PREFIX}.{name}."
            tensors[stem + keys[0]] = torch.cat([self.matrices[i][0] for i in parts])
            tensors[stem + "weight_scale"] = torch.cat([self.matrices[i][1] for i in parts])
            factors = dict.fromkeys(self.factors[i] ** power for i in parts)  # Once if shared.
            tensors[stem + keys[1]] = torch.tensor(list(factors)).squeeze()
            if self.input_factor:
                tensors[stem + keys[2]] = torch.tensor([self.input_factor**power])
        return tensors

    def expected(self, x, quantised=None, **gate):
        quantised = self.input_factor if quantised is None else quantised
        a = as_quantised(x, self.input_factor) if quantised else x.cpu().double()
        return swiglu(a, *self.weights(), **gate)


class Experts:
    """Random experts. Each of their projections has its own factor."""

    NAMES = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, count=5, k=192, n=64, seed=0):
        self.count, self.k = count, k
        generator = torch.Generator().manual_seed(seed)
        self.state = {}
        for i, (name, shape) in enumerate(zip(self.NAMES, [(n, k), (n, k), (k, n)], strict=True)):
            codes, scales = random_matrix(count * shape[0], shape[1], seed + i)
            factors = (0.5 + torch.rand(count, generator=generator)) / shape[1] ** 0.25
            self.state[f"{name}.weight"] = codes.unflatten(0, (count, -1))
            self.state[f"{name}.weight_scale"] = scales.unflatten(0, (count, -1))
            self.state[f"{name}.weight_scale_2"] = factors

    def module(self, device="cpu", **gate):
        _, n, half_k = self.state["gate_proj.weight"].shape
        module = NVFP4Experts(self.count, 2 * half_k, n, device=device, **gate)
        module.load_state_dict(self.ungated() if module.gate_proj is None else self.state)
        return module

    def ungated(self):
        return {key: t for key, t in self.state.items() if "gate" not in key}

    def apart(self, prefix):
        return {f"{prefix}.{e}.{k}": t[e] for k, t in self.state.items() for e in range(self.count)}

    def inputs(self, tokens, top, device="cpu", dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(self.count, (tokens, top), generator=generator)
        weights = torch.rand(tokens, top, generator=generator)
        return [t.to(device) for t in (randn(tokens, self.k, seed=seed, dtype=dtype), ids, weights)]

    def assert_right(self, output, x, ids, weights, **gate):
        """Allows for rounding the hidden activations to 16 bits, at some six deviations."""
        assert output.dtype == x.dtype and output.shape == x.shape
        x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
        total, squares = torch.zeros_like(x), torch.zeros_like(x)
        for e in range(self.count):
            gate_proj, up, down = (
                decode(self.state[f"{name}.weight"][e], self.state[f"{name}.weight_scale"][e])
                * self.state[f"{name}.weight_scale_2"][e]
                for name in self.NAMES
            )
            rows = (ids == e).any(1)
            share = weights.where(ids == e, 0).sum(1, keepdim=True)[rows]
            hidden = swiglu(x[rows], gate_proj, up, **gate) * share
            total[rows] += hidden @ down.T
            squares[rows] += hidden**2 @ down.T**2
        allowed = RTOL[output.dtype] * (total.abs() + 3 * squares.sqrt()) + 1e-6
        assert ((output.cpu().double() - total).abs() <= allowed).all()


GLOBAL_SCALES = [None, 1.0, 0.37, 3.5 / 2688, 1e-6, 517.3]
TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]


def hard_rows(dtype):
    """Rows of 208, so 13 groups: neither rows nor groups fill their last block."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[~every.isnan()].float()
    leaders = every[every >= 0][:, None]
    generator = torch.Generator().manual_seed(0)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None]
    ties = torch.tensor(TIES + [-tie for tie in TIES])
    groups = [
        every[torch.randperm(len(every), generator=generator)],  # Infinities and subnormals too.
        leaders
        * torch.rand(len(leaders), 16, generator=generator).index_fill(1, torch.tensor(3), 1),
        *(scales * ties * global_scale for global_scale in GLOBAL_SCALES[1:]),
        torch.tensor([0.0, -0.0] * 16),
        randn(300, 208).float(),
    ]
    flat = torch.cat([g.flatten()[: g.numel() // 16 * 16] for g in groups]).to(dtype)
    return flat[: len(flat) // 208 * 208].view(-1, 208).nan_to_num(0, torch.inf, -torch.inf)
