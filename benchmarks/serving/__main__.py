"""Times vLLM with our kernels beside its own, on random weights. See docs/serving.md.

Each case has a process. As many as fit the GPU start side by side, and are then timed in turn.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from .cases import ENGINES, LONG_PROMPT, MODELS, SEQUENCES, Case, Json
from .worker import work

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # Idle threads would spin against the engine.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Sampling is greedy, so FlashInfer need not be there.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that we can step the engine ourselves.
}
# How far from Humming's our logits may be. So many random layers magnify any rounding, above all
# when it changes a choice of experts: on a narrow copy of Qwen, bf16 is 0.23 from fp32, and a swap
# of gate and up gives 0.66. So this catches only gross faults. tests/serving compares closely.
MOST_DISTANCE = {"llama-ours": 0.1}
MOST_DISTANCE_OTHERWISE = 0.45


def rounds(cases: list[Case], memory: int) -> Iterator[list[Case]]:
    fitting: list[Case] = []
    for case in cases:
        if fitting and sum(other.bytes for other in (*fitting, case)) > memory:
            yield fitting
            fitting = []
        fitting.append(case)
    yield fitting


def run(cases: list[Case], folder: Path, profile: bool) -> Iterator[tuple[str, Json]]:
    """Yields the figures of each case that does not fail."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    for case in cases:
        pipes[case.name], theirs = context.Pipe()
        arguments = case, folder / case.name, profile, theirs
        processes[case.name] = context.Process(target=work, args=arguments, daemon=True)
        processes[case.name].start()
        theirs.close()

    for fitting in rounds(cases, torch.cuda.get_device_properties().total_memory):
        names, probes = [case.name for case in fitting], {}
        for name in names:
            with suppress(BrokenPipeError):
                pipes[name].send("start")
        for name in names:
            with suppress(EOFError, ConnectionError):
                probes[name] = pipes[name].recv()
        for name, logits in probes.items():
            with suppress(EOFError, ConnectionError):
                pipes[name].send("measure")
                yield name, pipes[name].recv() | {"logits": logits}
        for name in names:
            processes[name].kill()
            processes[name].join()


def distances(logits: dict[str, list[list[float]]]) -> Iterator[tuple[str, float]]:
    """Each of our cases, and the relative distance of its worst row from Humming's."""
    for name in logits:
        engine = name.split("-")[1]
        if engine.startswith("ours") and (peer := name.replace(engine, "humming")) in logits:
            a, b = (torch.tensor(logits[case]) for case in (name, peer))
            a, b = a - a.mean(-1, keepdim=True), b - b.mean(-1, keepdim=True)
            yield name, ((a - b).norm(dim=-1) / b.norm(dim=-1)).max().item()


def main() -> None:
    everything = [f"{model}-{engine}" for model in MODELS for engine in ENGINES]
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("folder", type=Path, help="for figures.json, and each case's log")
    parser.add_argument("cases", nargs="*", default=everything, help=Case.named.__doc__)
    parser.add_argument("--profile", action="store_true", help="also time each kernel of a step")
    arguments = parser.parse_args()
    cases = [Case.named(name) for name in arguments.cases]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(ENVIRONMENT)

    report: Json = {"gpu": torch.cuda.get_device_name()}
    report |= {package: version(package) for package in ("vllm", "torch")}
    figures, logits = report.setdefault("cases", {}), {}
    print(f"{report}\nTokens a second at {SEQUENCES}; ms for {LONG_PROMPT} tokens; GB of weights")
    for name, result in run(cases, arguments.folder, arguments.profile):
        figures[name], logits[name] = result, result.pop("logits")
        rates = "".join(f"{rate:8.0f}" for rate in result["tokens_a_second"].values())
        size = result["model_bytes"] / 1e9
        print(f"{name:16}{rates}{result['prompt_ms']:8.1f}{size:8.2f}", flush=True)
        report["distances"] = dict(distances(logits))
        (arguments.folder / "figures.json").write_text(json.dumps(report, indent=1) + "\n")

    faults = [f"{case.name} failed: see its log" for case in cases if case.name not in figures]
    for name, apart in distances(logits):
        print(f"The logits of {name} are within {apart:.3f} of Humming's")
        faults += [f"{name} is wrong"] * (
            not apart < MOST_DISTANCE.get(name, MOST_DISTANCE_OTHERWISE)
        )
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
