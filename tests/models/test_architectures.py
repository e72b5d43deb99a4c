"""Each of transformers' architectures is right, or is refused with its cause. See walk.py."""

import random

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, tiny_config, tiny_model
from torch import nn
from walk import FAULT, RIGHT, Architecture, attempt, faults, walk

from nvfp4_dual_gemm import NVFP4Linear
from nvfp4_dual_gemm._library.checkpoint.config import Config
from nvfp4_dual_gemm._library.checkpoint.gates import FAMILIES, read_gate
from nvfp4_dual_gemm._models.experts_interface import is_experts
from nvfp4_dual_gemm._models.gate_probes import experts_gate, mlp_form

SAMPLE = random.Random(0).sample(sorted(ARCHITECTURES), 16)


def sampled(kinds, quick):
    return [k if k in quick else pytest.param(k, marks=pytest.mark.slow) for k in kinds]


@pytest.mark.parametrize("kind", sampled(ARCHITECTURES, SAMPLE))
def test_an_architecture(kind):
    outcomes = walk(kind)
    if "build" in outcomes:
        pytest.skip(f"no tiny model runs: {outcomes['build'][1]}")
    assert not faults(outcomes)


def test_the_walk_sees_a_wrong_result_and_a_crash(tmp_path, monkeypatch):
    architecture, forward = Architecture("llama", tmp_path), NVFP4Linear.forward
    assert attempt(architecture.convert)[0][0] == attempt(architecture.load)[0][0] == RIGHT
    monkeypatch.setattr(NVFP4Linear, "forward", lambda self, x: 1.02 * forward(self, x))
    assert attempt(architecture.convert)[0][0] == attempt(architecture.load)[0][0] == FAULT
    monkeypatch.setattr(NVFP4Linear, "forward", lambda self, x: int("not ours"))
    assert attempt(architecture.convert)[0][0] == FAULT


KNOWN = [kind for kind in FAMILIES if kind in transformers.CONFIG_MAPPING]
ONE_OF_EACH_FAMILY = {FAMILIES[kind]: kind for kind in KNOWN}.values()


def model_with_text_type(kind):
    relatives = [kind] if kind in ARCHITECTURES else [k for k in ARCHITECTURES if k[:5] == kind[:5]]
    types = ((k, tiny_config(k).get_text_config(decoder=True).model_type) for k in relatives)
    return tiny_model(next(k for k, text in types if text == kind)).get_decoder()


@pytest.mark.parametrize("kind", sampled(KNOWN, ONE_OF_EACH_FAMILY))
def test_the_gate_of_a_known_type_is_what_its_code_computes(kind):
    model = model_with_text_type(kind)
    settings = {"model_type": kind}, transformers.AutoConfig.for_model(kind).to_dict()
    configs, gates = [Config(each, {}) for each in settings], 0
    for name, module in model.named_modules():
        children = {n for n, child in module.named_children() if isinstance(child, nn.Linear)}
        if is_experts(module):
            gate = experts_gate(module, torch.device("cpu"))
        elif children >= {"gate_proj", "up_proj"} or children & {"w3", "gate_up_proj"}:
            form = mlp_form(module)
            assert form.inputs[0] in ("gate_proj", "w1", "gate_up_proj")
            gate = form.gate
        else:
            continue
        for config in configs:
            prefix = f"model.{name}."
            assert read_gate(config, prefix, None, None, experts=is_experts(module)) == gate, name
        gates += 1
    assert gates
