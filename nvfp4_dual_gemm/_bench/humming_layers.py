"""Humming, which vLLM runs for NVFP4 weights on Hopper. Import this only where it is installed."""

import functools
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor


class Product(NamedTuple):
    """What decides which of Humming's kernels a call runs."""

    rows: int  # For experts, the tokens times the experts that each one goes to.
    n: int
    k: int
    dtype: torch.dtype
    experts: int | None = None
    dependent_launch: bool | None = None  # None leaves it to Humming.


def layer(codes: Tensor, scales: Tensor, factor: float, dtype: torch.dtype) -> HummingLayer:
    """Repacks the bytes of codes, ([E,] N, K/2), and of their row-major scales."""
    *experts, n, half_k = codes.shape
    with codes.device:
        result = HummingLayer(
            n,
            2 * half_k,
            {"quant_method": "modelopt", "quant_algo": "nvfp4"},
            num_experts=experts[0] if experts else None,
            torch_dtype=dtype,
        )
    result.load_from_tensors(
        {
            "weight": codes,
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_scale_2": torch.full_like(result.weight_scale_2, factor),
        }
    )
    result.transform()
    return result


def tuning(product: Product) -> dict[str, Any]:
    """Humming's own choice of kernel. Left alone, it would choose and compile for all heights."""
    kind = "indexed" if product.experts else "dense"
    config = get_heuristics_config(_layer_config(*product[1:5]), product.rows, gemm_type=kind)
    if product.dependent_launch is None:
        return config
    return config | {"use_pdl": product.dependent_launch}


def options(product: Product) -> dict[str, Any]:
    """The arguments that make a layer run that kernel."""
    return {
        "compute_config": json.dumps({"gemm_type": "indexed"}) if product.experts else None,
        "tuning_config": json.dumps(tuning(product)),
    }


def routing(product: Product, expert_ids: Tensor) -> dict[str, Any]:
    """The arguments that carry the router's choices, sorted and padded to that kernel's tiles."""
    tile_rows = tuning(product)["block_shape"][0]
    tensors = generate_moe_tensors(expert_ids, product.experts, "indexed", tile_rows)
    return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tensors[2:], strict=True))


def compile_ahead(products: Iterable[Product]) -> None:
    """Compiles on all cores at once. What fails here fails again, and is reported, when called."""
    kernels = {(_layer_config(*p[1:5]).to_str(), *options(p).values()) for p in products}
    device = torch.cuda.current_device()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for config, compute, tuned in kernels:
            pool.submit(HummingKernel.prepare_kernels, config, compute, tuned, device)


@functools.cache
def _layer_config(n: int, k: int, dtype: torch.dtype, experts: int | None) -> Any:
    rows = (experts, n) if experts else (n,)
    codes, scales = (torch.ones(*rows, k // x, dtype=torch.uint8, device="cuda") for x in (2, 16))
    return layer(codes, scales, 1.0, dtype).humming_config
