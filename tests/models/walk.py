"""Takes transformers' architectures through converting, loading and saving, and counts the results.

    python tests/models/walk.py results.json [ARCHITECTURE ...]

It takes up where that file leaves off, and runs again whatever went wrong or is named.
"""

import copy
import json
import sys
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from architectures import ARCHITECTURES, pack, tiny_model
from small_models import TOKENS, distance, read_config, read_tensors, write_config, write_tensors

import nvfp4_dual_gemm
from nvfp4_dual_gemm import load_model, quantize_model

RIGHT, REFUSED, UNTRIED, FAULT = "right", "refused", "not tried", "FAULT"


class Unfit(Exception):
    """transformers itself cannot build, run or reload this tiny model."""


@torch.no_grad()
def logits(model):
    tokens = TOKENS.to(model.device)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    return model(input_ids=tokens, use_cache=False, **inputs).logits.float().cpu()


@torch.no_grad()
def image_features(model):
    size = model.config.vision_config.image_size
    pixels = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    features = model.model.get_image_features(pixel_values=pixels.to(model.dtype))
    return features.pooler_output[0].float()


def generate(model):
    model.generate(TOKENS[:1].to(model.device), max_new_tokens=2, min_new_tokens=2, do_sample=False)


def succeeds(action):
    try:
        action()
    except Exception:
        return False
    return True


class Architecture:
    """A tiny model in 16 bits, and the logits that it has in fp32."""

    def __init__(self, kind, folder):
        self.folder = folder
        try:
            model = tiny_model(kind)
            model.save_pretrained(folder / "fp32", save_original_format=False)
            self.exact = logits(model)
        except Exception as error:
            raise Unfit(f"{type(error).__name__}: {error}") from error
        for dtype in (torch.float16, torch.bfloat16):
            with suppress(RuntimeError):
                self.plain = type(model).from_pretrained(folder / "fp32", dtype=dtype)
                self.rounding = distance(logits(copy.deepcopy(self.plain)), self.exact)
                if self.rounding < 0.05:
                    self.features = None  # Only where one square image is all that it needs.
                    with suppress(Exception):
                        self.features = image_features(self.plain)
                    return
        raise Unfit("it fails in 16 bits, or they alone move its logits by 5%")

    def check(self, model):
        error = distance(logits(model), self.exact)
        assert error <= max(3 * self.rounding, 0.005), f"{error:.3f} off, for {self.rounding:.3f}"
        if self.features is not None:
            assert distance(image_features(model), self.features) < 0.02

    def convert(self):
        model = quantize_model(copy.deepcopy(self.plain))
        self.check(copy.deepcopy(model))
        if succeeds(lambda: generate(copy.deepcopy(self.plain))):
            generate(copy.deepcopy(model))
        return model

    def load(self):
        """From what transformers saves, with every linear layer and expert packed."""
        folder = self.folder / "packed"
        try:
            self.plain.save_pretrained(folder)
            self.check(type(self.plain).from_pretrained(folder))
        except Exception as error:
            raise Unfit(f"{type(error).__name__}: {error}") from error
        tensors = read_tensors(folder)
        for key in [key for key in tensors if key.endswith((".weight", "_proj"))]:
            if packed := pack(tensors[key]):
                stem = key.removesuffix("weight") if key.endswith(".weight") else key + "_"
                tensors[key] = packed.pop("weight")
                tensors |= {stem + name: tensor.contiguous() for name, tensor in packed.items()}
        write_tensors(folder, {key: tensor.contiguous() for key, tensor in tensors.items()})
        scheme = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
        write_config(folder, read_config(folder) | {"quantization_config": scheme})
        model = load_model(folder)
        self.check(copy.deepcopy(model))
        return model

    def save(self, model, name):
        """Whatever is saved must load, with every tensor where it was, and not only the logits."""
        model.save_pretrained(self.folder / name)
        try:
            again = load_model(self.folder / name)
        except ValueError as error:
            raise AssertionError(f"it saves, but does not load: {error}") from error
        state, before = again.state_dict(), model.state_dict()
        assert state.keys() == before.keys(), min(state.keys() ^ before.keys())
        for key, tensor in before.items():
            assert torch.equal(state[key].float(), tensor.float()), f"{key} has changed"
        self.check(again)


def attempt(step, *arguments):
    """The outcome with its cause, and the step's result. Only our own ValueError is a refusal."""
    try:
        return (RIGHT, ""), step(*arguments)
    except Unfit as error:
        return (UNTRIED, str(error)), None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(place.filename).is_relative_to(Path(nvfp4_dual_gemm.__file__).parent)
        if type(error) is ValueError and is_ours and place.line.startswith("raise"):
            return (REFUSED, str(error)), None
        return (FAULT, traceback.format_exc()), None


def walk(kind):
    """The outcome of each step, for one architecture."""
    with TemporaryDirectory() as folder:
        outcome, architecture = attempt(Architecture, kind, Path(folder))
        if architecture is None:
            return {"build": outcome}
        outcomes = {}
        for step in (architecture.convert, architecture.load):
            outcomes[step.__name__], model = attempt(step)
            if model is not None:
                name = f"{step.__name__}, save and load"
                outcomes[name], _ = attempt(architecture.save, model, name)
        return outcomes


def faults(outcomes):
    return {step: cause for step, (outcome, cause) in outcomes.items() if outcome == FAULT}


def main(file, *named):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = json.loads(file.read_text()) if file.exists() else {}
    for kind in named or [k for k in ARCHITECTURES if k not in results or faults(results[k])]:
        results[kind] = walk(kind)
        file.write_text(json.dumps(results, indent=1))
        print(kind, {step: outcome for step, (outcome, _) in results[kind].items()}, flush=True)
    counts = Counter((step, o[0]) for outcomes in results.values() for step, o in outcomes.items())
    print(f"{len(results)} architectures of transformers {transformers.__version__}")
    for (step, outcome), count in sorted(counts.items()):
        print(f"{count:5} {step}: {outcome}")
    return any(map(faults, results.values()))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
