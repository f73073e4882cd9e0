"""Work that needs the weight as floats, one slab at a time: dequantizing, and input gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.layout import NO_ROTATION, Layout, Tensors, row_slabs, slab_rows
from bitroof.portable import to_float

# Slabs of a gradient are taller than those of a weight, which is decoded again for each.
_GRADIENT_ELEMENTS = 1 << 22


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
        for rows, slab_layout, slab in row_slabs(layout, tensors):
            stored = ops.call(ops.dequantize, slab_layout.text, *slab)
            out[rows] = _to_model_basis(stored, layout, tensors)
    return out


def input_gradient(grad: Tensor, text: str, *parts: Any) -> Tensor:
    """grad @ W, summed in float32."""
    layout, tensors = Layout.parse(text), Tensors(*parts)
    out = grad.new_empty((*grad.shape[:-1], layout.k))
    outputs = out.view(-1, layout.k)
    inputs = grad.reshape(len(outputs), layout.n)
    step = slab_rows(max(layout.k, min(layout.n, slab_rows(layout.k))), _GRADIENT_ELEMENTS)
    for grad_slab, out_slab in zip(inputs.split(step), outputs.split(step), strict=True):
        sums = torch.zeros_like(out_slab, dtype=torch.float32)
        for rows, slab_layout, slab in row_slabs(layout, tensors):
            sums.addmm_(grad_slab[:, rows].float(), ops.dequantize(slab_layout.text, *slab))
        out_slab.copy_(_to_model_basis(sums, layout, tensors))
    return out
