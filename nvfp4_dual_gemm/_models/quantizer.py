"""The HfQuantizer through which transformers loads, compiles and saves an NVFP4 model."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._library import rules
from .._library.checkpoint.config import Config
from . import saving, slots
from .layers import fuse_mlps
from .restoring import Restorer, is_packed

METHOD = "nvfp4_dual_gemm"  # Only in memory: a saved config has ModelOpt's name.

_log = logging.getLogger("nvfp4_dual_gemm")


@register_quantization_config(METHOD)
class Scheme(QuantizationConfigMixin):
    """config.json's quantization_config, whichever producer wrote it."""

    def __init__(self, **stored: Any) -> None:
        self.quant_method: Any = METHOD
        self.stored = stored
        self.modelopt: Any = {}  # hf_quant_config.json.
        self.quantize_input: bool | None = None

    def require_nvfp4(self, *stems: str) -> None:
        Config({"quantization_config": self.stored}, self.modelopt).require_nvfp4(*stems)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


# So from_pretrained itself reads what save_pretrained wrote, unless another has taken the name.
with suppress(ValueError):
    register_quantization_config("modelopt")(Scheme)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Scheme

    def __init__(self, quantization_config: Scheme, **_: Any) -> None:
        # Slots have the files' dtypes and need no special treatment. Given any, transformers 5.17
        # would also leave every other renamed tensor in the file's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._loading: tuple[Any, dict[str, Tensor]] | None = None  # The model and the headers.
        self._layers: list[slots.StoredLayer] = []
        self._shapes: dict[str, torch.Size] = {}
        self._device_map: Any = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Runs first of all, and again once a device map such as "auto" is worked out."""
        self.quantization_config.require_nvfp4()
        self._device_map = device_map
        self._refuse_offloading()

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in rules.HALF_DTYPES:
            raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, but is {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._loading = model, slots.read_headers(kwargs["checkpoint_files"])

    def update_weight_conversions(self, conversions: Sequence[Any], *_: Any) -> list[Any]:
        """Makes the slots here, since only the conversions tell which module a key belongs to."""
        if self._loading is None:
            return list(conversions)
        (model, tensors), self._loading = self._loading, None
        self._layers = slots.quantised_layers(model, tensors, conversions)
        packed = [x.prefix for x in self._layers if any(map(is_packed, x.tensors.values()))]
        if not packed:
            raise ValueError(f"the checkpoint holds no NVFP4 layer of a {type(model).__name__}")
        self.quantization_config.require_nvfp4(*packed)
        self._refuse_offloading()

        _untie(model, {f"{layer.name}.weight" for layer in self._layers})
        for layer in self._layers:
            layer.make_slots(model)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        unused = {slots.CACHE_FACTORS, r"\.input_scale$"}
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        return [*conversions, slots.IntoSlots(self._layers, conversions)]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, shape in self._shapes.items():  # transformers 5.17 does not look.
            if (found := model.get_parameter(name).shape) != shape:
                raise ValueError(
                    f"{name} must be {tuple(shape)} in this model, but is {tuple(found)}"
                )
        restorer = Restorer(model.config.dtype, self.quantization_config.quantize_input)
        for layer in self._layers:
            restorer.restore(model, layer)
        self._layers, self._shapes = [], {}
        for kind, names in restorer.expanded.items():
            _log.warning(
                f"nvfp4_dual_gemm: {len(names)} layers, such as {names[0]}, are expanded to "
                f"16 bits from {kind}"
            )
        fuse_mlps(model)
        torch.cuda.empty_cache()  # The slots' memory, which for experts is the model's size again.
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        self.quantization_config.stored = saving.export_scheme(model)
        return saving.export_state(model), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def _refuse_offloading(self) -> None:
        if not isinstance(self._device_map, dict):
            return
        places = {name: str(device) for name, device in self._device_map.items()}
        offloaded = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
        for layer in self._layers:
            owners = [name for name in places if f"{layer.name}.".startswith(name and name + ".")]
            if owners and (place := places[max(owners, key=len)]) in offloaded:
                raise ValueError(
                    f"device_map must not offload a quantised layer, but puts {layer.name} on "
                    f"{place!r}. Give it more GPU memory, or run the whole model on the CPU"
                )


def _untie(model: Any, keys: set[str]) -> None:
    """A head that was quantised on its own no longer shares the embedding's weights."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            tied = module.all_tied_weights_keys
            for pair in list(tied.items()):
                if any(f"{name}.{key}".lstrip(".") in keys for key in pair):
                    del tied[pair[0]]
                    module.config.tie_word_embeddings = False
