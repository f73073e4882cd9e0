"""What both libraries' quantizers do: choose layers, read saved ones, and encode them again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bitroof.checkpoints.detect import detect
from bitroof.checkpoints.layer import Layer
from bitroof.checkpoints.loading import is_replaceable, read_layer, reading
from bitroof.checkpoints.relayout import aligned
from bitroof.checkpoints.slots import find_slots
from bitroof.checkpoints.source import VERSION, VERSION_KEY, Source
from bitroof.convert import hold_codes_as_parameter, modes_of, quantize_layer, replacement
from bitroof.huggingface.config import BitroofConfig
from bitroof.layout import Layout, Tensors
from bitroof.module import Linear
from bitroof.selection import choose_layers, in_blocks, inside
from bitroof.weight import Weight

METADATA = {VERSION_KEY: str(VERSION)}

_ROUTERS = ("gate", "router")
# A diffusion block's modulation layers see one row an image, and their errors reach every token.
_MODULATION = re.compile(r"(^|[._])(norm\d*|mod|modulation|adaln)([._]|$)", re.IGNORECASE)


class Capabilities:
    """What both libraries ask of a quantizer."""

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class Conversion:
    """The layers that one call of from_pretrained has still to replace, by module name."""

    def __init__(self, model: nn.Module, config: BitroofConfig, *, modulated: bool) -> None:
        self.model, self.config = model, config
        self.pending: dict[str, Weight | None] = {}  # None: a dense weight will arrive
        self.stored: dict[str, Layer] = {}
        self._hooks: list[RemovableHandle] = []
        self._aliases: dict[str, list[str]] = {}  # all the names of a shared module
        names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._aliases[name] = names.setdefault(module, [])
            self._aliases[name].append(name)
        modes = modes_of(model, config.activations)
        spared = modulated and isinstance(config.activations, str)
        self._modes = {
            name: modes.get(module, "float")
            for name, module in model.named_modules()
            if not (spared and _MODULATION.search(name))
        }

    def choose(self, in_float32: Iterable[str], tied: Iterable[str] = ()) -> None:
        model, dense_names = self.model, {*_ROUTERS, *in_float32}
        repeated = in_blocks(model)
        included = set().union(*(inside(model, p, "include") for p in self.config.include))
        tied_layers = {name.removesuffix(".weight") for name in tied}
        for name, layer in choose_layers(model, self.config.skip).items():
            usual = layer in repeated and not any(f".{d}." in f".{name}." for d in dense_names)
            if (usual or layer in included) and name not in tied_layers:
                self.pending[name] = None
        if not self.pending:
            raise ValueError(
                f"include must name the layers to quantize, got {self.config.include} for a "
                f"{type(model).__name__} with none in its repeated blocks"
            )

    @reading()
    def read(self, files: Sequence[Any] | None, rename: Callable[[str], str] = str) -> None:
        """Maps and checks the files' quantized layers. `rename` gives the model's names."""
        if not files:
            raise ValueError("a quantized model must be loaded from its files, got a state dict")
        slots = find_slots(self.model)
        for key, layer in detect(Source([Path(file) for file in files])).layers.items():
            slot = slots.get(name := rename(key))
            if slot is None:  # as in a head that this class lacks, which the library reports
                continue
            w = read_layer(layer, slot)
            if not is_replaceable(slot, layer, w):
                raise ValueError(f"{name} is quantized, but is not that of a plain linear layer")
            name = name.removesuffix(".weight")
            self.pending[name], self.stored[name] = aligned(w).to(slot.value.dtype), layer

    def is_pending(self, parameter: str) -> bool:
        name, _, attribute = parameter.rpartition(".")
        return attribute == "weight" and name in self.pending

    def weight(self, name: str, dense: Tensor, device: Any) -> Weight:
        """The saved weight, or else `dense` quantized, on the device."""
        if (saved := self.pending.pop(name)) is not None:
            return saved.to(device)
        layer: Any = self.model.get_submodule(name)
        if dense.shape != layer.weight.shape:
            raise ValueError(
                f"{name}.weight must have shape {list(layer.weight.shape)}, got {list(dense.shape)}"
            )
        config, dense = self.config, dense.to(device)
        return quantize_layer(
            name, layer, dense, config.format, group_size=config.group_size, seed=config.seed
        )

    def install(self, name: str, w: Weight) -> Linear:
        old: Any = self.model.get_submodule(name)
        new = replacement(old, w, None, self._modes.get(name, "float"))
        if old.bias is not None:
            new.bias = old.bias  # which may not have been loaded yet
        hold_codes_as_parameter(new)  # which device maps count, and offloaders move
        hook = new.register_state_dict_post_hook(_drop_stand_in)  # type: ignore[no-untyped-call]
        self._hooks.append(hook)
        for alias in self._aliases[name]:
            self.model.set_submodule(alias, new)
        return new

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if left := [name for name, w in self.pending.items() if w is not None]:
            raise ValueError(f"the library did not load the quantized layer {left[0]}")


def _drop_stand_in(_: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
    """The loaders take each key of a model's state dict for an attribute that they must fill."""
    del state[prefix + "weight"]


def encoded(
    state: dict[str, Tensor], encode: Callable[[str, Weight], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """A state dict with each quantized layer as the parts that `encode` makes of it."""
    result = dict(state)
    for key in state:
        name = key.removesuffix(".codes")
        if name == key or f"{name}._extra_state" not in state:
            continue
        layout = Layout(*result.pop(f"{name}._extra_state").tolist())
        tensors = Tensors._make(result.pop(f"{name}.{part}", None) for part in Tensors._fields)
        w = Weight(layout.text, tensors, torch.float32)
        result |= {f"{name}.{part}": tensor for part, tensor in encode(name, w).items()}
    return result
