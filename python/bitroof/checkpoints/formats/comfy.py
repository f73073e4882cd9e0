"""ComfyUI's formats, its legacy scaled FP8, and FP8 weights with no scale at all."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer, flag, positive, unsupported
from bitroof.checkpoints.relayout import build_rows, swap_nibbles
from bitroof.checkpoints.source import DTYPES, Source
from bitroof.layout import FLOAT_DTYPES, ceil_div
from bitroof.transforms import Transform
from bitroof.weight import Weight

HEADER_KEY = "_quantization_metadata"
FP8 = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
# ComfyUI's scales are f32. A saved file notes here which dtype they were widened from.
SCALE_DTYPE_KEY = "bitroof_scale_dtype"

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Comfy(Layer):
    markers = ("comfy_quant",)
    parts: ClassVar[tuple[str, ...]] = (
        "weight",
        "comfy_quant",
        "weight_scale",
        "scale_weight",
        "weight_scale_2",
        "pre_quant_scale",
    )

    def __init__(self, source: Source, prefix: str, options: dict[str, Any] | None = None) -> None:
        super().__init__(source, prefix)
        self._given = options

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        options = self.json("comfy_quant") if self._given is None else self._given
        inner = options.get("params")
        return {**inner, **options} if isinstance(inner, dict) else options

    @property
    def label(self) -> str:
        rotated = " convrot" if self.options.get("convrot") else ""
        return f"ComfyUI {self.options.get('format')!s:.40}{rotated}"

    def read(self, n: int, k: int) -> Weight:
        format = str(self.options.get("format"))
        if format == "int8_tensorwise":
            codes = self.matrix("weight", [torch.int8], n, k)
            return Weight.int8(codes, self._scale(n), transform=self._transform(k))
        if format in FP8:
            codes = self.matrix("weight", [FP8[format], torch.uint8], n, k).view(FP8[format])
            return Weight.fp8(codes, self._scale(n), transform=self._transform(k))
        if format == "convrot_w4a4":
            return Weight.affine(
                self.take("weight", [torch.int8, torch.uint8], (n, ceil_div(k, 2))),
                self._scale(n),
                shape=(n, k),
                group_size=None,
                signed=True,
                transform=self._transform(k, rotated=True),
            )
        if format == "nvfp4":
            return self._nvfp4(n, k)
        if format == "mxfp8":
            padded = (_round_up(n, 32), _round_up(k, 32))
            codes = self.take("weight", [torch.float8_e4m3fn, torch.uint8], padded, (n, k))
            scale = self._unswizzle(torch.float8_e8m0fnu, n, ceil_div(k, 32))
            return Weight.fp8(
                codes[:n, :k], scale, "e4m3", block=(1, 32), transform=self._transform(k)
            )
        raise unsupported(self.label)

    def _scale(self, n: int) -> Tensor:
        legacy = self.has("scale_weight") and not self.has("weight_scale")
        scale = self.row_scale("scale_weight" if legacy else "weight_scale", n)
        return scale.to(DTYPES.get(str(self.options.get(SCALE_DTYPE_KEY)), scale.dtype))

    def _transform(self, k: int, rotated: bool = False) -> Transform:
        columns = None
        if self.has("pre_quant_scale"):
            columns = self.take("pre_quant_scale", FLOAT_DTYPES, (k,), (1, k)).flatten()
        if rotated or flag(self.options, "convrot"):
            block = positive(self.options, "convrot_groupsize", 256)
            return Transform(column_scale=columns, rotation="convrot", block=block)
        return Transform(column_scale=columns)

    def _nvfp4(self, n: int, k: int) -> Weight:
        width = _round_up(k, 16) // 2
        codes = self.take("weight", [torch.uint8], (_round_up(n, 16), width), (n, width))
        values = torch.tensor(_E2M1, dtype=torch.float32)
        # In the table, the tensor's scale costs nothing; as a coarse factor, the tuned kernels.
        table = torch.cat([values, -values]) * self.row_scale("weight_scale_2", 1)
        return Weight.codebook(
            build_rows(n, k, 4, lambda rows: swap_nibbles(codes[rows])),
            self._unswizzle(torch.float8_e4m3fn, n, ceil_div(k, 16)),
            table,
            bits=4,
            shape=(n, k),
            group_size=16,
            transform=self._transform(k),
        )

    def _unswizzle(self, dtype: torch.dtype, n: int, groups: int) -> Tensor:
        """Undoes cuBLAS's tiles of 128 rows by 4 groups."""
        rows, columns = _round_up(n, 128), _round_up(groups, 4)
        stored = self.take("weight_scale", [dtype, torch.uint8], (rows, columns), (rows * columns,))
        tiles = stored.view(torch.uint8).view(rows // 128, columns // 4, 32, 4, 4)
        grid = tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)
        return grid[:n, :groups].clone(memory_format=torch.contiguous_format).view(dtype)


class ScaledFp8(Comfy):
    """An FP8 weight that nothing describes, and perhaps its scale."""

    parts = ("weight", "weight_scale", "scale_weight")

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return {"format": str(self.dtype("weight")).removeprefix("torch.")}

    @property
    def label(self) -> str:
        return f"{'scaled' if len(self.keys) > 1 else 'plain'} {self.options['format']}"

    def _scale(self, n: int) -> Tensor:
        return super()._scale(n) if len(self.keys) > 1 else torch.ones((), dtype=torch.float32)


def _round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
