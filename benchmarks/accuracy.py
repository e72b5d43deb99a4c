"""Measures what NVFP4 costs a real model in accuracy, and prints the table in docs/models.md.

    python benchmarks/accuracy.py

The text is Python's language reference, which comes with Python, unless --text names a file.
"""

import argparse
import copy
import math
import platform
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nvfp4_dual_gemm import load_model, quantize_model

# Each row after the first, with its options for quantize_model.
ROWS: dict[str, dict[str, Any]] = {
    "NVFP4 weights, 16-bit activations": {"quantize_input": False},
    "NVFP4 weights, FP8 activations": {"quantize_input": "fp8"},
    "NVFP4 weights and activations": {"quantize_input": True},
}
UNQUANTISED = "Unquantised, bf16"


def converted(original: Any, options: dict[str, Any]) -> Any:
    """Saved and loaded again, as it would be served."""
    with TemporaryDirectory() as folder:
        quantize_model(copy.deepcopy(original), **options).save_pretrained(folder)
        return load_model(folder, device_map=original.device)


@torch.no_grad()
def measure(models: dict[str, Any], windows: torch.Tensor) -> dict[str, list[float]]:
    """Each model's mean loss, KL divergence from the first, and share of the first's top tokens."""
    means: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(3))
    for window in windows:
        reference = None
        for name, model in models.items():
            own = model(window[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
            reference = own if reference is None else reference
            loss = -own.gather(1, window[1:, None]).mean()
            divergence = (reference.exp() * (reference - own)).sum(-1).mean()
            agreement = (own.argmax(-1) == reference.argmax(-1)).float().mean()
            means[name] += torch.stack([loss, divergence, agreement]).cpu() / len(windows)
    return {name: mean.tolist() for name, mean in means.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=20, help="spread evenly over the text")
    parser.add_argument("--length", type=int, default=1024, help="tokens predicted in each window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    source = arguments.text or f"Python {platform.python_version()}'s language reference"
    text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=arguments.device)
    count, length = arguments.windows, arguments.length
    if min(count, length) < 1 or len(tokens) <= count * length:
        parser.error(f"{count} windows of {length} do not fit the {len(tokens)} tokens of {source}")
    windows = tokens.unfold(0, length + 1, (len(tokens) - 1) // count)[:count]

    original: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    models = {UNQUANTISED: original.to(arguments.device)}
    models |= {name: converted(original, options) for name, options in ROWS.items()}
    print(f"{arguments.model} on {arguments.device}: {count} x {length} tokens of {source}\n")
    print("| | Perplexity | KL divergence | Same top token |\n|---|--:|--:|--:|")
    for name, (loss, divergence, agreement) in measure(models, windows).items():
        print(f"| {name} | {math.exp(loss):.2f} | {divergence:.3f} | {agreement:.1%} |")


if __name__ == "__main__":
    main()
