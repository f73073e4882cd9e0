"""bitsandbytes' NF4 and FP4."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer, positive
from bitroof.checkpoints.relayout import swap_nibbles
from bitroof.layout import FLOAT_DTYPES, SLAB_ELEMENTS, ceil_div
from bitroof.weight import Weight

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_ABSMAX, _NESTED, _NESTED_MAP = "weight.absmax", "weight.nested_absmax", "weight.nested_quant_map"


class Bnb(Layer):
    markers = _STATES
    parts = ("weight", "weight.quant_map", _ABSMAX, _NESTED, _NESTED_MAP, *_STATES)
    transposes_conv1d = True

    @property
    def label(self) -> str:
        return f"bitsandbytes {'NF4' if self.has(_STATES[0]) else 'FP4'}"

    def read(self, n: int, k: int) -> Weight:
        part = next(filter(self.has, _STATES))
        state = self.json(part)
        if state.get("shape") != [n, k]:
            raise ValueError(
                f"{self.prefix}{part} must give the shape {[n, k]}, got {state.get('shape')!r:.80}"
            )
        stored = self.take("weight", [torch.uint8, torch.int8, *FLOAT_DTYPES])
        stored, needed = stored.flatten().view(torch.uint8), ceil_div(n * k, 2)
        if len(stored) != needed:
            raise ValueError(f"{self.name} must have {needed} bytes, got {len(stored)}")
        codes = torch.empty_like(stored)
        for out, slab in zip(codes.split(SLAB_ELEMENTS), stored.split(SLAB_ELEMENTS), strict=True):
            out.copy_(swap_nibbles(slab))

        block = positive(state, "blocksize")
        scale = self._scales(state, ceil_div(n * k, block))
        size = math.gcd(k, block)
        if size != block:  # blocks run across the ends of rows
            scale = scale[torch.arange(n * k // size) // (block // size)]
        return Weight.codebook(
            codes if k % 2 else codes.view(n, -1),
            scale.view(n, -1),
            self.take("weight.quant_map", FLOAT_DTYPES, (16,)),
            bits=4,
            shape=(n, k),
            group_size=size,
        )

    def _scales(self, state: dict[str, Any], count: int) -> Tensor:
        if "nested_blocksize" not in state:
            return self.grid(_ABSMAX, count, 1).flatten()
        block, offset = positive(state, "nested_blocksize"), state.get("nested_offset")
        if not isinstance(offset, int | float) or not abs(offset) < 2**63:
            raise ValueError(f"nested_offset must be a finite number, got {offset!r:.80}")
        codes = self.take(_ABSMAX, [torch.uint8], (count,))
        values = self.take(_NESTED_MAP, FLOAT_DTYPES, (256,)).float()[codes.int()]
        outer = self.take(_NESTED, FLOAT_DTYPES, (ceil_div(count, block),))
        return values.mul_(outer.repeat_interleave(min(block, count))[:count]).add_(offset)
