"""Runs SmolLM2 with its linear layers in NVFP4, on a GPU if there is one.

python examples/smollm2.py "What is the capital of France?"
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nvfp4_dual_gemm import quantize_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(device: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return quantize_model(model.to(device))


def answer(model: Any, question: str, tokens: int) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": question}]
    prompt: Any = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**prompt.to(model.device), max_new_tokens=tokens, do_sample=False)
    return str(tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Asks SmolLM2, with NVFP4 weights, a question.")
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40, help="the longest answer")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    print(answer(load(arguments.device), arguments.question, arguments.tokens))
