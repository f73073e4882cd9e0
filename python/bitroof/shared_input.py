"""bitroof.QuantizedActivations: one quantized input for several layers."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor
from torch.compiler import is_compiling

from bitroof.weight import Weight


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedActivations:
    """The result of `quantize_activations`: `scale * codes` is about the transformed input."""

    codes: Tensor  # [..., K] in int8 or float8_e4m3fn
    scale: Tensor  # [..., 1] in float32
    activations: str
    input_act: str | None
    # Adapters and gradients need the input itself.
    source: Tensor
    source_version: int | None
    transform: TransformIdentity

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def dtype(self) -> torch.dtype:
        """That of the input, and so by default of a product."""
        return self.source.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def unchanged_source(self) -> Tensor:
        now = version_of(self.source)
        if now is not None and self.source_version not in (None, now):
            raise RuntimeError(
                "lora and gradients need the x that was given to quantize_activations, "
                "but it has since been changed in place"
            )
        return self.source

    def __repr__(self) -> str:
        return f"QuantizedActivations({list(self.shape)}, {self.activations}, on {self.device})"


def version_of(x: Tensor) -> int | None:
    return None if is_compiling() or x.is_inference() else x._version


@dataclasses.dataclass(eq=False, slots=True)
class TransformIdentity:
    """What can be known of a weight's transform without reading a device's memory."""

    steps: tuple[str, bool, bool, str, str]  # K, whether each tensor is present, rotation, block
    gather: Tensor | None
    column_scale: Tensor | None
    digest: str | None

    @staticmethod
    def of(w: Weight) -> TransformIdentity:
        fields = w.arguments[0].split()
        gather, column_scale = w.tensors.gather, w.tensors.column_scale
        steps = fields[1], gather is not None, column_scale is not None, fields[9], fields[10]
        return TransformIdentity(steps, gather, column_scale, w.transform_digest)

    def describe(self) -> str:
        k, gathers, scales, rotation, block = self.steps
        words = (
            f"K = {k}",
            "a gather" if gathers else "",
            "a column scale" if scales else "",
            ("no rotation", f"convrot {block}", f"hadamard {block}")[int(rotation)],
        )
        return ", ".join([word for word in words if word])

    def confirm(self, other: TransformIdentity) -> bool:
        """Raises an error if the two are known to differ, and says whether they are known equal."""
        if self.steps != other.steps:
            _refuse(self.describe(), other.describe())
        if self.gather is other.gather and self.column_scale is other.column_scale:
            return True
        if self.digest is not None and other.digest is not None:
            equal = self.digest == other.digest
        elif is_compiling():
            return False
        else:
            answers = (
                _equal(self.gather, other.gather),
                _equal(self.column_scale, other.column_scale),
            )
            if None in answers and False not in answers:
                return False
            equal = all(answers)
        if not equal:
            _refuse(self.describe(), "a gather or column scale with other values")
        return True


def _equal(first: Tensor | None, second: Tensor | None) -> bool | None:
    if first is None or second is None:
        return True
    if first.is_cpu and second.is_cpu:
        return torch.equal(first.double(), second.double())
    places = [(t.device, t.data_ptr(), t.stride(), t.dtype) for t in (first, second)]
    return places[0] == places[1] or None


def _refuse(quantized_for: str, given: str) -> None:
    raise ValueError(
        f"w must have the transform that x was quantized for ({quantized_for}), got {given}: "
        "call quantize_activations with this weight"
    )
