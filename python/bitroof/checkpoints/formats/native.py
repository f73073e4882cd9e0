"""How bitroof stores a weight. docs/checkpoints.md is the specification, which may only grow."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.checkpoints.formats.comfy import SCALE_DTYPE_KEY
from bitroof.checkpoints.layer import Layer, flag, positive, unsupported
from bitroof.checkpoints.source import DTYPE_NAMES
from bitroof.layout import (
    CONVROT,
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    HADAMARD,
    NO_ROTATION,
    SIGNED,
    TABLE,
    UNSIGNED,
    Layout,
    Tensors,
)
from bitroof.module import stand_in
from bitroof.transforms import Transform
from bitroof.weight import Weight, check_finite

_OPTIONS = "bitroof_quant"
# Spelled out, so that no change to the code's own names and numbers can change a file's.
_TENSORS = (
    "codes",
    "scale",
    "shift",
    "table",
    "gather",
    "column_scale",
    "coarse_scale",
    "coarse_shift",
)
_LAYOUT_FIELDS = 11
_VALUES = {SIGNED: "signed", UNSIGNED: "unsigned", E4M3: "e4m3", E5M2: "e5m2", TABLE: "table"}
_ROTATIONS = {NO_ROTATION: None, CONVROT: "convrot", HADAMARD: "hadamard"}
_KEYS = (
    "shape",
    "bits",
    "values",
    "block",
    "zero_point",
    "coarse_block",
    "rotation",
    "rotation_block",
    "tensors",
    "transposed",
)
_COMFY_FORMATS = {
    SIGNED: ("int8_tensorwise", torch.int8),
    E4M3: ("float8_e4m3fn", torch.float8_e4m3fn),
    E5M2: ("float8_e5m2", torch.float8_e5m2),
}


class Native(Layer):
    markers = (_OPTIONS,)
    parts = (_OPTIONS, *(f"weight_{name}" for name in _TENSORS), "weight")  # a stand-in, if any

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return self.json(_OPTIONS)

    @property
    def label(self) -> str:
        words = (self.options.get(key) for key in ("values", "rotation"))
        return f"bitroof {self.options.get('bits')}-bit {' '.join(map(str, filter(None, words)))}"

    @functools.cached_property
    def transposes_conv1d(self) -> bool:  # type: ignore[override]
        return flag(self.options, "transposed")

    def read(self, n: int, k: int) -> Weight:
        options = self.options
        if unknown := options.keys() - set(_KEYS):
            raise unsupported(f"bitroof with the option {min(unknown)!r}")
        code_type = next((c for c, name in _VALUES.items() if name == options.get("values")), None)
        if code_type is None:
            raise unsupported(self.label)
        if options.get("shape") != [n, k]:
            given = options.get("shape")
            raise ValueError(f"{self.prefix}{_OPTIONS} must give the shape {[n, k]}, got {given}")
        present = [name for name in _TENSORS if self.has(f"weight_{name}")]
        if options.get("tensors") != present:
            stated = options.get("tensors")
            raise ValueError(f"{self.prefix}weight_* must be {stated!r:.200}, got {present}")
        held = {name: self.take(f"weight_{name}", list(DTYPE_NAMES)) for name in present}
        tensors = Tensors(**held)
        rotation = next((c for c, n in _ROTATIONS.items() if n == options.get("rotation")), None)
        if rotation is None:
            raise unsupported(self.label)
        layout = Layout(
            n,
            k,
            positive(options, "bits"),
            code_type,
            *_block(options, "block"),
            int(flag(options, "zero_point")),
            *_block(options, "coarse_block"),
            rotation,
            positive(options, "rotation_block") if rotation != NO_ROTATION else 0,
        )
        return _checked(layout, tensors)


class StateDict(Layer):
    """A bitroof.Linear's own state, as save_pretrained writes it without a BitroofConfig."""

    parts = ("_extra_state", *_TENSORS, "weight")
    transposes_conv1d = True
    label = "bitroof state dict"

    def read(self, n: int, k: int) -> Weight:
        layout = Layout(*self.take("_extra_state", [torch.int64], (_LAYOUT_FIELDS,)).tolist())
        if (layout.n, layout.k) != (n, k):
            given = [layout.n, layout.k]
            raise ValueError(f"{self.prefix}_extra_state must give the shape {[n, k]}, got {given}")
        names = ["codes", "scale", *filter(self.has, _TENSORS[2:])]
        held = {name: self.take(name, list(DTYPE_NAMES)) for name in names}
        return _checked(layout, Tensors(**held))


def _checked(layout: Layout, tensors: Tensors) -> Weight:
    ops.call(ops.check_weight, layout.text, *tensors)
    Transform(gather=tensors.gather)  # which checks that it is a permutation
    check_finite(tensors)
    return Weight(layout.text, tensors, torch.float32)


def _block(options: dict[str, Any], key: str) -> tuple[int, int]:
    sizes = options.get(key, [0, 0])
    if not isinstance(sizes, list) or [type(size) for size in sizes] != [int, int]:
        raise ValueError(f"{key} must be two integers, got {sizes!r:.80}")
    return sizes[0], sizes[1]


def encode(w: Weight, transposed: bool = False) -> dict[str, Tensor]:
    """The tensors to store, by their names within the layer.

    ComfyUI's options cannot say that the dense module holds the transpose of `w`.
    """
    return (None if transposed else _encode_comfy(w)) or encode_native(w, transposed)


def _as_tensor(options: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8, device="cpu")


def _held(w: Weight) -> dict[str, Tensor]:
    return {name: t for name in _TENSORS if (t := getattr(w.tensors, name)) is not None}


def _encode_comfy(w: Weight) -> dict[str, Tensor] | None:
    layout, (codes, scale, *_) = w.layout, w.tensors
    rotations = (NO_ROTATION, CONVROT) if layout.code_type == SIGNED else (NO_ROTATION,)
    if not (
        layout.bits == 8
        and layout.code_type in _COMFY_FORMATS
        and layout.rotation in rotations
        and _held(w).keys() == {"codes", "scale"}
        and scale.dtype in FLOAT_DTYPES
        and (scale.numel() == 1 or (layout.group_rows == 1 and scale.shape[1] == 1))
    ):
        return None
    format, dtype = _COMFY_FORMATS[layout.code_type]
    options: dict[str, Any] = {"format": format}
    if layout.rotation == CONVROT:
        options |= {"convrot": True, "convrot_groupsize": layout.block}
    if layout.code_type != SIGNED:
        # There is no input_scale, and ComfyUI's FP8 product takes no scales for rows.
        options["full_precision_matrix_mult"] = True
    if scale.dtype != torch.float32:
        options[SCALE_DTYPE_KEY] = DTYPE_NAMES[scale.dtype]
    rows = codes if codes.ndim == 2 else codes[: layout.n * layout.k].view(layout.n, layout.k)
    return {
        "weight": rows[:, : layout.k].view(dtype),
        "weight_scale": scale.float().reshape(() if scale.numel() == 1 else (-1, 1)),
        "comfy_quant": _as_tensor(options),
    }


def encode_native(w: Weight, transposed: bool) -> dict[str, Tensor]:
    layout, held = w.layout, _held(w)
    options: dict[str, Any] = {
        "shape": [layout.n, layout.k],
        "bits": layout.bits,
        "values": _VALUES[layout.code_type],
        "block": [layout.group_rows, layout.group_cols],
        "tensors": list(held),
    }
    if transposed:
        options["transposed"] = True
    if layout.shift_is_zero_point:
        options["zero_point"] = True
    if held.keys() & {"coarse_scale", "coarse_shift"}:
        options["coarse_block"] = [layout.coarse_rows, layout.coarse_cols]
    if layout.rotation != NO_ROTATION:
        options |= {"rotation": _ROTATIONS[layout.rotation], "rotation_block": layout.block}
    parts = {f"weight_{name}": tensor for name, tensor in held.items()}
    return {_OPTIONS: _as_tensor(options), "weight": stand_in(), **parts}
