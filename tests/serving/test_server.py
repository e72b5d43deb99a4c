"""`vllm serve`, asked over HTTP."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import checkpoints
import pytest
import torch
from engines import DEVICE, loaded
from transformers import AutoModelForCausalLM, AutoTokenizer

from nvfp4_dual_gemm import quantize_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [
    *("--quantization", "nvfp4_dual_gemm", "--dtype", "float16", "--host", "127.0.0.1"),
    *("--max-model-len", "128", "--kv-cache-memory-bytes", "64M", "--max-num-seqs", "4"),
    *("--gpu-memory-utilization", "0.02"),
    *["--enforce-eager"] * (DEVICE == "cpu"),
]


@contextmanager
def server(folder, *flags):
    """Yields a function that posts a completion request, once the server answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *FLAGS, *flags]
    output = folder / "server.log"

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(
            f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
        )
        with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
            return json.load(response)

    with output.open("w") as file:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in output.read_text():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        yield lambda **body: ask("/v1/completions", temperature=0, return_token_ids=True, **body)
    finally:
        process.terminate()
        process.wait()
        print(output.read_text())


@torch.no_grad()
def assert_greedy(model, answer):
    """Each token is the model's best, or so near it that the order of a sum decides."""
    (choice,) = answer["choices"]
    prompt, tokens = choice["prompt_token_ids"], choice["token_ids"]
    ids = torch.tensor([prompt + tokens[:-1]], device=DEVICE)
    logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 :].float()
    assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() < 0.05


def test_smollm2(folder):
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float16)
    except OSError as error:
        pytest.skip(f"cannot download {SMOLLM2}: {error}")
    quantize_model(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with server(folder) as complete:
        answer = complete(prompt="The capital of France is", max_tokens=8)
    assert "Paris" in answer["choices"][0]["text"]
    assert_greedy(loaded(folder), answer)
    assert (folder / "server.log").read_text().count("nvfp4_dual_gemm serves 30 x") == 1


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_experts_divided_between_two_engines(folder):
    checkpoints.modelopt(folder, "qwen3_moe")
    flags = "--data-parallel-size", "2", "--enable-expert-parallel", "--skip-tokenizer-init"
    with server(folder, *flags, "--api-server-count", "1") as complete:
        answer = complete(prompt=[5, 6, 7, 8], max_tokens=16)
    assert_greedy(loaded(folder), answer)
