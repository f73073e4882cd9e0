"""The operators in plain torch operations, for devices without kernels of their own.

All arithmetic is float32, on slabs of x and of the weight. No FP8 or float64 operation is used,
since MPS has none.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.layout import (
    CONVROT,
    E4M3,
    E5M2,
    NO_ROTATION,
    SIGNED,
    UNSIGNED,
    Layout,
    Tensors,
    row_slabs,
    slab_rows,
)
from bitroof.packing import unpack

_DEFAULT_SCRATCH_LIMIT = 64 << 20
# Room for the float32 copies and indices that are alive at once.
_BYTES_PER_ELEMENT = 16


@functools.cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


def to_float(factors: Tensor) -> Tensor:
    if factors.is_floating_point() and factors.element_size() == 1:
        return _look_up(_byte_values(factors.dtype, factors.device), factors.view(torch.uint8))
    return factors.float()


def _code_values(layout: Layout, tensors: Tensors) -> Tensor:
    packed = tensors.codes.view(torch.uint8)
    count = layout.k * (layout.n if packed.ndim == 1 else 1)
    codes = unpack(packed, layout.bits, count).reshape(layout.n, layout.k)
    if layout.code_type == UNSIGNED:
        return codes.float()
    if layout.code_type == SIGNED:
        sign = 1 << (layout.bits - 1)
        return (codes ^ sign).float().sub_(sign)
    if tensors.table is not None:
        return _look_up(tensors.table.float(), codes)
    dtype = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}[layout.code_type]
    return _look_up(_byte_values(dtype, codes.device), codes)


def _spread(grid: Tensor, width: int, step: int, count: int) -> Tensor:
    """For `count` columns `step` apart, the values of a grid whose groups are `width` wide."""
    if grid.shape[1] == 1:
        return grid
    return grid.index_select(1, torch.arange(count, device=grid.device) * step // width)


def _decode_slab(layout: Layout, tensors: Tensors) -> Tensor:
    def factors(fine: Tensor, coarse: Tensor | None) -> Tensor:
        if coarse is None:
            return to_float(fine)
        groups = tensors.scale.shape[1]
        return to_float(fine) * _spread(
            to_float(coarse), layout.coarse_cols, layout.group_cols, groups
        )

    def per_weight(grid: Tensor) -> Tensor:
        return _spread(grid, layout.group_cols, 1, layout.k)

    scale = factors(tensors.scale, tensors.coarse_scale)
    values = _code_values(layout, tensors)
    if tensors.shift is None:
        return values.mul_(per_weight(scale))
    shift = factors(tensors.shift, tensors.coarse_shift)
    if layout.shift_is_zero_point:
        return values.sub_(per_weight(shift)).mul_(per_weight(scale))
    return values.mul_(per_weight(scale)).add_(per_weight(shift))


def dequantize(text: str, *parts: Any) -> Tensor:
    layout, tensors = Layout.parse(text), Tensors(*parts)
    out = torch.empty(layout.n, layout.k, dtype=torch.float32, device=tensors.codes.device)
    for rows, slab_layout, slab in row_slabs(layout, tensors):
        out[rows] = _decode_slab(slab_layout, slab)
    return out


def _butterflies(values: Tensor, rotation: int, block: int) -> Tensor:
    """The order of the additions is that of the formats' own quantizers."""
    radix = 4 if rotation == CONVROT else 2
    stride = 1
    while stride < block:
        runs = values.reshape(-1, radix, stride)
        if rotation == CONVROT:
            total = runs[:, 0] + runs[:, 1] + runs[:, 2] + runs[:, 3]
            values = runs.flip(1).mul_(-2).add_(total[:, None])
        else:
            values = torch.empty_like(runs)
            torch.add(runs[:, 0], runs[:, 1], out=values[:, 0])
            torch.sub(runs[:, 0], runs[:, 1], out=values[:, 1])
        stride *= radix
    return values * (1 / math.sqrt(block))


def transform(
    x: Tensor, gather: Tensor | None, column_scale: Tensor | None, rotation: int, block: int
) -> Tensor:
    values = x.float()
    if gather is not None:
        values = values.index_select(-1, gather.clamp(0, x.shape[-1] - 1))
    if column_scale is not None:
        values = values * to_float(column_scale)
    if rotation != NO_ROTATION:
        values = _butterflies(values, rotation, block).reshape(x.shape)
    return values.to(x.dtype, copy=values is x)


def _slab_sizes(layout: Layout, scratch_limit: int | None) -> tuple[int, int]:
    """Rows of x and of the weight, at least 1 and 8, that each take half of the limit."""
    limit = _DEFAULT_SCRATCH_LIMIT if scratch_limit is None else scratch_limit
    elements = limit // 2 // _BYTES_PER_ELEMENT
    weight_rows = min(slab_rows(layout.k, elements), max(layout.n, 8))
    return max(elements // (layout.k + weight_rows), 1), weight_rows


def plan(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, limit: int | None, *weight: Any
) -> tuple[str, int]:
    ops.check_linear(None, x, bias, out_dtype, limit, *weight)
    layout = Layout.parse(weight[0])
    x_rows, weight_rows = _slab_sizes(layout, limit)
    x_rows = min(x_rows, x.numel() // layout.k)
    elements = x_rows * (layout.k + weight_rows) + weight_rows * layout.k
    return "portable", elements * _BYTES_PER_ELEMENT


def _multiply(
    out: Tensor, x: Tensor, bias: Tensor | None, limit: int | None, text: str, *parts: Any
) -> None:
    if out.numel() == 0:
        return
    layout, tensors = Layout.parse(text), Tensors(*parts)
    x_rows, weight_rows = _slab_sizes(layout, limit)
    steps = (tensors.gather, tensors.column_scale, layout.rotation, layout.block)
    inputs, outputs = x.reshape(-1, layout.k), out.view(-1, layout.n)
    for x_slab, y_slab in zip(inputs.split(x_rows), outputs.split(x_rows), strict=True):
        z = transform(x_slab, *steps).float()
        for rows, slab_layout, slab in row_slabs(layout, tensors, weight_rows * layout.k):
            sums = z.new_empty(len(z), slab_layout.n)
            torch.mm(z, _decode_slab(slab_layout, slab).T, out=sums)  # `out` keeps autocast off
            y_slab[:, rows] = sums if bias is None else sums.add_(bias[rows])


@torch.no_grad()
def linear(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, limit: int | None, *weight: Any
) -> Tensor:
    ops.check_linear(None, x, bias, out_dtype, limit, *weight)
    out = x.new_empty((*x.shape[:-1], Layout.parse(weight[0]).n), dtype=out_dtype)
    _multiply(out, x, bias, limit, *weight)
    return out


@torch.no_grad()
def linear_out(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    limit: int | None,
    *weight: Any,
) -> None:
    ops.check_linear(out, x, bias, out_dtype, limit, *weight)
    if x.is_mps and x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
        x = x.clone()  # with no addresses to compare, the check cannot see an overlap
    _multiply(out, x, bias, limit, *weight)
