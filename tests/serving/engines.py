"""Starts vLLM, and holds what it predicts to what a transformers model does."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from small_models import TOKENS
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from nvfp4_dual_gemm import load_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = [TOKENS[0].tolist(), TOKENS[1, :5].tolist()]
OPTIONS = {
    "quantization": "nvfp4_dual_gemm",
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": False,
    "enforce_eager": DEVICE == "cpu",
}
# In fp16 these models' logits move by up to 0.004 with the order of their sums.
TOLERANCE = 0.01


class Prediction(NamedTuple):
    tokens: list[int]  # The prompt, and then what was decoded.
    logits: torch.Tensor  # For the token after each of them but the last.


@contextmanager
def started(folder, **options):
    llm = None
    with mock.patch("gc.collect"):  # vLLM's many calls take most of a small model's start.
        try:
            llm = LLM(str(folder), **OPTIONS | options)
            yield llm
        finally:
            if llm:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def predict(llm, **options):
    """Both prompts in one batch, and then six steps of decoding."""
    size = llm.model_config.get_vocab_size()
    sampling = SamplingParams(
        temperature=0, max_tokens=6, logprobs=size, prompt_logprobs=size, detokenize=False
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    predictions = []
    for request in llm.generate(prompts, sampling, use_tqdm=False, **options):
        (answer,) = request.outputs
        steps = [*request.prompt_logprobs[1:], *answer.logprobs]
        logits = torch.tensor([[step[token].logprob for token in range(size)] for step in steps])
        predictions.append(Prediction([*request.prompt_token_ids, *answer.token_ids], logits))
    return predictions


def served(folder, **options):
    with started(folder, **options) as llm:
        return predict(llm)


def loaded(folder):
    return load_model(folder, dtype=torch.float16).to(DEVICE)


@torch.no_grad()
def error(predictions, model):
    """The relative error of the worst position. The model is given vLLM's tokens, as ties vary."""
    errors = []
    for tokens, logits in predictions:
        expected = model(torch.tensor([tokens[:-1]], device=model.device), use_cache=False).logits
        errors.append(distances(logits, expected[0].float().cpu()))
    return torch.cat(errors).max().item()


def distances(logits, expected):
    logits, expected = (t - t.mean(-1, keepdim=True) for t in (logits, expected))
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_serves_as_loaded(folder, **options):
    assert error(served(folder, **options), loaded(folder)) < TOLERANCE
