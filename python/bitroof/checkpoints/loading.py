"""bitroof.load: reads and checks everything, and only then changes the model."""

from __future__ import annotations

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bitroof.checkpoints.detect import SCALES, Contents, detect, is_ignored, match_names
from bitroof.checkpoints.layer import Layer
from bitroof.checkpoints.relayout import aligned
from bitroof.checkpoints.slots import Slot, find_slots
from bitroof.checkpoints.source import Entry, Source
from bitroof.convert import Activations, Model, modes_of, replace_modules, replacement, suits
from bitroof.layout import FLOAT_DTYPES
from bitroof.module import Linear
from bitroof.selection import derives_from, is_conv1d, is_plain
from bitroof.text import escape_controls
from bitroof.weight import Weight


def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    prefix: str | None = None,
    activations: Activations = "float",
    revision: str | None = None,
) -> Model:
    """Fills the model from a checkpoint, with bitroof.Linear for its quantized layers.

    The model may be on the meta device. It is changed in place, or after an error not at all.

    Args:
        path: A safetensors or GGUF file, a folder, or a hub name such as "owner/name/subfolder".
        device: Where the tensors go. By default each stays on its own, with the CPU for meta.
        prefix: What the file's names have in front of the model's. By default it is found.
        activations: As for `quantize_model`. Layers that a mode does not suit keep "float".
        revision: A branch, tag or commit on the hub.
    """
    plan = _Plan(model, None if device is None else torch.device(device), activations)
    with reading():
        plan.read(detect(Source.open(path, revision)), prefix)
    for message in plan.warnings:  # which a filter may turn into errors
        warnings.warn(escape_controls(message), stacklevel=2)
    plan.commit()
    return model


@contextlib.contextmanager
def reading() -> Iterator[None]:
    # The caller may still be inside `with torch.device("meta")`. Any such block slows each step.
    on_cpu = torch.get_default_device().type == "cpu"
    try:
        with contextlib.nullcontext() if on_cpu else torch.device("cpu"), torch.no_grad():
            yield
    except ValueError as error:  # which quotes the file, and may end in a terminal
        error.args = (escape_controls(str(error)),)
        raise


class _Plan:
    def __init__(
        self, model: nn.Module, device: torch.device | None, activations: Activations
    ) -> None:
        self.model = model
        self.device = device
        self.slots = find_slots(model)
        self.modes = modes_of(model, activations)
        self.tensors: dict[Slot, Tensor] = {}
        self.layers: dict[nn.Module, Linear] = {}
        self.warnings: list[str] = []
        self._read_by_parent = {
            module.out_proj
            for module in model.modules()
            if isinstance(module, nn.MultiheadAttention)
        }

    def read(self, contents: Contents, prefix: str | None) -> None:
        stored = self._match(contents, prefix)
        weights: dict[nn.Module, Weight] = {}
        tied: dict[int, Tensor] = {}
        expanded = []
        for name, item in stored.items():
            slot = self.slots[name]
            if isinstance(item, Layer):
                w = read_layer(item, slot)
                if slot.value.dtype in (*FLOAT_DTYPES, torch.float64):
                    w = w.to(slot.value.dtype)
                if is_replaceable(slot, item, w) and slot.module not in self._read_by_parent:
                    if item.keeps_float_activations:
                        self.modes.pop(slot.module, None)
                    weights[slot.module] = aligned(w).to(self._device(slot))
                    continue
                expanded.append(name)
                dense = w.dequantize()
                value = dense.T.contiguous() if _is_transposed(slot, item) else dense
                value = value.view(slot.value.shape)
            else:
                value = _read_plain(name, item, slot)
            if isinstance(slot.value, Weight):
                raise ValueError(f"{name} is quantized in the model, but would load as dense")
            value = value.to(self._device(slot), slot.value.dtype)
            # Tied tensors stay tied, unless the file gives them different values.
            earlier = tied.get(slot.identity)
            same = earlier is not None and _same_bytes(earlier, value)
            self.tensors[slot] = earlier if earlier is not None and same else _like(slot, value)
            tied.setdefault(slot.identity, self.tensors[slot])
        self._fill_absent(stored, tied, weights)
        self._make_layers(weights)
        if expanded:
            self._warn(expanded, "dequantized, since bitroof.Linear cannot replace the module")

    def commit(self) -> None:
        for slot, value in self.tensors.items():
            if slot.module not in self.layers:
                setattr(slot.module, slot.attribute, value)
        replace_modules(self.model, self.layers)

    def _warn(self, names: list[str], predicate: str) -> None:
        self.warnings.append(f"{predicate}: {_some(names)}")

    def _device(self, slot: Slot) -> torch.device:
        own = slot.value.device
        return self.device or (torch.device("cpu") if own.type == "meta" else own)

    def _match(self, contents: Contents, prefix: str | None) -> dict[str, Layer | Entry]:
        """What the file has for the model, by the model's names."""
        items: dict[str, Layer | Entry] = {**contents.plain, **contents.layers}
        if prefix is None:
            prefix, lacking = match_names(items, self.slots)
        elif isinstance(prefix, str):
            prefix, lacking = prefix and prefix.removesuffix(".") + ".", ""
        else:
            raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
        stored, unused = {}, []
        for key, item in items.items():
            if not key.startswith(prefix):
                continue
            name = lacking + key.removeprefix(prefix)
            if name not in self.slots and key in self.slots:  # a head, beside its base model
                name = key
            if name in self.slots:
                stored[name] = item
            elif isinstance(item, Layer):
                raise ValueError(f"the model has no {name} for the checkpoint's {item.keys[0]}")
            elif not is_ignored(key):
                unused += self._check_unused(key, name, item, contents)
        if unused:
            self._warn(unused, "not loaded, for lack of a place in the model")
        return stored

    def _check_unused(self, key: str, name: str, entry: Entry, contents: Contents) -> list[str]:
        """Refuses a tensor whose loss would change what a layer computes."""
        owner, _, part = key.rpartition(".")
        slot = self.slots.get(name.removesuffix(part) + "weight")
        if slot is not None and part in ("bias", *SCALES):
            # Some writers give every layer a bias of 0, or a scale of 1.
            if (entry.read().float() != float(part != "bias")).any():
                raise ValueError(f"the model has no {name} for the checkpoint's {key}")
            return []
        layer = contents.layers.get(f"{owner}.weight") or contents.layers.get(owner)
        if layer is not None:
            if slot is not None:
                read_layer(layer, slot)  # which may refuse the format by name
            raise ValueError(f"{key} is no part of {layer.label} as bitroof knows it")
        return [key]

    def _fill_absent(
        self,
        stored: dict[str, Layer | Entry],
        tied: dict[int, Tensor],
        weights: dict[nn.Module, Weight],
    ) -> None:
        missing, unset = [], []
        for name, slot in self.slots.items():
            if name in stored or (slot.attribute == "weight" and slot.module in weights):
                continue
            if slot.identity in tied:
                self.tensors[slot] = tied[slot.identity]
            elif slot.persistent:
                missing.append(name)
            elif (value := self._computed_buffer(slot)) is not None:
                self.tensors[slot] = value.to(self._device(slot))
            else:
                unset.append(name)
        if missing:
            raise ValueError(f"the checkpoint lacks {_some(missing)}")
        if unset:
            self._warn(unset, "still on the meta device, as no checkpoint holds such buffers")

    def _computed_buffer(self, slot: Slot) -> Tensor | None:
        """A buffer that is never saved. A transformers model can compute its own again."""
        value = slot.value
        assert isinstance(value, Tensor)
        if not value.is_meta or not derives_from(self.model, "PreTrainedModel"):
            return None if value.is_meta else value
        # On a copy with nothing but such buffers in memory, so that nothing else is touched.
        module = copy.copy(slot.module)
        module._parameters = {
            name: p if p is None else nn.Parameter(p.to("meta"), p.requires_grad)
            for name, p in module._parameters.items()
        }
        module._buffers = {n: b if b is None else b.to("meta") for n, b in module._buffers.items()}
        if any(not p.is_meta for p in module.parameters()):
            return None
        blank = torch.empty_like(value, device="cpu")
        blank.flatten().view(torch.uint8).fill_(0xFF)
        module._buffers[slot.attribute] = blank.clone()
        self.model._init_weights(module)  # type: ignore[operator]
        result: Tensor = getattr(module, slot.attribute)
        return None if result.is_meta or _same_bytes(result, blank) else result

    def _make_layers(self, weights: dict[nn.Module, Weight]) -> None:
        biases = {s.module: value for s, value in self.tensors.items() if s.attribute == "bias"}
        modes = {module: self.modes.get(module, "float") for module in weights}
        unsuited = {module for module, w in weights.items() if not suits(w, modes[module])}
        names = {module: name for name, module in self.model.named_modules()}
        for mode in sorted({modes[module] for module in unsuited}):
            asked = [module for module in weights if modes[module] == mode]
            if unsuited.issuperset(asked):
                raise ValueError(
                    f"activations must suit some layer, got {mode!r} for weights such as "
                    f"{names[asked[0]]}: {weights[asked[0]].describe()}"
                )
            kept = [names[module] for module in asked if module in unsuited]
            self._warn(kept, f"left with float activations, as {mode!r} does not suit the weights")
        for module, w in weights.items():
            mode = "float" if module in unsuited else modes[module]
            self.layers[module] = replacement(module, w, biases.get(module), mode)


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")


def is_replaceable(slot: Slot, layer: Layer, w: Weight) -> bool:
    module = slot.module
    if slot.attribute != "weight" or w.shape != _matrix_shape(slot, layer):
        return False
    if isinstance(module, Linear):
        return True
    return (isinstance(module, nn.Linear) or _is_transposed(slot, layer)) and is_plain(module)


def _is_transposed(slot: Slot, layer: Layer) -> bool:
    return is_conv1d(slot.module) and layer.transposes_conv1d


def _matrix_shape(slot: Slot, layer: Layer) -> tuple[int, int]:
    shape = slot.value.shape or torch.Size([1])
    n, k = shape[0], shape[1:].numel()
    return (k, n) if _is_transposed(slot, layer) else (n, k)


def read_layer(layer: Layer, slot: Slot) -> Weight:
    n, k = _matrix_shape(slot, layer)
    try:
        if n * k == 0:
            raise ValueError("a quantized weight must not be empty")
        if getattr(slot.module, "replaces_conv1d", False) and not layer.transposes_conv1d:
            raise ValueError("the file holds this Conv1D's [K, N] matrix: load into a dense model")
        return layer.read(n, k)
    except (TypeError, ValueError) as error:
        shape = list(slot.value.shape)
        raise ValueError(f"cannot load {layer.name}, {shape} in the model: {error}") from None


def _read_plain(name: str, entry: Entry, slot: Slot) -> Tensor:
    held = slot.value
    value = entry.read()
    if held.dtype.is_floating_point and not value.is_floating_point():
        raise ValueError(f"{name} is {value.dtype}, in a quantized format that is not supported")
    # GGUF drops dimensions of 1.
    if [size for size in value.shape if size != 1] != [size for size in held.shape if size != 1]:
        raise ValueError(f"{name} must have shape {list(held.shape)}, got {list(value.shape)}")
    return value.view(held.shape)


def _like(slot: Slot, value: Tensor) -> Tensor:
    if isinstance(slot.value, nn.Parameter):
        return nn.Parameter(value, slot.value.requires_grad)
    return value


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    first, second = (t.detach().flatten().view(torch.uint8) for t in (first, second))
    return first.is_meta or torch.equal(first, second)
