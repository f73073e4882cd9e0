"""The operators in plain torch operations, for devices without kernels of their own.

All arithmetic is float32, on slabs of x and of the weight. No FP8 or float64 operation is used,
since MPS has none.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.activations import FLOAT, FP8, INT8, Steps, activate, empty_quantized
from bitroof.codebooks import lloyd_max, surrogates
from bitroof.layout import (
    CONVROT,
    DEFAULT_SCRATCH_LIMIT,
    E4M3,
    E5M2,
    NO_ROTATION,
    SIGNED,
    UNSIGNED,
    WEIGHT_ARGUMENTS,
    Layout,
    Tensors,
    row_slabs,
    slab_rows,
)
from bitroof.packing import unpack

# Room for the float32 copies and indices that are alive at once.
_BYTES_PER_ELEMENT = 16
_SMALLEST_SCALE = 1e-30
_ORBIT_EPSILON = 1e-10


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


def _e4m3_bytes(values: Tensor) -> Tensor:
    """Rounds to nearest even. Each binade from 2^-6 up has 8 steps, as have the subnormals."""
    magnitude = values.abs().clamp_(max=448)
    binade = (magnitude.view(torch.int32) >> 23).sub_(127).clamp_(min=-6)
    inverse_step = (127 + 3 - binade).mul_(1 << 23).view(torch.float32)
    codes = magnitude.mul_(inverse_step).round_().add_(binade.add_(6).mul_(8))
    return codes.to(torch.uint8).bitwise_or_(values.signbit().to(torch.uint8) << 7)


def _nan_unless_finite(scale: Tensor) -> Tensor:
    return scale + scale * 0


def _nearest_levels(
    rows: Tensor, boundaries: Tensor, levels: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    # Squares of values that bfloat16 holds can overflow or vanish.
    greatest = rows.abs().amax(-1, keepdim=True).clamp_(min=_SMALLEST_SCALE)
    norms = (rows / greatest).square_().sum(-1, keepdim=True).sqrt_().mul_(greatest)
    units = (rows / (norms + epsilon)).nan_to_num_(0).contiguous()
    indices = torch.bucketize(units, boundaries.contiguous(), out_int32=True)
    return _look_up(levels, indices), _nan_unless_finite(norms)


@functools.cache
def _orbit_codebook(k: int, bits: int, device: torch.device) -> tuple[Tensor, Tensor, float]:
    centroids, boundaries = lloyd_max(k, bits)
    levels, scale = surrogates(centroids)
    return boundaries.to(device), levels.to(device), scale


def quantize_rows(rows: Tensor, activations: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of float32 rows that are already transformed."""
    if activations not in (INT8, FP8):
        boundaries, levels, level_scale = _orbit_codebook(rows.shape[-1], activations, rows.device)
        codes, norms = _nearest_levels(rows, boundaries, levels, _ORBIT_EPSILON)
        return codes, norms.mul_(level_scale)
    greatest = rows.abs().amax(-1, keepdim=True)
    scale = greatest.div_(127 if activations == INT8 else 448).clamp_(min=_SMALLEST_SCALE)
    ratios = (rows / scale).nan_to_num_(0)
    if activations == INT8:
        return ratios.round_().to(torch.int8), _nan_unless_finite(scale)
    return _e4m3_bytes(ratios).view(torch.float8_e4m3fn), _nan_unless_finite(scale)


def _prepare(
    x: Tensor, layout: Layout, tensors: Tensors, steps: Steps
) -> tuple[Tensor, Tensor | None]:
    """Rows as they enter the product, and their scales if they are quantized."""
    rows = activate(x.float(), steps.input_act)
    rows = transform(rows, tensors.gather, tensors.column_scale, layout.rotation, layout.block)
    if steps.activations == FLOAT:
        return rows.to(x.dtype), None
    return quantize_rows(rows, steps.activations)


def _quantize_slabs(
    x: Tensor, k: int, activations: int, quantize: Callable[[Tensor], tuple[Tensor, Any]]
) -> tuple[Tensor, Tensor]:
    codes, scale = empty_quantized(x, k, activations)
    if codes.numel() > 0:
        step = slab_rows(k)
        parts = x.reshape(-1, x.shape[-1]), codes.view(torch.uint8).view(-1, k), scale.view(-1, 1)
        for x_slab, codes_slab, scale_slab in zip(*(p.split(step) for p in parts), strict=True):
            new_codes, scale_slab[:] = quantize(x_slab)
            codes_slab[:] = new_codes.view(torch.uint8)
    return codes, scale


def _split_arguments(arguments: tuple[Any, ...]) -> tuple[Layout, Tensors, Steps]:
    text, *parts = arguments[:WEIGHT_ARGUMENTS]
    return Layout.parse(text), Tensors(*parts), Steps(*arguments[WEIGHT_ARGUMENTS:])


@torch.no_grad()
def quantize_activations(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    ops.check_linear(None, x, None, None, None, *rest)
    layout, tensors, steps = _split_arguments(rest)
    return _quantize_slabs(
        x, layout.k, steps.activations, lambda rows: _prepare(rows, layout, tensors, steps)
    )


@torch.no_grad()
def quantize_with_levels(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`rest` is the four arguments of `transform`, then boundaries, levels and epsilon."""

    def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
        return _nearest_levels(transform(rows.float(), *rest[:4]), *rest[4:])

    return _quantize_slabs(x, x.shape[-1], INT8, quantize)


def _slab_sizes(layout: Layout, scratch_limit: int | None) -> tuple[int, int]:
    """Rows of x and of the weight, at least 1 and 8, that each take half of the limit."""
    limit = DEFAULT_SCRATCH_LIMIT if scratch_limit is None else scratch_limit
    elements = limit // 2 // _BYTES_PER_ELEMENT
    weight_rows = min(slab_rows(layout.k, elements), max(layout.n, 8))
    return max(elements // (layout.k + weight_rows), 1), weight_rows


def plan(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, limit: int | None, *weight: Any
) -> tuple[str, int]:
    ops.check_linear(None, x, bias, out_dtype, limit, *weight)
    layout = Layout.parse(weight[0])
    x_rows, weight_rows = _slab_sizes(layout, limit)
    x_rows = min(x_rows, x.shape[:-1].numel())
    elements = x_rows * (layout.k + weight_rows) + weight_rows * layout.k
    return "portable", elements * _BYTES_PER_ELEMENT


def with_rounded_table(tensors: Tensors) -> Tensors:
    """As integer activations meet a table."""
    if tensors.table is None or tensors.table.dtype == torch.int8:
        return tensors
    table = tensors.table.float()
    step = table.abs().max().div_(127).clamp_(min=_SMALLEST_SCALE)
    return tensors._replace(table=(table / step).round_().mul_(step))


def _multiply(out: Tensor, x: Tensor, bias: Tensor | None, limit: int | None, *rest: Any) -> None:
    if out.numel() == 0:
        return
    layout, tensors, steps = _split_arguments(rest)
    if x.dtype == torch.int8 or steps.activations not in (FLOAT, FP8):
        tensors = with_rounded_table(tensors)
    x_rows, weight_rows = _slab_sizes(layout, limit)
    inputs, outputs = x.reshape(-1, x.shape[-1]), out.view(-1, layout.n)
    x_scale = None if steps.x_scale is None else steps.x_scale.reshape(-1, 1)
    for start in range(0, len(inputs), x_rows):
        taken = slice(start, start + x_rows)
        if x_scale is None:
            z, scale = _prepare(inputs[taken], layout, tensors, steps)
        else:
            z, scale = inputs[taken], x_scale[taken]
        z = to_float(z)
        for rows, slab_layout, slab in row_slabs(layout, tensors, weight_rows * layout.k):
            sums = z.new_empty(len(z), slab_layout.n)
            torch.mm(z, _decode_slab(slab_layout, slab).T, out=sums)  # `out` keeps autocast off
            if scale is not None:
                sums.mul_(scale)
            outputs[taken, rows] = sums if bias is None else sums.add_(bias[rows])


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
