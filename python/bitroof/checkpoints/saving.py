"""bitroof.save."""

from __future__ import annotations

import os
from pathlib import Path

from torch import Tensor, nn

from bitroof.checkpoints.formats.native import encode
from bitroof.checkpoints.slots import find_slots
from bitroof.checkpoints.writer import header_room, write
from bitroof.module import Linear
from bitroof.weight import Weight


def save(
    model: nn.Module, path: str | os.PathLike[str], *, metadata: dict[str, str] | None = None
) -> None:
    """Writes the model's tensors to one safetensors file, which appears only once it is whole.

    A tied tensor or a shared layer is written once, under its first name.
    """
    metadata = dict(metadata or {})
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"metadata must map strings to strings, got {key!r}: {text!r:.80}")
    tensors: list[tuple[str, Tensor]] = []
    seen = set()
    for name, slot in find_slots(model).items():
        if not slot.persistent or slot.identity in seen:
            continue
        seen.add(slot.identity)
        if slot.value.device.type == "meta":
            raise ValueError(f"{name} must have values to save, got a tensor on the meta device")
        tensors += stored_as(name, slot.value, getattr(slot.module, "replaces_conv1d", False))
    for name, module in model.named_modules():
        has_extra = type(module).get_extra_state is not nn.Module.get_extra_state
        if has_extra and not isinstance(module, Linear):
            raise ValueError(f"{name or 'the model'} has extra state, which save would lose")
    write(Path(path).expanduser(), tensors, metadata, header_room(tensors))


def stored_as(
    name: str, value: Tensor | Weight, transposed: bool = False
) -> list[tuple[str, Tensor]]:
    if isinstance(value, Weight):
        parts = encode(value, transposed).items()
        return [(name.removesuffix("weight") + part, tensor) for part, tensor in parts]
    if type(value) not in (Tensor, nn.Parameter):  # its bytes may lie elsewhere
        raise TypeError(f"{name} must be a plain tensor, got {type(value).__name__}")
    return [(name, value)]
