"""The places in a model that a checkpoint fills."""

from __future__ import annotations

import dataclasses

from torch import Tensor, nn

from bitroof.module import Linear
from bitroof.weight import Weight


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    module: nn.Module
    attribute: str
    value: Tensor | Weight
    persistent: bool = True

    @property
    def identity(self) -> int:
        """Equal for tied tensors, and for the weight of a shared layer."""
        return id(self.module if isinstance(self.value, Weight) else self.value)


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """Parameters and buffers under all their names, with a quantized layer's as one weight."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError("model must contain its layers, got a bare one: wrap it in nn.Sequential")
    slots = {}
    for path, module in model.named_modules(remove_duplicate=False):
        values: dict[str, Tensor | Weight | None] = {**module._parameters, **module._buffers}
        if isinstance(module, Linear):
            values = {"weight": module.weight, "bias": module.bias}
        for attribute, value in values.items():
            if value is not None:
                persistent = attribute not in module._non_persistent_buffers_set
                slots[join(path, attribute)] = Slot(module, attribute, value, persistent)
    return slots


def join(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute
