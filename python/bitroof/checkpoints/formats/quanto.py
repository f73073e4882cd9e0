"""optimum-quanto's state dicts."""

from __future__ import annotations

import base64
from typing import Any

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer
from bitroof.checkpoints.locate import parse_object
from bitroof.checkpoints.relayout import build_rows
from bitroof.layout import FLOAT_DTYPES, ceil_div
from bitroof.packing import pack
from bitroof.weight import Weight

_BYTES, _PLANES = "weight._data", "weight._data._data"
_SCALE, _SHIFT = "weight._scale", "weight._shift"
_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


class Quanto(Layer):
    markers = (_BYTES, _PLANES)
    parts = (_BYTES, _PLANES, _SCALE, _SHIFT)

    @property
    def label(self) -> str:
        if self.has(_PLANES):
            return f"quanto qint{self._bits()}"
        return f"quanto q{str(self.dtype(_BYTES)).removeprefix('torch.')}"

    def read(self, n: int, k: int) -> Weight:
        if self.has(_PLANES):
            return self._read_planes(n, k)
        codes, scale = self.matrix(_BYTES, _TYPES, n, k), self.row_scale(_SCALE, n)
        if codes.dtype == torch.int8:
            return Weight.int8(codes, scale)
        if codes.dtype != torch.float8_e4m3fnuz:
            return Weight.fp8(codes, scale)
        # Tables are finite, so the one NaN, which quanto never writes, reads as zero.
        table = torch.arange(256).to(torch.uint8).view(codes.dtype).float().nan_to_num(0)
        return Weight.codebook(codes.view(torch.uint8), scale, table, bits=8, shape=(n, k))

    def _bits(self) -> int:
        """The shapes tell, but for a layer of one or two groups, where the map must."""
        groups, stored = torch.Size(self.shape(_SCALE)).numel(), self.shape(_PLANES)[:1]
        widths = [bits for bits in (4, 2) if stored == (ceil_div(groups * bits, 8),)]
        if not widths:
            raise ValueError(
                f"{self.prefix}{_PLANES} must have a row for every 2 or 4 of the {groups} values "
                f"of {self.prefix}{_SCALE}, got shape {list(self.shape(_PLANES))}"
            )
        if len(widths) == 1 or groups == 1:
            return widths[0]
        known = [(name, entry) for name, entry in self._map().items() if isinstance(entry, dict)]
        for name, entry in sorted(known, key=lambda pair: -len(pair[0])):
            qtype = str(entry.get("weights"))
            if f".{self.prefix}".endswith(f".{name}.") and qtype in ("qint2", "qint4"):
                return int(qtype[-1])
        raise ValueError(f"{self.name} may be qint2 or qint4, and no quantization map says which")

    def _map(self) -> dict[str, Any]:
        metadata, stem = self.source.metadata, self.source.files[0].stem
        if text := metadata.get("quantization_map_base64"):
            return parse_object(base64.b64decode(text), "quantization_map_base64")
        names = (f"{stem}_map.json", "quanto_qmap.json", "quantization_map.json")
        return next(filter(None, map(self.source.beside, names)), {})

    def _read_planes(self, n: int, k: int) -> Weight:
        bits, shape = self._bits(), self.shape(_PLANES)
        size = shape[-1]
        if len(shape) != 2 or size == 0 or k % size:
            raise ValueError(
                f"{self.prefix}{_PLANES} must have rows that divide K = {k}, got {list(shape)}"
            )
        per_row = k // size
        planes = self.take(_PLANES, [torch.uint8])
        scale = self.grid(_SCALE, n * per_row, 1).view(n, per_row)
        shapes = (n * per_row, 1), (n * per_row,)
        shift = self.take(_SHIFT, [*FLOAT_DTYPES, torch.uint8, torch.int8], *shapes).view_as(scale)

        def make(rows: slice) -> Tensor:
            # Group r lies in field r // len(planes) of row r % len(planes).
            start, stop = rows.start * per_row, rows.stop * per_row
            pieces = [
                planes[max(start - first, 0) : max(stop - first, 0)] >> field * bits
                for field, first in enumerate(range(0, stop, len(planes)))
            ]
            return pack(torch.cat(pieces).bitwise_and_((1 << bits) - 1).view(-1, k), bits)

        return Weight.affine(
            build_rows(n, k, bits, make),
            scale,
            -shift if shift.is_floating_point() else None,
            zero_point=None if shift.is_floating_point() else shift,
            bits=bits,
            shape=(n, k),
            group_size=size,
        )
