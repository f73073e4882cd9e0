"""Row and column ranges of a weight: views where the bytes allow it, and never a requantization."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from bitroof.layout import NO_ROTATION, Layout, Tensors, as_integers, ceil_div, slab_rows
from bitroof.packing import pack, unpack


def take(layout: Layout, tensors: Tensors, rows: range, columns: range) -> tuple[Layout, Tensors]:
    """The weight whose dense matrix, in the model's own basis, is this part of the given one's."""
    if not columns:
        raise ValueError(f"a slice must keep a column, got {columns.start}:{columns.stop}")
    if len(columns) < layout.k:
        tensors = _take_transform(layout, tensors, columns)
    fine = _Cut(rows, layout.group_rows), _Cut(columns, layout.group_cols)
    coarse = _Cut(rows, layout.coarse_rows), _Cut(columns, layout.coarse_cols)
    scale = fine[1].apply(fine[0].apply(tensors.scale, 0), 1)
    part = tensors._replace(
        codes=_take_codes(layout, tensors.codes, rows, columns),
        scale=scale,
        shift=_take_optional(tensors.shift, *fine),
        coarse_scale=_take_optional(tensors.coarse_scale, *coarse),
        coarse_shift=_take_optional(tensors.coarse_shift, *coarse),
    )
    return dataclasses.replace(
        layout,
        n=len(rows),
        k=len(columns),
        group_rows=fine[0].new_size,
        group_cols=fine[1].new_size,
        coarse_rows=coarse[0].new_size,
        coarse_cols=coarse[1].new_size,
    ), part


@dataclasses.dataclass(frozen=True)
class _Cut:
    """A range of one dimension, in which `size` neighbours share a factor; 0 means all."""

    kept: range
    size: int

    @property
    def new_size(self) -> int:
        """Groups count from the slice's start, so a start inside a group makes them finer."""
        start, size = self.kept.start, self.size
        if size == 0 or start % size + len(self.kept) <= size:
            return size
        return math.gcd(size, start)

    def apply(self, grid: Tensor, dim: int) -> Tensor:
        if self.size == 0:
            return grid
        start, step = self.kept.start, self.new_size
        if step == self.size:
            return grid.narrow(dim, start // step, ceil_div(len(self.kept), step))
        groups = torch.arange(start, self.kept.stop, step, device=grid.device) // self.size
        return as_integers(grid).index_select(dim, groups).view(grid.dtype)


def _take_optional(grid: Tensor | None, rows: _Cut, columns: _Cut) -> Tensor | None:
    if grid is None or grid.numel() == 1:  # one value may stand for a whole grid
        return grid
    return columns.apply(rows.apply(grid, 0), 1)


def _take_transform(layout: Layout, tensors: Tensors, columns: range) -> Tensors:
    start, stop = columns.start, columns.stop
    if layout.rotation != NO_ROTATION and (start % layout.block or stop % layout.block):
        raise ValueError(
            f"a slice of columns must not cut a rotation block of {layout.block}, "
            f"got {start}:{stop}"
        )
    gather, column_scale = tensors.gather, tensors.column_scale
    if gather is not None:
        gather = gather[start:stop] - start
        if not gather.is_meta and bool(((gather < 0) | (gather >= len(columns))).any()):
            spread = "groups" if layout.rotation == NO_ROTATION else "rotation blocks"
            raise ValueError(
                f"a slice of columns must not cut the weight's {spread}, which gather their "
                f"columns from all over the input, got {start}:{stop}"
            )
    return tensors._replace(
        gather=gather, column_scale=None if column_scale is None else column_scale[start:stop]
    )


def _take_codes(layout: Layout, codes: Tensor, rows: range, columns: range) -> Tensor:
    bits, row_bits = layout.bits, layout.k * layout.bits
    if codes.ndim == 1 and row_bits % 8 == 0:
        codes = codes[: layout.n * row_bits // 8].view(layout.n, row_bits // 8)
    if codes.ndim == 1 or columns.start * bits % 8:
        return _repack(layout, codes.view(torch.uint8), rows, columns)
    end = None if len(columns) == layout.k else ceil_div(columns.stop * bits, 8)  # None: padded
    return codes[rows.start : rows.stop, columns.start * bits // 8 : end]


def _repack(layout: Layout, codes: Tensor, rows: range, columns: range) -> Tensor:
    """For a part that does not start on a byte."""
    k, bits, step = layout.k, layout.bits, slab_rows(layout.k)
    packed = codes.new_empty((len(rows), ceil_div(len(columns) * bits, 8)))
    for first in range(rows.start // 8 * 8, rows.stop, step):  # such rows start on bytes
        last = min(first + step, rows.stop)
        if codes.ndim == 1:
            slab = unpack(codes[first * k * bits // 8 :], bits, (last - first) * k).view(-1, k)
        else:
            slab = unpack(codes[first:last], bits, k)
        skipped = max(rows.start - first, 0)
        kept = slab[skipped:, columns.start : columns.stop]
        packed[first + skipped - rows.start : last - rows.start] = pack(kept, bits)
    return packed
