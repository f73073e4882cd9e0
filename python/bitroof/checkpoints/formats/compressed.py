"""compressed-tensors: packed integers, and int8 or FP8 bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bitroof.checkpoints.formats.block_fp8 import block_shape
from bitroof.checkpoints.layer import Layer, unsupported
from bitroof.checkpoints.relayout import (
    build_rows,
    group_order,
    group_size,
    reorder,
    zero_point_weight,
)
from bitroof.layout import ceil_div
from bitroof.packing import unpack
from bitroof.weight import Weight

_PACKED, _SCALE, _ZEROS, _ORDER = (
    f"weight_{part}" for part in ("packed", "scale", "zero_point", "g_idx")
)
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_BYTES = (torch.int8, torch.float8_e4m3fn)


class Compressed(Layer):
    markers = (_PACKED,)
    parts = (_PACKED, "weight", _SCALE, _ZEROS, _ORDER, "weight_shape")
    methods = ("compressed-tensors",)

    @property
    def label(self) -> str:
        return f"compressed-tensors {self.source.config.get('format', 'pack-quantized')!s:.40}"

    def read(self, n: int, k: int) -> Weight:
        config = self.config()
        if config.get("transform_config"):
            raise unsupported("compressed-tensors with a transform_config")
        packed = self.has(_PACKED)
        known = config.get("format", _FORMATS[0]) in (*_FORMATS, "mixed-precision")
        if not known or (packed and self.dtype(_PACKED) != torch.int32):
            raise unsupported(self.label)
        return self._read_packed(n, k) if packed else self._read_bytes(n, k)

    def _stated(self, key: str) -> list[Any]:
        """What any group of the config says. A layer's shapes then show which group is its own."""
        groups = self.source.config.get("config_groups")
        schemes = groups.values() if isinstance(groups, dict) else ()
        weights = [scheme.get("weights") for scheme in schemes if isinstance(scheme, dict)]
        return [w[key] for w in weights if isinstance(w, dict) and w.get(key) is not None]

    def _groups(self, n: int, k: int) -> tuple[Tensor, int, Tensor | None]:
        """The scales, the size of their groups, and the order that makes those contiguous."""
        shape = self.shape(_SCALE)
        groups = shape[1] if len(shape) == 2 else 1
        size = group_size(k, groups, self._stated("group_size"), self.prefix + _SCALE)
        order = None
        if self.has(_ORDER):
            indices = self.take(_ORDER, [torch.int32, torch.int64], (k,))
            if not (indices == -1).any():
                order = group_order(indices, size, self.prefix + _ORDER)
        scale = self.row_scale(_SCALE, n).expand(n) if groups == 1 else self.grid(_SCALE, n, groups)
        return scale.view(n, groups), size, order

    def _read_packed(self, n: int, k: int) -> Weight:
        if self.has("weight_shape"):
            stated = self.take("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
            if stated != [n, k]:
                raise ValueError(f"{self.prefix}weight_shape must be {[n, k]}, got {stated}")
        shape, stated = self.shape(_PACKED), self._stated("num_bits") or list(range(1, 9))
        widths = [b for b in range(1, 9) if b in stated and shape == (n, ceil_div(k * b, 32))]
        if len(widths) != 1:
            raise ValueError(
                f"{self.prefix}{_PACKED} must have shape [{n}, ceil({k} * num_bits / 32)] for "
                f"exactly one num_bits of {stated}, got {list(shape)}"
            )
        (bits,) = widths
        scale, size, order = self._groups(n, k)
        stored = codes = self.take(_PACKED, [torch.int32]).view(torch.uint8)
        if order is not None:
            codes = build_rows(n, k, bits, lambda rows: reorder(stored[rows], bits, order))
        zeros: Tensor | int = 1 << (bits - 1)
        if self.has(_ZEROS) or set(map(bool, self._stated("symmetric"))) == {False}:
            words = self.take(_ZEROS, [torch.int32], (ceil_div(n * bits, 32), scale.shape[1]))
            columns = words.T.flatten().view(torch.uint8).view(scale.shape[1], -1)
            zeros = unpack(columns, bits, n).T
        return zero_point_weight(codes, scale, zeros, bits, k, size, order)

    def _read_bytes(self, n: int, k: int) -> Weight:
        codes = self.matrix("weight", _BYTES, n, k)
        wrap = Weight.int8 if codes.dtype == torch.int8 else Weight.fp8
        for stated in self._stated("block_structure"):
            rows, columns = block_shape(stated, "block_structure")
            grid = ceil_div(n, rows), ceil_div(k, columns)
            if self.shape(_SCALE) == grid:
                scale, block = self.grid(_SCALE, *grid), (rows, columns)
                break
        else:
            scale, size, order = self._groups(n, k)
            if order is not None:
                raise unsupported(f"{self.label} with actorder")
            block = (1, size)
        zeros = None
        if self.has(_ZEROS):
            stored = self.take(_ZEROS, _BYTES, self.shape(_SCALE))
            if stored.view(torch.uint8).any():
                zeros = stored.view(-1, scale.shape[1])
        return wrap(codes, scale.contiguous(), block=block, zero_point=zeros)
