"""Low-rank adapters: y += (x @ down.T) @ up.T, with any number of them stacked into one.

The first product is torch's. So is the second, unless the layer's kernel can take it on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from bitroof import ops
from bitroof.activations import activate
from bitroof.layout import DEFAULT_SCRATCH_LIMIT, FLOAT_DTYPES
from bitroof.weight import Weight

Adapter = tuple[Tensor, Tensor, float | Tensor]  # down [r, K], up [N, r], strength

_LISTS, _NUMBERS = (tuple, list), (int, float)  # a union is made anew on each call
_FEWEST_SLAB_ROWS = 16
# With less than this left beside the whole of `hidden`, the adapters follow the product in slabs.
_ROOM_FOR_THE_PRODUCT = 16 << 20


def check_adapters(lora: object, w: Weight) -> list[Adapter]:
    if lora is None or lora == ():
        return []
    if not isinstance(lora, _LISTS):
        raise TypeError(f"lora must be a list of (down, up, strength), got {type(lora).__name__}")
    (n, k), device = w.shape, w.device
    for index, adapter in enumerate(lora):
        if not isinstance(adapter, _LISTS) or len(adapter) != 3:
            is_list = isinstance(adapter, _LISTS)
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
    elif not isinstance(strength, _NUMBERS):
        raise TypeError(f"lora[{index}]'s strength must be a number, got {strength!r}")
    elif not torch.compiler.is_compiling() and not math.isfinite(strength):
        raise ValueError(f"lora[{index}]'s strength must be finite, got {strength}")


def require_gradient(adapters: Sequence[Adapter]) -> bool:
    return torch.is_grad_enabled() and any(
        down.requires_grad or up.requires_grad or getattr(strength, "requires_grad", False)
        for down, up, strength in adapters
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


@functools.lru_cache(maxsize=256)
def _make_row_ratios(
    ranks: tuple[int, ...], ratios: tuple[float, ...], device: torch.device, stream: int
) -> Tensor:
    """Filled on the device, as a copy would synchronize; so it is valid only on its `stream`."""
    return torch.cat(
        [
            torch.full((rank, 1), ratio, dtype=torch.float32, device=device)
            for rank, ratio in zip(ranks, ratios, strict=True)
        ]
    )


def _row_ratios(ranks: tuple[int, ...], ratios: tuple[float, ...], device: torch.device) -> Tensor:
    """Each adapter's ratio, for each of its rows. Making them anew would slow the host."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return _make_row_ratios.__wrapped__(ranks, ratios, device, 0)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    return _make_row_ratios(ranks, ratios, device, stream)


def _scaled_downs(adapters: Sequence[Adapter]) -> tuple[Tensor, float]:
    """The stacked down matrices, and a factor that is left for their product to apply."""
    downs = [down for down, _, _ in adapters]
    strengths = [strength for _, _, strength in adapters if not isinstance(strength, Tensor)]
    if len(strengths) < len(adapters):
        return _stack([down * strength for down, _, strength in adapters], 0), 1
    largest = max(strengths, key=abs)
    stacked = _stack(downs, 0)
    if any(strength != largest for strength in strengths):
        ranks = tuple([down.shape[0] for down in downs])
        ratios = tuple([strength / largest for strength in strengths])
        stacked.mul_(_row_ratios(ranks, ratios, stacked.device))
    return stacked, largest


def _padded(adapters: Sequence[Adapter]) -> Sequence[Adapter]:
    """Tensor cores need the rows of `hidden` and `up` to start on 16 bytes."""
    down, up, strength = adapters[0]
    missing = -sum([down.shape[0] for down, _, _ in adapters]) % 8
    if missing == 0 or not down.is_cuda:
        return adapters
    padding = down.new_zeros(missing, down.shape[1]), up.new_zeros(up.shape[0], missing), strength
    return [*adapters, padding]


class _Stacked:
    """All the adapters as one, for eager calls without gradients. x has been checked."""

    def __init__(
        self, adapters: Sequence[Adapter], x: Tensor, input_act: int, y: Tensor, limit: int | None
    ) -> None:
        down_dtype, self.dtype = _dtypes(y, x)
        down, self.factor = _scaled_downs(adapters)
        self.down = _cast(down, down_dtype)
        self.up = _cast(_stack([up for _, up, _ in adapters], 1), self.dtype)
        self.x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        self.y = y if y.ndim == 2 else y.view(-1, y.shape[-1])
        self.input_act = input_act
        self.rank, k = down.shape
        self.room = DEFAULT_SCRATCH_LIMIT if limit is None else limit
        self.room -= self.down.nbytes + self.up.nbytes
        # GELU holds one row of K values, and SwiGLU two: their numbers are 1 and 2.
        self.row_bytes = input_act * k * down_dtype.itemsize
        self.row_bytes += 0 if down_dtype == x.dtype else 4 * x.shape[-1]

    def multiply(self, y: Tensor, call: Sequence[Any]) -> None:
        """Runs the operator's `call` into y, with the adapters' term."""
        m = self.x.shape[0]
        room = self.room - m * self.rank * self.dtype.itemsize
        if not self.down.dtype == self.dtype == y.dtype or room < _ROOM_FOR_THE_PRODUCT:
            ops.call(ops.linear_out, y, *call)
            self._add_in_slabs()
            return
        hidden = self.down.new_empty(m, self.rank)
        for hidden_slab, x_slab in _slabs(room, self.row_bytes, hidden, self.x):
            self._multiply_down(x_slab, hidden_slab)
        arguments = y, hidden, self.up, *call[:3], room, *call[4:]
        if not ops.call(ops.linear_out_with_lora, *arguments):
            self.y.addmm_(hidden, self.up.T)

    def _multiply_down(self, x: Tensor, hidden: Tensor) -> Tensor:
        activated = activate(_cast(x, self.down.dtype), self.input_act)
        return hidden.addmm_(activated, self.down.T, beta=0, alpha=self.factor)

    def _add_in_slabs(self) -> None:
        is_mixed = self.dtype != self.y.dtype
        row_bytes = self.row_bytes + 8 * self.rank + (12 * self.y.shape[1] if is_mixed else 0)
        for y, x in _slabs(self.room, row_bytes, self.y, self.x):
            hidden = self._multiply_down(x, self.down.new_empty(x.shape[0], self.rank))
            if is_mixed:
                y.add_(linear(hidden.float(), self.up))
            else:
                y.addmm_(_cast(hidden, self.dtype), self.up.T)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # which is slow to do nothing


def _slabs(room: int, row_bytes: int, out: Tensor, x: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    if x.shape[0] * row_bytes <= room:
        return [(out, x)]
    rows = max(room // max(row_bytes, 1), _FEWEST_SLAB_ROWS)
    return zip(out.split(rows), x.split(rows), strict=True)


def multiply(
    out: Tensor | None, call: Sequence[Any], x: Tensor, input_act: int, adapters: Sequence[Adapter]
) -> Tensor:
    """The operator's `call`, plus the adapters' terms for the unquantized x, in bounded memory."""
    down, up, _ = adapters[0]
    fits = x.ndim > 0 and x.shape[-1] == down.shape[1] and x.device == down.device
    # The operator checks the rest, but torch's own products come first.
    if (
        out is not None
        or input_act
        or not fits
        or x.dtype != down.dtype
        or x.layout != torch.strided
    ):
        ops.call(ops.check_linear, out, *call)
    if out is None:
        out = x.new_empty((*x.shape[:-1], up.shape[0]), dtype=call[2])
    adapters = [adapter for adapter in adapters if isinstance(adapter[2], Tensor) or adapter[2]]
    if adapters and out.numel() > 0:
        _Stacked(_padded(adapters), x, input_act, out, call[3]).multiply(out, call)
    else:
        ops.call(ops.linear_out, out, *call)
    return out
