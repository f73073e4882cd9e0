"""The quantizer that transformers finds under the name "bitroof"."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from bitroof.checkpoints.formats.native import StateDict, encode_native
from bitroof.convert import dequantize_model
from bitroof.huggingface.config import NAME, BitroofConfig
from bitroof.huggingface.layers import METADATA, Capabilities, Conversion, encoded
from bitroof.module import Linear
from bitroof.quantizers import quantize
from bitroof.weight import Weight

register_quantization_config(NAME)(BitroofConfig)

_OPTIONS = ["bitroof_quant", "comfy_quant"]  # each saved layer has one of these tensors


class _Replace(ConversionOps):
    """Turns a dense weight, or a saved layer's options, into the tensors of a bitroof.Linear."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion

    def __deepcopy__(self, memo: object) -> _Replace:
        """The loader copies a converter for each layer, and must not copy the model with it."""
        return self

    def convert(  # type: ignore[override]
        self, tensors: dict[str, Any], full_layer_name: str, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for key, value in tensors.items():
            tensor = value[0] if isinstance(value, list) else value
            if key in _OPTIONS:
                result |= self._replace(full_layer_name, tensor, missing_keys)
            elif self.conversion.is_pending(key):
                result |= self._replace(key, tensor, missing_keys)
            else:
                result[key] = tensor
        return result

    def _replace(self, key: str, tensor: Tensor, missing_keys: set[str]) -> dict[str, Tensor]:
        name = key.rpartition(".")[0]
        layer = self.conversion.install(name, self.conversion.weight(name, tensor, tensor.device))
        missing_keys -= {f"{name}.weight", f"{name}._extra_state"}
        held = layer.weight.tensors
        # The loader puts the codes back, unless it offloads them to disk.
        layer.codes = nn.Parameter(held.codes.to("meta"), requires_grad=False)
        return {f"{name}.{part}": t for part, t in held._asdict().items() if t is not None}


class Quantizer(Capabilities, HfQuantizer):
    quantization_config: BitroofConfig
    _conversion: Conversion  # while from_pretrained runs

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._conversion = Conversion(model, self.quantization_config, modulated=False)
        self._files = kwargs.get("checkpoint_files")
        if not self.pre_quantized:
            in_float32 = set(model._keep_in_fp32_modules_strict or ())
            if torch.get_default_dtype() == torch.float16:  # the model's, while it is being built
                in_float32 |= set(model._keep_in_fp32_modules or ())
            tied = model.all_tied_weights_keys
            self._conversion.choose(in_float32, [*tied, *tied.values()])

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        if not self.pre_quantized or not hasattr(self, "_conversion"):  # as when adapters load
            return weight_conversions
        # Saved tensors have the model's own shapes, so only names may need to change.
        renamings = [entry for entry in weight_conversions if isinstance(entry, WeightRenaming)]
        conversion = self._conversion
        model: Any = conversion.model
        state, prefix = model.state_dict(), model.base_model_prefix

        def rename(key: str) -> str:
            return key if key in state else rename_source_key(key, renamings, [], prefix, state)[0]

        conversion.read(self._files, rename)
        for name, w in list(conversion.pending.items()):
            assert w is not None
            conversion.install(name, w.to("meta"))  # so that a device map sees the true sizes
            if isinstance(conversion.stored[name], StateDict):  # which the loader fills unaided
                del conversion.pending[name]
        # The loader would report the tensors that bitroof has read as unexpected.
        names = {*conversion.stored, *(s.prefix[:-1] for s in conversion.stored.values())}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"^{re.escape(name)}\.weight" for name in names),
        }
        return [*renamings, WeightConverter(list(_OPTIONS), "codes", [_Replace(conversion)])]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        quantizing = not self.pre_quantized and hasattr(self, "_conversion")
        return quantizing and self._conversion.is_pending(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        config = self.quantization_config
        w = quantize(param.to("meta"), config.format, group_size=config.group_size)
        return w.nbytes / max(param.numel(), 1)

    def get_quantize_ops(self) -> ConversionOps:
        return _Replace(self._conversion)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._conversion.finish()
        del self._conversion
        # Saving must not fuse, split or permute codes as it would the original's dense weights.
        model._weight_conversions = []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = model.state_dict()
        layers = {name: m for name, m in model.named_modules() if isinstance(m, Linear)}
        for name, layer in layers.items():
            if layer.weight.is_meta:
                from accelerate.utils import align_module_device  # which has offloaded it

                with align_module_device(layer, torch.device("cpu")):
                    state |= layer.state_dict(prefix=f"{name}.")

        # Never ComfyUI's layout: without bitroof, transformers would skip the unknown method, and
        # cast its INT8 codes to floats.
        def encode(name: str, w: Weight) -> dict[str, Tensor]:
            return encode_native(w, layers[name].replaces_conv1d)

        return encoded(state, encode), dict(METADATA)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_model(model, dtype=dtype)


register_quantizer(NAME)(Quantizer)
