"""Rearranging codes and factors into the one weight model, a slab of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from bitroof.layout import ALIGNMENT, ceil_div, row_bytes, slab_rows
from bitroof.packing import pack, unpack
from bitroof.transforms import Transform
from bitroof.weight import Weight


def build_rows(n: int, k: int, bits: int, make: Callable[[slice], Tensor]) -> Tensor:
    """New rows of codes. `make` gives the bytes of some rows, which start at a multiple of 8."""
    packed = torch.zeros(n, row_bytes(k, bits), dtype=torch.uint8)
    width, step = ceil_div(k * bits, 8), slab_rows(k)
    for start in range(0, n, step):
        rows = slice(start, min(start + step, n))
        packed[rows, :width] = make(rows)[:, :width]
    return packed


def aligned(w: Weight) -> Weight:
    """Pads rows of codes as `quantize` does. Rows that need no padding stay where they are."""
    layout, codes = w.layout, w.tensors.codes
    width = row_bytes(layout.k, layout.bits)
    if codes.ndim != 2 or codes.stride(0) % ALIGNMENT == 0 or width % ALIGNMENT:
        return w
    data = codes.view(torch.uint8)
    padded = build_rows(layout.n, layout.k, layout.bits, lambda rows: data[rows])
    return Weight(layout.text, w.tensors._replace(codes=padded.view(codes.dtype)), w.dtype)


def swap_nibbles(data: Tensor) -> Tensor:
    return (data << 4).bitwise_or_(data >> 4)


def join_nibbles(even: Tensor, odd: Tensor) -> Tensor:
    return (odd << 4).bitwise_or_(even)


def group_size(k: int, groups: int, stated: Iterable[object], name: str) -> int:
    """A size from the config that gives this many groups, or else the one that divides K."""
    for size in stated:
        if size is None:
            continue
        if type(size) is not int:  # the guess below is wrong where the last group is short
            raise ValueError(f"group_size must be an integer, got {size!r:.80}")
        if size > 0 and ceil_div(k, size) == groups:
            return size
    if groups == 0 or k % groups:
        raise ValueError(f"{name} must have a number of groups that divides K = {k}, got {groups}")
    return k // groups


def group_order(indices: Tensor, size: int, name: str) -> Tensor | None:
    """The order of columns that makes each group contiguous, unless they are so already."""
    contiguous = torch.arange(len(indices)) // size
    if torch.equal(indices.long(), contiguous):
        return None
    ascending, order = indices.long().sort(stable=True)
    if not torch.equal(ascending, contiguous):
        raise ValueError(f"{name} must put {size} columns in each group, got other counts")
    return order


def reorder(packed: Tensor, bits: int, order: Tensor) -> Tensor:
    if bits == 4:  # with no need to unpack
        codes = packed.gather(1, (order // 2).expand(len(packed), -1))
        return pack(codes.bitwise_right_shift_((order % 2 * 4).byte()).bitwise_and_(15), 4)
    codes = unpack(packed, bits, len(order))
    return pack(codes.gather(1, order.expand_as(codes)), bits)


def zero_point_weight(
    packed: Tensor,
    scale: Tensor,
    zeros: Tensor | int,
    bits: int,
    k: int,
    size: int,
    order: Tensor | None = None,
) -> Weight:
    """`scale * (code - zero)` from grids of [N, groups], over codes that are already in `order`."""
    if isinstance(zeros, Tensor):
        low, high = zeros.aminmax()
        zeros = int(low) if low == high else zeros.contiguous()
    return Weight.affine(
        packed,
        scale.contiguous(),
        bits=bits,
        shape=(len(scale), k),
        group_size=size,
        zero_point=zeros,
        transform=Transform(gather=order),
    )
