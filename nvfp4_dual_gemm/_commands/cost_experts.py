"""`cost --experts`: the counts of grouped products on a B200, each beside its least."""

import json
from collections.abc import Iterator

import torch

from nvfp4_dual_gemm._bench.expert_counts import Product, counted, least
from nvfp4_dual_gemm._library import calls
from nvfp4_dual_gemm._library.binaries import QUANTIZED_EXPERTS
from nvfp4_dual_gemm._library.layout import GROUP, blocked_size
from nvfp4_dual_gemm.emulator.library import chosen_config, config_names

# GPU MODE's nvfp4_group_gemm. Each is one product and no layer, so it takes its best config.
_BOARD = (
    Product((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    Product((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    Product((192, 320), 3072, 4096),
    Product((128, 384), 4096, 1536),
)
_MODELS = {  # Experts, how many each token takes, and the hidden and intermediate sizes.
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "DeepSeek-V4-Flash": (256, 6, 4096, 2048),
}
_TOKENS = 64, 4096


def run(as_json: bool) -> bool:
    results = [(name, config, counted(p, config), least(p)) for name, p, config in _products()]
    if as_json:
        rows = [
            {"product": name, "config": config, **ours._asdict(), "least": ideal._asdict()}
            | {"ratio": ours.cycles / ideal.cycles}
            for name, config, ours, ideal in results
        ]
        print(json.dumps(rows, indent=2))
        return True
    print("The busiest SM of a B200, and the least possible: counted from the plan, not timed")
    print(f"{'product':<38}{'config':<10}{'KiB in':>16}{'MMA cycles':>18}{'SMs':>11}{'bound':>8}")
    for name, config, ours, ideal in results:
        fill = f"{ours.fill_bytes / 1024:.0f} / {ideal.fill_bytes / 1024:.0f}"
        cycles, sms = f"{ours.mma_cycles:.0f} / {ideal.mma_cycles:.0f}", f"{ours.sms} / {ideal.sms}"
        ratio = ours.cycles / ideal.cycles
        print(f"{name:<38}{config:<10}{fill:>16}{cycles:>18}{sms:>11}{ratio:>7.2f}x")
    return True


def _products() -> Iterator[tuple[str, Product, str]]:
    configs = [name for name in config_names(QUANTIZED_EXPERTS["experts"]) if name.endswith("t")]
    for product in _BOARD:
        _, best = min((counted(product, config).cycles, config) for config in configs)
        yield f"{len(product.rows)} groups of {product.n}x{product.k}", product, best
    for model, (experts, top, hidden, intermediate) in _MODELS.items():
        for tokens in _TOKENS:
            scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
            rows = scores.topk(top).indices.flatten().bincount(minlength=experts).tolist()
            config = _config(tokens, experts, top, hidden, intermediate)
            yield (
                f"{model}, {tokens}, gate and up",
                Product(rows, intermediate, hidden, True),
                config,
            )
            yield f"{model}, {tokens}, down", Product(rows, hidden, intermediate), config


def _config(tokens: int, experts: int, top: int, hidden: int, intermediate: int) -> str:
    """The one that the library takes for such a layer."""

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    tensors = {
        "x": empty(torch.bfloat16, tokens, hidden),
        "expert_ids": empty(torch.int32, tokens, top),
        "weights": empty(torch.float32, tokens, top),
    }
    for name in ("gate", "up", "down"):
        n, k = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        tensors[name] = empty(torch.uint8, experts, n, k // 2)
        tensors[f"{name}_scales"] = empty(torch.uint8, experts, blocked_size(n, k // GROUP))
        tensors[f"{name}_factors"] = tensors[f"{name}_input"] = empty(torch.float32, experts)
    call = calls.quantized_experts(tensors, 0, "silu", None, 0)
    assert call and call.end
    addresses = bytes(8 * len(calls.TENSORS[call.binary.operation]))
    return chosen_config(call.binary, addresses + call.end)
