"""The two halves of a weight: the numbers that describe it, and the tensors that hold it."""

from __future__ import annotations

import array
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from operator import index
from typing import NamedTuple

import torch
from torch import Tensor

from bitroof import tiles

# bitroof_code_type and bitroof_rotation of bitroof.h.
SIGNED, UNSIGNED, E4M3, E5M2, TABLE = range(1, 6)
NO_ROTATION, CONVROT, HADAMARD = range(3)

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

DEFAULT_SCRATCH_LIMIT = 64 << 20
ALIGNMENT = 16  # bytes, as the tuned kernels load them

# How many weights are held as floats at once, wherever a weight is expanded or quantized.
SLAB_ELEMENTS = 1 << 21


@dataclasses.dataclass(frozen=True)
class Layout:
    """The scalar fields of bitroof_weight. A group size of 0 spans its dimension.

    `order` is its `layout`. Only the operators take orders other than rows, and then `codes` is any
    contiguous tensor of integers, and scales and shifts are [groups, N].
    """

    n: int
    k: int
    bits: int
    code_type: int
    group_rows: int = 0
    group_cols: int = 0
    shift_is_zero_point: int = 0
    coarse_rows: int = 0
    coarse_cols: int = 0
    rotation: int = NO_ROTATION
    block: int = 0
    order: int = tiles.ROWS

    @property
    def text(self) -> str:
        return layout_text(*(getattr(self, field.name) for field in dataclasses.fields(self)))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Layout:
        return Layout(*map(int, text.split()))


def layout_text(
    n: int,
    k: int,
    bits: int,
    code_type: int,
    group_rows: int = 0,
    group_cols: int = 0,
    shift_is_zero_point: int = 0,
    coarse_rows: int = 0,
    coarse_cols: int = 0,
    rotation: int = NO_ROTATION,
    block: int = 0,
    order: int = tiles.ROWS,
) -> str:
    """The operators' `layout`: one string crosses the dispatcher faster than a dozen ints."""
    # index() makes a tracer fix the numbers that it holds as symbols.
    text = (
        f"{index(n)} {index(k)} {index(bits)} {code_type} {group_rows} {index(group_cols)} "
        f"{shift_is_zero_point} {coarse_rows} {coarse_cols} {rotation} {index(block)}"
    )
    return text if order == tiles.ROWS else f"{text} {order}"


class Tensors(NamedTuple):
    """In the order that the operators take them. Scales and shifts are 2-D."""

    codes: Tensor
    scale: Tensor
    shift: Tensor | None = None
    table: Tensor | None = None
    gather: Tensor | None = None
    column_scale: Tensor | None = None
    coarse_scale: Tensor | None = None
    coarse_shift: Tensor | None = None


# How many of an operator's arguments stand for the weight: its layout and its tensors.
WEIGHT_ARGUMENTS = 1 + len(Tensors._fields)


def transform_digest(tensors: Tensors) -> str | None:
    """Equal for equal gathers and column scales, so that calls need not read them to compare them.

    None if there are none, or they have no data.
    """
    parts = [part for part in (tensors.gather, tensors.column_scale) if part is not None]
    if not parts or parts[0].is_meta:
        return None
    values = torch.cat([part.detach().cpu().double() for part in parts])
    return hashlib.sha256(array.array("d", values.tolist())).hexdigest()


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def row_bytes(k: int, bits: int) -> int:
    """For a new row of codes: padded to the alignment, if that adds an eighth at most."""
    needed = ceil_div(k * bits, 8)
    padding = -needed % ALIGNMENT
    return needed + padding if 8 * padding <= needed else needed


def largest_hadamard_block(k: int) -> int:
    return min(k & -k, 1 << 16)  # BITROOF_MAX_HADAMARD_BLOCK


def slab_rows(k: int, elements: int = SLAB_ELEMENTS, unit: int = 8) -> int:
    """A multiple of `unit`. With 8, every slab of a flat bit stream starts on a byte."""
    return max(elements // k // unit, 1) * unit


def row_slabs(
    layout: Layout, tensors: Tensors, elements: int = SLAB_ELEMENTS
) -> Iterator[tuple[slice, Layout, Tensors]]:
    """Cuts a weight into weights in rows, of about `elements` codes each."""
    in_rows = layout.order == tiles.ROWS
    step = slab_rows(layout.k, elements, 8 if in_rows else tiles.MARLIN_TILE_ROWS)
    for start in range(0, layout.n, step):
        rows = slice(start, min(start + step, layout.n))
        yield rows, *(_take_rows if in_rows else _copy_rows)(layout, tensors, rows)


def _copy_rows(layout: Layout, tensors: Tensors, rows: slice) -> tuple[Layout, Tensors]:
    count = rows.stop - rows.start

    def take(grid: Tensor) -> Tensor:
        if grid.shape[1] == 1:
            return grid.T.expand(count, -1)
        return tiles.factors_in_rows(layout.order, grid, rows)

    slab = tensors._replace(
        codes=tiles.codes_in_rows(
            layout.order, tensors.codes, layout.n, layout.k, layout.bits, rows
        ),
        scale=take(tensors.scale),
        shift=None if tensors.shift is None else take(tensors.shift),
    )
    return dataclasses.replace(layout, n=count, group_rows=1, order=tiles.ROWS), slab


def _take_rows(layout: Layout, tensors: Tensors, rows: slice) -> tuple[Layout, Tensors]:
    def take(grid: Tensor, group_rows: int) -> Tensor:
        if grid.numel() == 1:
            return grid.expand(rows.stop - rows.start, 1) if grid is tensors.scale else grid
        if group_rows == 1:
            return grid[rows]
        groups = torch.arange(rows.start, rows.stop, device=grid.device) // (group_rows or layout.n)
        return as_integers(grid)[groups].view(grid.dtype)

    def take_optional(grid: Tensor | None, group_rows: int) -> Tensor | None:
        return None if grid is None else take(grid, group_rows)

    row_bits = layout.k * layout.bits
    stream = slice(rows.start * row_bits // 8, ceil_div(rows.stop * row_bits, 8))
    slab = tensors._replace(
        codes=tensors.codes[stream if tensors.codes.ndim == 1 else rows],
        scale=take(tensors.scale, layout.group_rows),
        shift=take_optional(tensors.shift, layout.group_rows),
        coarse_scale=take_optional(tensors.coarse_scale, layout.coarse_rows),
        coarse_shift=take_optional(tensors.coarse_shift, layout.coarse_rows),
    )
    return dataclasses.replace(layout, n=rows.stop - rows.start, group_rows=1, coarse_rows=1), slab


def as_integers(tensor: Tensor) -> Tensor:
    """The same bytes in a dtype that every operation supports and no `.half()` converts."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
