"""The quantizer that diffusers finds under the name "bitroof"."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from bitroof.checkpoints.formats.native import encode
from bitroof.convert import dequantize_model
from bitroof.huggingface.config import NAME, BitroofConfig
from bitroof.huggingface.layers import METADATA, Capabilities, Conversion, encoded


class Quantizer(Capabilities, DiffusersQuantizer):
    """Replaces each layer when its weight arrives, which for a saved layer is a blank."""

    quantization_config: BitroofConfig  # type: ignore[assignment]
    use_keep_in_fp32_modules = True
    _conversion: Conversion  # while from_pretrained runs
    _files: list[str] | None = None

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def supports_parallel_loading(self) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                'device_map must not hold "disk" with BitroofConfig in diffusers: '
                "use enable_group_offload(offload_to_disk_path=...)"
            )

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        self._files, self._keys = checkpoint_files, list(loaded_keys)
        return self._keys  # which is completed once the model is known

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        conversion = self._conversion = Conversion(model, self.quantization_config, modulated=True)
        if not self.pre_quantized:
            conversion.choose(kwargs.get("keep_in_fp32_modules") or ())
            return
        conversion.read(self._files)
        read = {key for layer in conversion.stored.values() for key in layer.keys}
        self._keys[:] = [key for key in self._keys if key not in read]
        self._keys += [f"{name}.weight" for name in conversion.stored]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        state = dict(state_dict)
        for name, layer in self._conversion.stored.items():
            found = [state.pop(key) for key in layer.keys if key in state]
            if found and name in self._conversion.pending:
                dense = self._conversion.model.get_parameter(f"{name}.weight")
                state[f"{name}.weight"] = dense.to("meta")
        return state

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any
    ) -> bool:
        return self._conversion.is_pending(param_name)

    def create_quantized_param(  # type: ignore[override]
        self, model: Any, dense: Tensor, param_name: str, device: Any, *_: Any, **__: Any
    ) -> None:
        name = param_name.removesuffix(".weight")
        self._conversion.install(name, self._conversion.weight(name, dense, device))

    def adjust_target_dtype(self, torch_dtype: torch.dtype) -> torch.dtype:
        """A device map counts a byte for each quantized weight."""
        return torch.int8

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        named = model.named_parameters()
        return {name: p.dtype for name, p in named if not self._conversion.is_pending(name)}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._conversion.finish()
        del self._conversion

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if not safe_serialization:
            raise ValueError("safe_serialization must be True, as bitroof never opens a pickle")
        return encoded(state_dict, lambda _, w: encode(w)), dict(METADATA)

    def dequantize(self, model: Any) -> Any:
        return dequantize_model(model)

    def remove_quantization_config(self, model: Any) -> None:
        """As transformers' quantizers have it. diffusers' own dequantize leaves the config."""
        kept = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(kept)
        model.is_quantized = False
        del model.hf_quantizer, model.quantization_method


auto.AUTO_QUANTIZER_MAPPING[NAME] = Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[NAME] = BitroofConfig
