"""The HfQuantizer through which transformers loads, compiles and saves an NVFP4 model.

Pickles of whole models name this file and its two classes.
"""

import copy
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._library import rules
from .._library.options import InputChoice
from . import saving
from .layers import fuse_mlps
from .origin import Origin
from .parameter_count import count_packed_weights
from .weight_loading import WeightLoading

METHOD = "nvfp4_dual_gemm"  # Only in memory: a saved config has ModelOpt's name.


@register_quantization_config(METHOD)
class Scheme(QuantizationConfigMixin):
    """config.json's quantization_config, whichever producer wrote it."""

    def __init__(self, **stored: Any) -> None:
        self.quant_method: Any = METHOD
        self.stored = stored
        self.quantize_input: InputChoice = (
            None  # The caller's choice, which goes before a saved one.
        )

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


def register() -> type | None:
    """Takes ModelOpt's name in transformers, or returns the class that has it."""
    if "modelopt" not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        register_quantization_config("modelopt")(Scheme)
    holder: type = AUTO_QUANTIZATION_CONFIG_MAPPING["modelopt"]
    return None if holder is Scheme else holder


register()


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Scheme

    def __init__(self, quantization_config: Scheme, **_: Any) -> None:
        # Slots have the files' dtypes and need no special treatment. Given any, transformers 5.17
        # would also leave every other renamed tensor in the file's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self.origin = Origin()
        self._loading: WeightLoading | None = None
        self._device_map: Any = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Runs first of all, and again once a device map such as "auto" is worked out."""
        self._device_map = device_map
        self._refuse_offloading()

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in rules.HALF_DTYPES:
            raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, but is {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):  # transformers builds the model on the meta device.
            self._loading = WeightLoading(
                model, self.quantization_config.stored, kwargs["checkpoint_files"]
            )

    def update_weight_conversions(self, conversions: Sequence[Any], *_: Any) -> list[Any]:
        if self._loading is None:
            return list(conversions)
        conversions = self._loading.make_room(conversions)
        self._refuse_offloading()
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Converting ends here too."""
        if self._loading is not None:
            loading, self._loading = self._loading, None
            self.origin = loading.finish(self.quantization_config.quantize_input)
        fuse_mlps(model)
        for name, part in _models_in(model).items():
            if not hasattr(part, "hf_quantizer"):
                part.hf_quantizer = Quantizer(Scheme())
                part.hf_quantizer.origin = self.origin.within(name)
            count_packed_weights(part)
        model.register_state_dict_pre_hook(_refuse_saving_by_another)
        return model

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """transformers writes the config next, so this brings that up to date too."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # It then saves only the adapter.
        tensors, scheme = saving.export(model, self.origin)
        for part in _models_in(model).values():
            vars(part.config).pop("quantization_config", None)
        if scheme is not None:
            self.quantization_config.stored = scheme
            model.config.quantization_config = self.quantization_config
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that version 0.1 pickled has no origin."""
        vars(self).update({"origin": Origin()} | state)

    def _refuse_offloading(self) -> None:
        if not isinstance(self._device_map, dict) or self._loading is None:
            return
        places = {name: str(device) for name, device in self._device_map.items()}
        offloaded = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
        for layer in self._loading.layers:
            owners = [name for name in places if f"{layer.name}.".startswith(name and name + ".")]
            if owners and (place := places[max(owners, key=len)]) in offloaded:
                raise ValueError(
                    f"device_map must not offload a quantised layer, but puts {layer.name} on "
                    f"{place!r}. Give it more GPU memory, or run the whole model on the CPU"
                )


def _models_in(model: Any) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, PreTrainedModel)}


def _refuse_saving_by_another(model: Any, prefix: str, _keep_vars: bool) -> None:
    """A model around this one has no quantizer, and would write files that nothing can load.

    All that reaches the inner model then is this call, so only the stack tells who makes it.
    """
    for frame, _ in traceback.walk_stack(None) if prefix else ():
        saver = frame.f_locals.get("self") if frame.f_code.co_name == "save_pretrained" else None
        if isinstance(saver, PreTrainedModel) and not hasattr(saver, "hf_quantizer"):
            raise ValueError(
                f"{type(saver).__name__} cannot be saved, since only its {prefix[:-1]} went "
                "through quantize_model: save that part alone, or convert the whole too"
            )
