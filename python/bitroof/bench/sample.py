"""One quantized weight, together with its parts in the plain forms that peers and checks need."""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import bitroof
from bitroof import layout, portable
from bitroof.bench.settings import Format, Shape
from bitroof.codebooks import lloyd_max
from bitroof.packing import pack, unpack

FP8_BLOCK = 128
TABLE_GROUP = 64
KINDS = {
    layout.SIGNED: "signed",
    layout.UNSIGNED: "unsigned",
    layout.E4M3: "e4m3",
    layout.E5M2: "e5m2",
    layout.TABLE: "table",
}


@dataclass(frozen=True)
class Sample:
    format: Format
    weight: bitroof.Weight
    shape: Shape
    row_counts: tuple[int, ...]
    dtype: torch.dtype
    kind: str
    bits: int
    group_rows: int
    group_cols: int
    codes: Tensor
    """uint8 [N, K], one code to a byte."""
    scale: Tensor
    shift: Tensor | None
    stored: Tensor
    """f32 [N, K], in the rotated basis. Torch decodes it, so it owes nothing to the kernels."""

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def rotated(self) -> bool:
        return self.weight.transform is not None

    @property
    def convrot(self) -> int:
        """The rotation's block, or 0 if the rotation is not ConvRot."""
        return self.weight.layout.block if self.weight.layout.rotation == layout.CONVROT else 0

    def rotate(self, x: Tensor) -> Tensor:
        form, tensors = self.weight.layout, self.weight.tensors
        return portable.transform(
            x, tensors.gather, tensors.column_scale, form.rotation, form.block
        )

    def is_row_scaled(self, *kinds: str) -> bool:
        """Whether the codes are bytes of one of these kinds, with only a scale for each row."""
        per_row = self.scale.shape == (self.shape.n, 1) and self.shift is None
        return self.kind in kinds and self.bits == 8 and per_row

    def typed_codes(self) -> Tensor:
        types = {"signed": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
        return self.codes.view(types[self.kind])

    def unsigned_codes(self) -> tuple[Tensor, Tensor]:
        """Integer codes and f32 zero points, such that W = (code - zero point) · scale."""
        offset = 1 << (self.bits - 1) if self.kind == "signed" else 0
        zero_point = torch.full_like(self.scale, offset)
        if self.shift is not None:
            zero_point -= self.shift / self.scale
        return self.codes ^ offset, zero_point


def _tile_scales(dense: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """The largest magnitude in each tile: as a grid, and spread over the matrix."""
    n, k = dense.shape
    rows, cols = min(rows, n), min(cols, k)
    padded = torch.nn.functional.pad(dense.abs(), (0, -k % cols, 0, -n % rows))
    grid = padded.unflatten(1, (-1, cols)).amax(2).unflatten(0, (-1, rows)).amax(1).float()
    grid.clamp_(min=torch.finfo(torch.float16).tiny)
    return grid, grid.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[:n, :k]


def _quantize_fp8_block(dense: Tensor, side: int) -> bitroof.Weight:
    largest = torch.finfo(torch.float8_e4m3fn).max
    grid, spread = _tile_scales(dense, side, side)
    codes = (dense / spread * largest).to(torch.float8_e4m3fn)
    return bitroof.Weight.fp8(codes, grid / largest, block=(side, side))


def _quantize_table(dense: Tensor, bits: int, group: int) -> bitroof.Weight:
    """As NF4: levels for a bell curve, stretched to each group's largest magnitude in f32."""
    centroids, boundaries = (table.to(dense.device) for table in lloyd_max(TABLE_GROUP, bits))
    # Few levels stop well short of a typical group's largest magnitude, 2.5 deviations.
    reach = max(centroids[-1].item(), 2.5 / TABLE_GROUP**0.5)
    grid, spread = _tile_scales(dense, 1, group)
    codes = torch.bucketize(dense / spread, boundaries / reach, out_int32=True).to(torch.uint8)
    shape = Shape(*dense.shape)
    return bitroof.Weight.codebook(
        pack(codes, bits), grid, centroids / reach, bits=bits, shape=shape, group_size=group
    )


def quantize_as(dense: Tensor, format: Format) -> bitroof.Weight:
    if format.name == "fp8-block":
        weight = _quantize_fp8_block(dense, format.group_size or FP8_BLOCK)
    elif re.fullmatch("table[1-8]", format.name):
        weight = _quantize_table(dense, int(format.name[-1]), format.group_size or TABLE_GROUP)
    elif format.name in bitroof.FORMATS:
        weight = bitroof.quantize(dense, format.name, group_size=format.group_size)
    else:
        names = ", ".join(bitroof.FORMATS)
        raise ValueError(f"a format must be {names}, fp8-block or table1..8; got {format.name!r}")
    if format.rotate:
        return weight
    plain = replace(weight.layout, rotation=layout.NO_ROTATION, block=0)
    tensors = weight.tensors._replace(gather=None, column_scale=None)
    return bitroof.Weight(plain.text, tensors, weight.dtype)


def make_sample(original: Tensor, format: Format, row_counts: tuple[int, ...]) -> Sample:
    weight = quantize_as(original, format)
    form, tensors, (n, k) = weight.layout, weight.tensors, original.shape
    packed = tensors.codes.view(torch.uint8)
    codes = unpack(packed, form.bits, k * (n if packed.ndim == 1 else 1))
    if format.activations != "float":
        tensors = portable.with_rounded_table(tensors)
    return Sample(
        format,
        weight,
        Shape(n, k),
        row_counts,
        original.dtype,
        KINDS[form.code_type],
        form.bits,
        form.group_rows or n,
        form.group_cols or k,
        codes.reshape(n, k).contiguous(),
        tensors.scale.float(),
        None if tensors.shift is None else tensors.shift.float(),
        portable.dequantize(form.text, *tensors),
    )
