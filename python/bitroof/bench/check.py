"""Compares every element of a result with an f32 product."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bitroof.activations import ACTIVATIONS
from bitroof.portable import quantize_rows
from bitroof.weight import Weight

SLAB_ELEMENTS = 1 << 24
# The transformed input, the decoded weight and the output may each be rounded once.
OWN_ROUNDINGS = 6
# Above this, rounding the operands to f16 is a twentieth of what is allowed, and ten times faster.
COARSE_TOLERANCE = 0.04


def worst_error(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    rotate: Callable[[Tensor], Tensor] | None = None,
    allowed: float = 0,
) -> float:
    """The largest error of y against rotate(x) · weightᵀ; infinite for a NaN or a wrong shape.

    An error is relative to the element's magnitude plus its typical one, ‖x‖‖w‖/√K, so that
    elements which cancel to nearly zero are held to the same standard as the others.
    """
    n, k = weight.shape
    if y.shape != (len(x), n):
        return math.inf
    typical = torch.linalg.vector_norm(weight, dim=1) / math.sqrt(k)
    halved = weight.half() if y.is_cuda and allowed >= COARSE_TOLERANCE else None
    worst = torch.zeros((), device=y.device)
    rows = max(1, SLAB_ELEMENTS // max(n, k))
    for x_slab, y_slab in zip(x.split(rows), y.split(rows), strict=True):
        exact_x = rotate(x_slab.float()) if rotate else x_slab.float()
        if halved is None:
            expected = exact_x @ weight.T
        else:
            expected = torch.mm(exact_x.half(), halved.T, out_dtype=torch.float32)
        size = expected.abs() + torch.linalg.vector_norm(exact_x, dim=1, keepdim=True) * typical
        error = (y_slab - expected).abs() / size.clamp_min(torch.finfo(size.dtype).tiny)
        worst = torch.maximum(worst, error.max())
    return _as_number(worst)


def quantizer_error(codes: Tensor, scale: Tensor, rows: Tensor, activations: str) -> float:
    """How much further any value is from f32 `rows` than torch operations put it, in codes."""
    best, best_scale = quantize_rows(rows, ACTIVATIONS[activations])
    excess = (codes.float() * scale - rows).abs_() - (best.float() * best_scale - rows).abs_()
    return _as_number((excess / best_scale).max())


def quantizer_tolerance(activations: str) -> float:
    """An orbit boundary is halfway between two centroids, and not between their surrogates."""
    return 1.01 if activations.startswith("orbit") else 0.01


def sum_error(activations: str, weight: Weight) -> float:
    """A GPU keeps about 13 bits of a sum of FP8 products, and may scale groups of codes in f16."""
    is_grouped = activations != "float" and weight.tensors.scale.shape[1] > 1
    return 0.005 if weight.device.type == "cuda" and (activations == "fp8" or is_grouped) else 0


def _as_number(worst: Tensor) -> float:
    return math.inf if worst.isnan() else worst.item()


def tolerance(dtype: torch.dtype, roundings: float) -> float:
    """Room for some roundings to `dtype`, and at least for the order of an f32 sum."""
    return max(roundings * torch.finfo(dtype).eps, 2e-4)
