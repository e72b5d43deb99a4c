"""Times whole models with random weights, in bf16 and in NVFP4. See docs/models.md.

    python examples/time_models.py llama-3-8b

Each variant has a process of its own, so that they compile side by side and each has its own peak
memory. Then they take turns on the GPU. One model needs up to 75 GB in all.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any

import torch
import transformers

from nvfp4_dual_gemm import quantize_model

MODELS = {
    "llama-3-8b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "qwen3-30b-a3b": transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=8,  # Of 48.
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,  # type: ignore[call-arg]
    ),
}
DEVICE = "cuda"
CACHE_TOKENS, FIRST_TOKENS, PROMPT_TOKENS = 256, 128, 2048
ROUNDS, STEPS = 5, 24


def build(name: str, weights: str) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
    if weights == "NVFP4":
        quantize_model(model)
    torch.cuda.empty_cache()
    return model.eval()


@contextmanager
def compiled_layers(model: Any, cache: Any) -> Iterator[None]:
    """Compiles one decoder layer for all, which takes seconds where the whole model takes a minute.

    Layers differ only by their place in the cache, so each gets a cache in which it is the first.
    """
    layers = model.model.layers
    forward = torch.compile(type(layers[0]).forward, fullgraph=True, dynamic=False)

    def call(layer: Any, own_cache: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: own_cache if value is cache else value for key, value in kwargs.items()}
        return forward(layer, *args, **kwargs)

    for layer, part in zip(layers, cache.layers, strict=True):
        layer.forward = partial(call, layer, transformers.Cache(layers=[part]))
        layer.self_attn.layer_idx = 0
    yield
    for number, layer in enumerate(layers):
        del layer.forward
        layer.self_attn.layer_idx = number


def decoding_step(model: Any, batch: int) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A checked CUDA graph that picks each sequence's next token, and the state that it uses."""
    text = torch.randint(model.config.vocab_size, (batch, FIRST_TOKENS + 2), device=DEVICE)
    expected = model(text, use_cache=False, logits_to_keep=1).logits.float()
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_TOKENS)
    model(text[:, :-2], None, None, cache, logits_to_keep=1)
    tokens = text[:, -2:-1].clone()

    def step() -> torch.Tensor:
        logits = model(tokens, None, None, cache).logits
        tokens.copy_(logits.argmax(-1))
        return logits

    graph, has_experts = torch.cuda.CUDAGraph(), hasattr(model.config, "num_experts")
    if has_experts and batch == 1:
        model.set_experts_implementation("batched_mm")  # bf16's kernels for few tokens.
    with compiled_layers(model, cache):
        step()
        tokens.copy_(text[:, -1:])
        with torch.cuda.graph(graph):
            logits = step()
    if has_experts:
        model.set_experts_implementation("grouped_mm")

    graph.replay()
    # Rounding gives a few hundredths, and unrelated logits give 1.4.
    if not (error := (logits - expected).norm() / expected.norm()) < 0.25:
        raise RuntimeError(f"the graph's logits differ from the eager model's by {error:.2f}")
    return graph, (cache, tokens)


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return statistics.median(times)


@torch.no_grad()
def measure(name: str, batch: int, weights: str, all_ready: Any, turn: Any) -> float:
    try:
        model = build(name, weights)
        graph, _state = decoding_step(model, batch)
        torch.cuda.synchronize()
    finally:
        all_ready.wait()
    with turn:
        torch.cuda.reset_peak_memory_stats()
        step_ms = milliseconds(graph.replay, STEPS)
        line = f"{name}, batch {batch}, {weights}: {1000 * batch / step_ms:.0f} tokens/s"
        if batch == 1:
            prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=DEVICE)
            prompt_ms = milliseconds(lambda: model(prompt, logits_to_keep=1), 1)
            line += f", {prompt_ms:.1f} ms for a prompt of {PROMPT_TOKENS}"
        print(f"{line}, at most {torch.cuda.max_memory_allocated() / 1e9:.2f} GB", flush=True)
    return step_ms


def main() -> None:
    parser = argparse.ArgumentParser(description="Times whole models in bf16 and in NVFP4.")
    parser.add_argument("models", nargs="+", choices=MODELS)
    names = dict.fromkeys(parser.parse_args().models)
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and none is visible")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}", flush=True)

    cases = list(product(names, (1, 16)))
    variants = [(name, batch, weights) for name, batch in cases for weights in ("bf16", "NVFP4")]
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(variants), context) as pool:
        shared = manager.Barrier(len(variants)), manager.Lock()
        futures = {pool.submit(measure, *variant, *shared): variant for variant in variants}
        step_ms = {futures[future]: future.result() for future in as_completed(futures)}
    for name, batch in cases:
        ratio = step_ms[name, batch, "bf16"] / step_ms[name, batch, "NVFP4"]
        print(f"{name}, batch {batch}: NVFP4 decodes {ratio:.2f} times as fast as bf16")


if __name__ == "__main__":
    main()
