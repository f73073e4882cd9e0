"""Work that needs the weight as floats, one slab at a time: dequantizing, and input gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.layout import NO_ROTATION, SLAB_ELEMENTS, Layout, Tensors, row_slabs, slab_rows
from bitroof.portable import to_float

# Slabs of a gradient are taller than those of a weight, which is decoded again for each.
_GRADIENT_ELEMENTS = 1 << 22
# A GPU would finish smaller slabs faster than they can be launched.
_GPU_ELEMENTS = 1 << 23
_TENSOR_CORE_ELEMENTS = 1 << 25


def _to_model_basis(rows: Tensor, layout: Layout, tensors: Tensors) -> Tensor:
    """Applies the transpose of the input transform. Both rotations are symmetric."""
    if layout.rotation != NO_ROTATION:
        rows = ops.transform(rows, None, None, layout.rotation, layout.block)
    if tensors.column_scale is not None:
        rows = rows.mul_(to_float(tensors.column_scale))
    if tensors.gather is not None:
        sources = tensors.gather.clamp(0, layout.k - 1).long().expand_as(rows)
        rows = torch.zeros_like(rows).scatter_(1, sources, rows)
    return rows


def dequantize(layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    out = torch.empty(layout.n, layout.k, dtype=dtype, device=tensors.codes.device)
    if not out.is_meta:
        elements = _GPU_ELEMENTS if out.is_cuda else SLAB_ELEMENTS
        for rows, slab_layout, slab in row_slabs(layout, tensors, elements):
            stored = ops.call(ops.dequantize, slab_layout.text, *slab)
            out[rows] = _to_model_basis(stored, layout, tensors)
    return out


def _multiply_on_tensor_cores(grad: Tensor, layout: Layout, tensors: Tensors) -> Tensor:
    """Rounds W to grad's dtype, as a dense layer would hold it."""
    if layout.n * layout.k <= _TENSOR_CORE_ELEMENTS:
        return grad @ dequantize(layout, tensors, grad.dtype)
    sums = grad.new_zeros(len(grad), layout.k, dtype=torch.float32)
    for rows, slab_layout, slab in row_slabs(layout, tensors, _TENSOR_CORE_ELEMENTS):
        dense = dequantize(slab_layout, slab, grad.dtype)
        torch.addmm(sums, grad[:, rows], dense, out_dtype=torch.float32, out=sums)
    return sums.to(grad.dtype)


def input_gradient(grad: Tensor, text: str, *parts: Any) -> Tensor:
    """grad @ W, summed in float32."""
    layout, tensors = Layout.parse(text), Tensors(*parts)
    shape = (*grad.shape[:-1], layout.k)
    inputs = grad.reshape(grad.shape[:-1].numel(), layout.n)
    if grad.is_cuda and grad.dtype != torch.float32:
        with torch.autocast("cuda", enabled=False):
            return _multiply_on_tensor_cores(inputs, layout, tensors).view(shape)
    out = grad.new_empty(shape)
    outputs = out.view(-1, layout.k)
    step = slab_rows(max(layout.k, min(layout.n, slab_rows(layout.k))), _GRADIENT_ELEMENTS)
    for grad_slab, out_slab in zip(inputs.split(step), outputs.split(step), strict=True):
        sums = torch.zeros_like(out_slab, dtype=torch.float32)
        for rows, slab_layout, slab in row_slabs(layout, tensors):
            sums.addmm_(grad_slab[:, rows].float(), ops.dequantize(slab_layout.text, *slab))
        out_slab.copy_(_to_model_basis(sums, layout, tensors))
    return out
