"""The block types of GGUF files, split into rows of codes and grids of factors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer, unsupported
from bitroof.checkpoints.relayout import build_rows
from bitroof.packing import pack
from bitroof.weight import Weight

# Bits in a code, and weights in a block.
_TYPES = {
    "Q8_0": (8, 32),
    "Q4_0": (4, 32),
    "Q4_1": (4, 32),
    "Q5_0": (5, 32),
    "Q5_1": (5, 32),
    "Q4_K": (4, 256),
    "Q5_K": (5, 256),
    "Q6_K": (6, 256),
}


class Ggml(Layer):
    """One tensor, so `prefix` is its whole name."""

    parts = ("",)

    @property
    def name(self) -> str:
        return self.prefix

    @property
    def label(self) -> str:
        return f"GGUF {self.source.entries[self.name].dtype}"

    def read(self, n: int, k: int) -> Weight:
        entry = self.source.entries[self.name]
        kind = entry.dtype
        if kind not in _TYPES:
            raise unsupported(self.label)
        if entry.shape[:1] != (n,) or math.prod(entry.shape) != n * k:
            raise ValueError(f"{self.name} must have shape {[n, k]}, got {list(entry.shape)}")
        bits, block = _TYPES[kind]
        if k % block:  # ComfyUI-GGUF reshapes such tensors, so that blocks cross the ends of rows
            n, k = n * k // block, block
        blocks = entry.read().view(n, k // block, -1)
        codes = build_rows(n, k, bits, lambda rows: pack(_codes(kind, blocks[rows]), bits))

        if kind == "Q6_K":
            return Weight.affine(
                codes,
                blocks[..., 192:208].flatten(1).clone().view(torch.int8),
                bits=6,
                shape=(n, k),
                group_size=16,
                zero_point=32,
                coarse_scale=_half(blocks, 208),
                coarse_block=(1, 256),
            )
        if block == 256:
            # These products need 17 bits, and f32 grids would add a third to the weight's size.
            scale, minimum = _six_bit_factors(blocks[..., 4:16])
            return Weight.affine(
                codes,
                scale,
                minimum,
                bits=bits,
                shape=(n, k),
                group_size=32,
                coarse_scale=_half(blocks, 0),
                coarse_shift=-_half(blocks, 2),
                coarse_block=(1, 256),
            )
        return Weight.affine(
            codes,
            _half(blocks, 0),
            _half(blocks, 2) if kind.endswith("1") else None,
            bits=bits,
            shape=(n, k),
            group_size=32,
            signed=kind == "Q8_0",
            zero_point={"Q4_0": 8, "Q5_0": 16}.get(kind),
        )


def _half(blocks: Tensor, offset: int) -> Tensor:
    values = blocks.view(torch.float16)[..., offset // 2]
    return values.clone(memory_format=torch.contiguous_format)


def _fields(data: Tensor, bits: int) -> Tensor:
    """Each run of bytes as its lowest fields, then its next ones, and so on. Eight at a time."""
    words = data.clone(memory_format=torch.contiguous_format).view(torch.int64)
    fields = torch.stack([words >> shift for shift in range(0, 8, bits)], -2)
    return fields.view(torch.uint8).bitwise_and_((1 << bits) - 1)


def _bits(data: Tensor) -> Tensor:
    """Each byte as eight, from its lowest bit: copy it to all, and keep another bit of each."""
    words = data.long().mul_(0x0101010101010101).bitwise_and_(0x8040201008040201 - 2**64)
    return words.view(torch.uint8).clamp_(max=1)


def _codes(kind: str, blocks: Tensor) -> Tensor:
    """[rows, blocks, bytes] to [rows, K]."""
    high: Tensor | None
    if kind == "Q8_0":
        return blocks[..., 2:].flatten(1)
    if kind == "Q6_K":
        low = _fields(blocks[..., :128].unflatten(-1, (2, 64)), 4)
        high = _fields(blocks[..., 128:192].unflatten(-1, (2, 32)), 2)
    elif kind.endswith("K"):
        low = _fields(blocks[..., -128:].unflatten(-1, (4, 32)), 4)
        high = _fields(blocks[..., 16:48], 1) if kind == "Q5_K" else None
    else:
        low = _fields(blocks[..., -16:], 4)
        high = _bits(blocks[..., -20:-16]) if kind[1] == "5" else None
    return low.flatten(1) if high is None else low.flatten(1).bitwise_or_(high.flatten(1) << 4)


def _six_bit_factors(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums from 12 bytes."""
    scales, minimums, rest = (part.contiguous() for part in data.split(4, -1))
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1).flatten(1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1).flatten(1),
    )
