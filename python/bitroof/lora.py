"""Low-rank adapters, added to a product by torch's own dense ones.

However many there are, they are stacked into one: x is read once, and y is rewritten once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from bitroof import ops
from bitroof.activations import activate
from bitroof.layout import DEFAULT_SCRATCH_LIMIT, FLOAT_DTYPES
from bitroof.weight import Weight

Adapter = tuple[Tensor, Tensor, float | Tensor]  # down [r, K], up [N, r], strength

_FEWEST_SLAB_ROWS = 16


def check_adapters(lora: object, w: Weight) -> list[Adapter]:
    if lora is None or lora == ():
        return []
    if not isinstance(lora, tuple | list):
        raise TypeError(f"lora must be a list of (down, up, strength), got {type(lora).__name__}")
    (n, k), device = w.shape, w.device
    for index, adapter in enumerate(lora):
        if not isinstance(adapter, tuple | list) or len(adapter) != 3:
            is_list = isinstance(adapter, tuple | list)
            found = f"{len(adapter)} items" if is_list else type(adapter).__name__
            raise TypeError(f"lora[{index}] must be (down, up, strength), got {found}")
        down, up, strength = adapter
        _check_factor(index, "down", down, device)
        _check_factor(index, "up", up, device)
        if down.ndim != 2 or down.shape[1] != k or up.shape != (n, down.shape[0]):
            raise ValueError(
                f"lora[{index}] must have down [r, {k}] and up [{n}, r], "
                f"got {list(down.shape)} and {list(up.shape)}"
            )
        _check_strength(index, strength, device)
    return list(lora)


def _check_factor(index: int, name: str, factor: Tensor, device: torch.device) -> None:
    if not isinstance(factor, Tensor):
        ops.require_tensor(f"lora[{index}]'s {name}", factor)
    if factor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"lora[{index}]'s {name} must be float32, float16 or bfloat16, got {factor.dtype}"
        )
    if factor.device != device:
        raise ValueError(
            f"lora[{index}]'s {name} must be on the weight's device, {device}, got {factor.device}"
        )


def _check_strength(index: int, strength: object, device: torch.device) -> None:
    if isinstance(strength, Tensor):
        if strength.ndim != 0 or not (strength.is_cpu or strength.device == device):
            raise ValueError(
                f"lora[{index}]'s strength must be a number, or a 0-D tensor on {device}, "
                f"got shape {list(strength.shape)} on {strength.device}"
            )
    elif not isinstance(strength, int | float):
        raise TypeError(f"lora[{index}]'s strength must be a number, got {strength!r}")
    elif not torch.compiler.is_compiling() and not math.isfinite(strength):
        raise ValueError(f"lora[{index}]'s strength must be finite, got {strength}")


def require_gradient(adapters: Sequence[Adapter]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(part, Tensor) and part.requires_grad for adapter in adapters for part in adapter
    )


def _stack(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _dtypes(y: Tensor, x: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Of the down and the up product. bfloat16 must not pass through float16."""
    if x.is_cpu:  # most have no 16-bit arithmetic, and torch is then ten times slower
        return torch.float32, torch.float32
    return x.dtype, y.dtype if y.dtype == x.dtype else torch.float32


def added(y: Tensor, x: Tensor, input_act: int, adapters: Sequence[Adapter]) -> Tensor:
    """y plus the adapters' terms, in a form that can be differentiated and traced."""
    down_dtype, dtype = _dtypes(y, x)
    down = _stack([(down * strength).to(down_dtype) for down, _, strength in adapters], 0)
    up = _stack([up.to(dtype) for _, up, _ in adapters], 1)
    hidden = linear(activate(x.to(down_dtype), input_act), down).to(dtype)
    sums = torch.addmm(_as_matrix(y).to(dtype), _as_matrix(hidden), up.T)
    return sums.to(y.dtype).view(y.shape)


def _as_matrix(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 2 else rows[None].flatten(0, -2)


def _scaled_downs(adapters: Sequence[Adapter]) -> tuple[Tensor, float]:
    """The stacked down matrices, and a factor that is left for the up product to apply."""
    downs = [down for down, _, _ in adapters]
    strengths = [strength for _, _, strength in adapters if not isinstance(strength, Tensor)]
    if len(strengths) < len(adapters):
        return _stack([down * strength for down, _, strength in adapters], 0), 1
    largest = max(strengths, key=abs)
    stacked = _stack(downs, 0)
    if any(strength != largest for strength in strengths):
        # On a GPU three of these take half the time of one _foreach_mul_, which has few blocks.
        parts = stacked.split_with_sizes([down.shape[0] for down in downs])
        for part, strength in zip(parts, strengths, strict=True):
            if strength != largest:
                part.mul_(strength / largest)
    return stacked, largest


def add_in_place(
    y: Tensor, x: Tensor, input_act: int, adapters: Sequence[Adapter], scratch_limit: int | None
) -> None:
    """As `added`, for eager calls without gradients, in slabs of rows that fit the limit."""
    adapters = [adapter for adapter in adapters if isinstance(adapter[2], Tensor) or adapter[2]]
    if not adapters or y.numel() == 0:
        return
    down_dtype, dtype = _dtypes(y, x)
    down, factor = _scaled_downs(adapters)
    down, up = down.to(down_dtype), _stack([up for _, up, _ in adapters], 1).to(dtype)
    (rank, k), n = down.shape, len(up)
    outputs, inputs = y.view(-1, n), x.reshape(-1, x.shape[-1])

    # GELU holds one row of K values, and SwiGLU two: their numbers are 1 and 2.
    row_bytes = (input_act * k + rank) * down_dtype.itemsize + 4 * rank
    row_bytes += 4 * x.shape[-1] if down_dtype != x.dtype else 0
    row_bytes += 12 * n if dtype != y.dtype else 0
    limit = DEFAULT_SCRATCH_LIMIT if scratch_limit is None else scratch_limit
    rows = max((limit - down.nbytes - up.nbytes) // max(row_bytes, 1), _FEWEST_SLAB_ROWS)
    whole = rows >= len(inputs)
    slabs = (
        [(outputs, inputs)] if whole else zip(outputs.split(rows), inputs.split(rows), strict=True)
    )
    for y_slab, x_slab in slabs:
        hidden = linear(activate(x_slab.to(down_dtype), input_act), down)
        if dtype == y.dtype:
            y_slab.addmm_(hidden.to(dtype), up.T, alpha=factor)
        else:
            y_slab.add_(linear(hidden.float(), up), alpha=factor)
