"""One case's engine, and what is measured of it."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from vllm import LLM, SamplingParams

from . import weights
from .cases import CACHE_BYTES, LONG_PROMPT, SEQUENCES, Case, Json

PROMPT = 128
STEPS = 48  # To a timed stretch.
STRETCHES = 3
SETTLING_STEPS = 16
PROBED_TOKENS = list(range(1000, 1064))


def start(case: Case, folder: Path) -> LLM:
    (folder / "config.json").write_text(json.dumps(case.config))
    return LLM(
        str(folder),
        load_format=weights.FORMAT,
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT + 256,
        max_num_seqs=max(SEQUENCES),
        max_logprobs=len(PROBED_TOKENS),
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.01,  # Only the check at start-up reads it, as the cache is sized.
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": list(SEQUENCES)},
        **case.options,
    )


def prompts(count: int, length: int = PROMPT) -> list[Json]:
    tokens = torch.randint(100_000, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"prompt_token_ids": row} for row in tokens.tolist()]


def greedy(tokens: int, **options: object) -> SamplingParams:
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def probe(llm: LLM) -> list[list[float]]:
    """Some logits of each timed kind of step, to compare engines by. It also warms them up."""
    sampling = greedy(3, allowed_token_ids=[7], logprob_token_ids=PROBED_TOKENS)
    rows = []
    for batch in (*map(prompts, SEQUENCES), prompts(1, LONG_PROMPT)):
        steps = llm.generate(batch, sampling, use_tqdm=False)[-1].outputs[0].logprobs
        rows += [[step[token].logprob for token in PROBED_TOKENS] for step in steps]
    return rows


@contextmanager
def decoding(llm: LLM, sequences: int, steps: int) -> Iterator[None]:
    """Within this, each of the engine's next `steps` steps adds a token to every sequence."""
    llm.enqueue(prompts(sequences), greedy(SETTLING_STEPS + steps + 4), use_tqdm=False)
    step(llm, SETTLING_STEPS)
    yield
    for _ in range(SETTLING_STEPS):
        llm.llm_engine.step()
        if not llm.llm_engine.has_unfinished_requests():
            return
    raise RuntimeError("some steps left sequences out")


def step(llm: LLM, count: int) -> float:
    """Returns the seconds that a step took."""
    begin = time.perf_counter()
    for _ in range(count):
        if llm.llm_engine.step():
            raise RuntimeError("a sequence ended early")
    return (time.perf_counter() - begin) / count


def tokens_a_second(llm: LLM, sequences: int) -> float:
    with decoding(llm, sequences, STRETCHES * STEPS):
        return sequences / statistics.median(step(llm, STEPS) for _ in range(STRETCHES))


def prompt_ms(llm: LLM) -> float:
    prompt, times = prompts(1, LONG_PROMPT), []
    for _ in range(5):
        begin = time.perf_counter()
        llm.generate(prompt, greedy(1), use_tqdm=False)
        times.append(time.perf_counter() - begin)
    return 1e3 * statistics.median(times)


def kernel_us(llm: LLM, sequences: int, steps: int = 20) -> dict[str, float]:
    """Each kernel's time in a step. A total far below the step's means that the host limits it."""
    with decoding(llm, sequences, steps):
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(llm, steps)
            torch.cuda.synchronize()
    times = {event.key: event.self_device_time_total / steps for event in profile.key_averages()}
    return {name: times[name] for name in sorted(times, key=times.__getitem__)[::-1] if times[name]}


def figures(llm: LLM, profile: bool) -> Json:
    worker = llm.llm_engine.model_executor.driver_worker
    result = {
        "tokens_a_second": {count: tokens_a_second(llm, count) for count in SEQUENCES},
        "prompt_ms": prompt_ms(llm),
        "model_bytes": worker.model_runner.model_memory_usage,
    }
    if profile:
        result["kernel_us"] = {count: kernel_us(llm, count) for count in SEQUENCES}
    return result
