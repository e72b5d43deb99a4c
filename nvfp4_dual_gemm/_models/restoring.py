"""Makes working layers of a checkpoint's tensors: packed if they are NVFP4, 16-bit if FP8."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._library.checkpoint import fp8
from .._library.checkpoint.config import Config
from .._library.checkpoint.tensors import expert_first, parse_experts, parse_linear
from .._library.layout import to_blocked
from .._library.operators import dequantize
from .._library.options import InputChoice
from .experts_interface import GATED_NAMINGS, UNGATED_NAMING, experts_activation, first_stack
from .gate_probes import experts_gate
from .layers import FusedExperts, LoopedExperts, PackedLinear, swap
from .origin import Expanded, Origin
from .stored_layers import StoredLayer
from .weight_reads import is_only_called

Tensors = Mapping[str, Tensor]

_log = logging.getLogger("nvfp4_dual_gemm")


def is_packed(tensors: Tensors) -> bool:
    return any(t.dtype == torch.uint8 and t.dim() > 1 for t in tensors.values())


class Restorer:
    """`followers` has each tied parameter that the checkpoint leaves out, with the one it holds."""

    def __init__(
        self,
        model: Any,
        config: Config,
        origin: Origin,
        followers: Mapping[str, str],
        quantize_input: InputChoice,
    ) -> None:
        self._model, self._config, self._origin = model, config, origin
        self._followers, self._quantize_input = followers, quantize_input
        self._outcomes: dict[str, list[str]] = defaultdict(list)  # The layers that each befell.

    def restore(self, layer: StoredLayer) -> None:
        module: Any = self._model.get_submodule(layer.name)
        tensors, is_fp32 = layer.empty_slots(self._model)
        self._stored = layer.tensors
        self._dtype = torch.float32 if is_fp32 else self._model.config.dtype
        if isinstance(module, nn.Linear | nn.Embedding):
            if leader := self._followers.get(f"{layer.name}.bias"):
                tensors[layer.prefix + "bias"] = self._model.get_parameter(leader).detach()
            is_read = is_fp32 or f"{layer.name}.weight" in self._followers.values()
            packs = not is_read and is_only_called(self._model, layer.name)
            new = self._linear(module, layer.name, tensors, layer.prefix, packs)
        else:
            new = self._experts(module, layer.name, tensors, layer.prefix)
        if new is not module:
            swap(self._model, layer.name, new)

    def report(self) -> None:
        for outcome, names in self._outcomes.items():
            _log.warning(f"nvfp4_dual_gemm: {len(names)} layers, such as {names[0]}, {outcome}")

    def _linear(
        self, module: Any, name: str, tensors: Tensors, prefix: str, packs: bool = True
    ) -> nn.Module:
        """A packed layer, or else `module` with its weights."""
        self._origin.keys[f"{name}.weight"] = prefix + "weight"
        bias = tensors.get(prefix + "bias")
        if (bias is None) != (getattr(module, "bias", None) is None):
            raise ValueError(
                f"the checkpoint lacks {prefix}bias"
                if bias is None
                else f"{prefix}bias is a bias, but the model has none there"
            )
        if bias is not None:
            _require_shape(prefix + "bias", bias.shape, module.bias.shape)
            bias = bias.to(self._dtype)

        if packs and is_packed(tensors):
            projection = replace(
                parse_linear(tensors, prefix, expert=".experts." in name), bias=bias
            )
            n, half_k = projection.codes.shape
            _require_shape(prefix[:-1], (n, 2 * half_k), module.weight.shape)
            choice = self._quantize_input
            return PackedLinear(projection, self._config.input_choice(prefix, choice))
        weight = self._expand(tensors, prefix, module.weight.shape, f"{name}.weight", ())
        module.weight = nn.Parameter(weight)
        if bias is not None:
            module.bias = nn.Parameter(bias)
            self._origin.keys[f"{name}.bias"] = prefix + "bias"
        return module

    def _expand(
        self, tensors: Tensors, prefix: str, shape: Sequence[int], key: str, part: Any
    ) -> Tensor:
        """The weights under `prefix`, which go to `part` of the parameter `key`."""
        tensors = {k: t for k, t in tensors.items() if k != prefix + "bias"}
        decode = self._decoder(tensors, prefix)
        weight = decode(tensors).to(self._dtype)
        _require_shape(prefix[:-1], weight.shape, shape)
        self._origin.expanded.append(
            Expanded(key, part, {k: self._stored[k] for k in tensors}, decode)
        )
        return weight

    def _decoder(self, tensors: Tensors, prefix: str) -> Callable[[Tensors], Tensor]:
        if is_packed(tensors):
            outcome = "are expanded to 16 bits from NVFP4, since the model needs their weights"
            self._outcomes[outcome].append(prefix[:-1])
            return partial(_decode_nvfp4, prefix)
        leaves = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        weight, others = leaves.get("weight"), leaves.keys() - {"weight", "input_scale"}
        if weight is not None and weight.dim() == 2 and weight.is_floating_point():
            if weight.itemsize > 1 and not others:
                return partial(_decode_plain, prefix)
            if weight.itemsize == 1 and len(others) == 1 and min(others) in fp8.SCALE_NAMES:
                self._outcomes["are expanded to 16 bits from FP8"].append(prefix[:-1])
                key = prefix + min(others)
                block = fp8.find_block(self._config, key, weight, tensors[key])
                return partial(_decode_fp8, prefix, key, block)
        found = ", ".join(f"{leaf} ({tensor.dtype})" for leaf, tensor in sorted(leaves.items()))
        raise ValueError(f"{prefix[:-1]} must be NVFP4, FP8 or unquantised, but holds {found}")

    def _experts(self, module: Any, name: str, tensors: Tensors, prefix: str) -> nn.Module:
        self._origin.keys[f"{name}.0.down_proj.weight"] = f"{prefix}0.down_proj.weight"
        self._stored = _experts_first(self._stored, prefix)
        apart: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in _experts_first(tensors, prefix).items():
            apart[key.rpartition(".")[0] + "."][key] = tensor
        gate = experts_gate(module, next(iter(tensors.values())).device)
        packed = [is_packed(linear) for linear in apart.values()]
        count, k, n = module.down_proj.shape
        namings = GATED_NAMINGS if module.has_gate else (UNGATED_NAMING,)
        names = next((ns for ns in namings if f"{prefix}0.{ns[0]}." in apart), namings[0])

        if gate and all(packed):
            projections = parse_experts(tensors, prefix, gated=module.has_gate)
            *sizes, half_n = projections[-1].codes.shape
            _require_shape(f"{prefix}*'s down", (*sizes, 2 * half_n), (count, k, n))
            if len(names) == len(projections):
                self._origin.expert_names[name] = names
            return FusedExperts(
                projections, gate, self._config.input_choice(prefix, self._quantize_input)
            )

        if not gate and any(packed) and not any(s[len(prefix) :][:1].isdigit() for s in apart):
            raise ValueError(f"{prefix[:-1]} is stacked, and the kernels lack its activation")
        _require_experts(apart, {f"{prefix}{e}.{n}." for e in range(count) for n in names}, count)
        rows = n * (1 + module.has_gate) // (len(names) - 1)
        shapes = {part: (k, n) if part == names[-1] else (rows, k) for part in names}

        def linear(path: str, shape: tuple[int, int]) -> nn.Module:
            empty, stem = nn.Linear(*shape[::-1], bias=False, device="meta"), f"{prefix}{path}."
            return self._linear(empty, f"{name}.{path}", apart.pop(stem), stem)

        def matrix(expert: int, part: str, stack: str, start: int = 0) -> Tensor:
            stem, shape = f"{prefix}{expert}.{part}.", shapes[part]
            if stem + "bias" in apart[stem]:
                raise ValueError(f"{stem}bias is a bias, but the model has none there")
            index = expert, slice(start, start + shape[0])
            return self._expand(apart.pop(stem), stem, shape, f"{name}.{stack}", index)

        if any(packed):
            cause = "some are not NVFP4" if gate else "the kernels lack their activation"
            outcome = f"run their experts one at a time, slowly and in no CUDA graph, since {cause}"
            self._outcomes[outcome].append(prefix[:-1])
            experts = [{p: linear(f"{e}.{p}", shapes[p]) for p in names} for e in range(count)]
            return LoopedExperts(experts, experts_activation(module))
        for stack, parts in ((first_stack(module), names[:-1]), ("down_proj", names[-1:])):
            weights = [
                torch.cat([matrix(e, part, stack, i * rows) for i, part in enumerate(parts)])
                for e in range(count)
            ]
            setattr(module, stack, nn.Parameter(torch.stack(weights)))
        return module


def _experts_first(tensors: Tensors, prefix: str) -> dict[str, Tensor]:
    return {prefix + expert_first(key.removeprefix(prefix)): t for key, t in tensors.items()}


def _require_experts(stems: Mapping[str, Any], wanted: set[str], count: int) -> None:
    if extra := stems.keys() - wanted:
        raise ValueError(f"{min(stems[min(extra)])} is no part of the model's {count} experts")
    if absent := wanted - stems.keys():
        raise ValueError(f"the checkpoint lacks {min(absent)[:-1]}")


def _require_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} must be {tuple(wanted)} in this model, but is {tuple(shape)}")


def _decode_nvfp4(prefix: str, tensors: Tensors) -> Tensor:
    projection = parse_linear(tensors, prefix)
    return dequantize(projection.codes, to_blocked(projection.scales), projection.factor)


def _decode_fp8(prefix: str, scale_key: str, block: fp8.Block, tensors: Tensors) -> Tensor:
    return fp8.decode(tensors[prefix + "weight"], tensors[scale_key], block)


def _decode_plain(prefix: str, tensors: Tensors) -> Tensor:
    return tensors[prefix + "weight"]
