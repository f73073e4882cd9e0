"""FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

from __future__ import annotations

import torch

from bitroof.checkpoints.layer import Layer, positive
from bitroof.layout import FLOAT_DTYPES, ceil_div
from bitroof.weight import Weight

_SCALE = "weight_scale_inv"  # which multiplies, despite its name


class BlockFp8(Layer):
    markers = (_SCALE,)
    parts = ("weight", _SCALE)
    label = "block FP8"

    def read(self, n: int, k: int) -> Weight:
        codes = self.matrix("weight", [torch.float8_e4m3fn, torch.float8_e5m2], n, k)
        if self.shape(_SCALE) in ((), (1,), (1, 1)) and self.dtype(_SCALE) in FLOAT_DTYPES:
            stated = self.source.config.get("weight_block_size")
            if stated is None:
                return Weight.fp8(codes, self.row_scale(_SCALE, 1))
        # Edge blocks may be partial, so the shapes cannot tell the size.
        stated = self.source.config.get("weight_block_size") or [128, 128]
        rows, columns = block_shape(stated, "weight_block_size")
        dtypes = [*FLOAT_DTYPES, torch.float8_e8m0fnu, torch.uint8]
        scale = self.take(_SCALE, dtypes, (ceil_div(n, rows), ceil_div(k, columns)))
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        return Weight.fp8(codes, scale, block=(rows, columns))


def block_shape(stated: object, key: str) -> tuple[int, int]:
    if not isinstance(stated, list) or len(stated) != 2:
        raise ValueError(f"{key} must be two integers, got {stated!r:.80}")
    return positive({key: stated[0]}, key), positive({key: stated[1]}, key)
