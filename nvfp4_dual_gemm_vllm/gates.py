"""Finds the merged layers whose output goes to a gate that the kernels have, and nowhere else.

Names prove nothing: a model may scale, norm or reuse what its relatives pass straight on. So the
owner's `forward` is traced, and whatever cannot be traced is left alone.
"""

import inspect
import operator
from typing import Any, NamedTuple

from torch import fx, nn
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear


class Gate(NamedTuple):
    activation: str
    limit: float | None


def take_gate(owner: nn.Module, layer: nn.Module) -> Gate | None:
    """If `owner` only ever gates the output of `layer`, removes that gate from it."""
    if not _has_plain_halves(layer) or len(inspect.signature(owner.forward).parameters) != 1:
        return None
    root = nn.Sequential(owner)  # Of a root, fx would trace the class's `forward`, and no hooks.
    try:
        graph = _Tracer().trace(root)
    except Exception:  # Such as a branch on a tensor.
        return None

    def calls_of(module: nn.Module) -> list[fx.Node]:
        calls = (node for node in graph.nodes if node.op == "call_module")
        return [node for node in calls if root.get_submodule(node.target) is module]

    if len(products := calls_of(layer)) != 1:
        return None
    readers = _readers(products[0], is_pair=bool(layer.return_bias))
    if len(readers) != 1 or readers[0].op != "call_module":
        return None
    name = str(readers[0].target)
    gate = _gate_of(root.get_submodule(name))
    if gate is None or calls_of(root.get_submodule(name)) != readers:
        return None
    root.set_submodule(name, nn.Identity())
    return gate


def sole_reader(owner: nn.Module, layer: nn.Module) -> nn.Module | None:
    """Once its gate is taken: the layer that alone reads the output of `layer`."""
    root = nn.Sequential(owner)
    nodes = (node for node in _Tracer().trace(root).nodes if node.op == "call_module")
    calls = {node: root.get_submodule(str(node.target)) for node in nodes}
    (product,) = (node for node, module in calls.items() if module is layer)
    (gate,) = _readers(product, is_pair=bool(layer.return_bias))
    reader = calls.get(next(iter(gate.users))) if len(gate.users) == 1 else None
    if reader is None or type(reader).forward is not RowParallelLinear.forward:
        return None
    return reader if reader.input_is_parallel else None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, LinearBase | CustomOp) or super().is_leaf_module(module, name)


def _has_plain_halves(layer: Any) -> bool:
    if type(layer).forward is not ColumnParallelLinear.forward:
        return False
    widths = layer.output_partition_sizes
    return widths == [widths[0]] * 2 and layer.bias is None and not layer.gather_output


def _readers(product: fx.Node, is_pair: bool) -> list[fx.Node]:
    """The nodes that read a layer's output. vLLM's layers may return it as (output, bias)."""
    if not is_pair:
        return list(product.users)
    readers: list[fx.Node] = []
    for user in product.users:
        if user.target is not operator.getitem:
            return []
        readers += user.users
    return readers


def _gate_of(module: Any) -> Gate | None:
    kind = type(module)
    if kind is activation.SiluAndMul:
        return Gate("silu", None)
    if kind is activation.GeluAndMul and module.approximate == "tanh":
        return Gate("gelu_tanh", None)
    if kind is activation.SiluAndMulWithClamp and (module.alpha, module.beta) == (1, 0):
        return Gate("silu", module.swiglu_limit)
    return None
