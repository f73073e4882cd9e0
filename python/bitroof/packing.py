"""Little-endian bit streams along the last dimension. Eight codes fill exactly `bits` bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from bitroof.layout import ceil_div


def _runs(values: Tensor, count: int, length: int) -> Tensor:
    """[..., count, length], cut or filled with zeros to fit."""
    values = values[..., : count * length]
    missing = count * length - values.shape[-1]
    if missing:
        values = torch.nn.functional.pad(values, (0, missing))
    return torch.unflatten(values, -1, (count, length))


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes below 2**bits, [..., count], as ceil(count * bits / 8) bytes."""
    if bits == 8:
        return codes
    count = codes.shape[-1]
    runs = _runs(codes, ceil_div(count, 8), 8)
    *strides, last = runs.stride()
    if last != 1 or any(step % 8 for step in (*strides, runs.storage_offset())):
        runs = runs.clone(memory_format=torch.contiguous_format)  # to be viewed as words
    if bits == 4:
        pairs = runs.view(torch.int16)
        packed = (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    else:
        words = runs.view(torch.int64)
        # Each step closes the gap between neighbouring runs of codes.
        for run, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
            upper = (words & ~mask).bitwise_right_shift_(run * (8 - bits))
            words = upper.bitwise_or_(words & mask)
        packed = words.view(torch.uint8)[..., :bits]
    return packed.flatten(-2)[..., : ceil_div(count * bits, 8)]


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of uint8 bytes."""
    if bits == 8:
        return packed[..., :count]
    runs = _runs(packed, ceil_div(count, 8), bits)
    codes = runs.new_empty((*runs.shape[:-1], 8))
    for position in range(8):
        byte, skip = divmod(position * bits, 8)
        window = runs[..., byte] >> skip
        if skip + bits > 8:
            window |= runs[..., byte + 1] << (8 - skip)
        codes[..., position] = window
    return codes.bitwise_and_((1 << bits) - 1).flatten(-2)[..., :count]
