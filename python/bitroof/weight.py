"""bitroof.Weight: a low-bit matrix over tensors that it does not copy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

import bitroof.dispatch  # noqa: F401 (completes the operators)
from bitroof import expand, ops, slicing
from bitroof.layout import (
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    SIGNED,
    TABLE,
    UNSIGNED,
    Layout,
    Tensors,
    transform_digest,
)
from bitroof.portable import to_float
from bitroof.transforms import ROTATIONS, Transform

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FP8_FORMATS = {"e4m3": E4M3, "e4m3fn": E4M3, "e5m2": E5M2}
_FP8_DTYPES = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}
_BYTES = (torch.uint8, torch.int8)
_CODE_NAMES = {SIGNED: "int{}", UNSIGNED: "uint{}", E4M3: "e4m3", E5M2: "e5m2", TABLE: "codebook{}"}


class Options(TypedDict, total=False):
    """The keyword arguments of every constructor. docs/api.md describes them."""

    transform: Transform | None
    block: tuple[int, int] | None
    zero_point: Tensor | int | None
    coarse_scale: Tensor | None
    coarse_shift: Tensor | None
    coarse_block: tuple[int, int] | None
    dtype: torch.dtype | None


class Weight:
    """The N x K matrix `scale * value(code) + shift`, in the basis of an input transform.

    Make one with `bitroof.quantize`, or wrap existing tensors with `int8`, `fp8`, `affine` or
    `codebook`. Those check their tensors once; calling the class itself checks nothing.
    """

    requires_grad = False
    ndim = 2
    _is_hf_initialized = True  # or transformers would try to draw it anew
    transform_digest: str | None = None  # see layout.transform_digest

    def __init__(
        self, layout: str, tensors: Tensors, dtype: torch.dtype, transform_digest: str | None = None
    ) -> None:
        self.tensors = tensors
        self.arguments = (layout, *tensors)  # as the operators take them
        self.dtype = dtype  # of the dense matrix that this stands for
        self.transform_digest = transform_digest

    @staticmethod
    def int8(
        codes: Tensor, scale: Tensor, *, shift: Tensor | None = None, **options: Unpack[Options]
    ) -> Weight:
        """Wraps int8 codes [N, K] with one scale, one for each row, or one for each `block`."""
        _check_matrix(codes, (torch.int8,))
        return _wrap(codes, scale, shift, None, SIGNED, 8, codes.shape, None, **options)

    @staticmethod
    def fp8(
        codes: Tensor,
        scale: Tensor,
        format: str | None = None,
        *,
        shift: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Weight:
        """Wraps FP8 codes [N, K], scaled as in `int8`. `format` names the type of uint8 codes."""
        _check_matrix(codes, (*_FP8_DTYPES, torch.uint8))
        if (format is not None or codes.dtype == torch.uint8) and format not in _FP8_FORMATS:
            raise ValueError(f'format must be "e4m3" or "e5m2" for {codes.dtype}, got {format!r}')
        code_type = _FP8_DTYPES[codes.dtype] if format is None else _FP8_FORMATS[format]
        if _FP8_DTYPES.get(codes.dtype, code_type) != code_type:
            raise ValueError(f"format must agree with the codes' {codes.dtype}, got {format!r}")
        data = codes.detach().view(torch.uint8)
        return _wrap(data, scale, shift, None, code_type, 8, codes.shape, None, **options)

    @staticmethod
    def affine(
        packed: Tensor,
        scale: Tensor,
        shift: Tensor | None = None,
        *,
        bits: int = 4,
        shape: tuple[int, int],
        group_size: int | None = 128,
        signed: bool = False,
        **options: Unpack[Options],
    ) -> Weight:
        """Wraps packed integers: `W = scale * code + shift`, with tables of [N, groups].

        `packed` is a little-endian bit stream, either flat or with one row for each row of W.
        """
        code_type = SIGNED if signed else UNSIGNED
        data = _as_bytes(packed)
        return _wrap(data, scale, shift, None, code_type, bits, shape, group_size, **options)

    @staticmethod
    def codebook(
        packed: Tensor,
        scale: Tensor,
        centroids: Tensor,
        *,
        bits: int,
        shape: tuple[int, int],
        group_size: int | None = None,
        shift: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Weight:
        """Wraps indices, packed as in `affine`: `W = scale * centroids[code]`."""
        ops.require_tensor("centroids", centroids)
        data = _as_bytes(packed)
        return _wrap(data, scale, shift, centroids, TABLE, bits, shape, group_size, **options)

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.arguments[0])

    @property
    def shape(self) -> torch.Size:
        n, k = self.arguments[0].split()[:2]
        return torch.Size((int(n), int(k)))

    @property
    def device(self) -> torch.device:
        return self.tensors.codes.device

    @property
    def is_meta(self) -> bool:
        return self.tensors.codes.is_meta

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    @property
    def transform(self) -> Transform | None:
        gather, column_scale = self.tensors.gather, self.tensors.column_scale
        rotation = list(ROTATIONS)[self.layout.rotation]
        if gather is None and column_scale is None and rotation is None:
            return None
        return Transform(
            gather=gather, column_scale=column_scale, rotation=rotation, block=self.layout.block
        )

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Weight:
        """As `Tensor.to`. A dtype sets `self.dtype` and leaves the codes and scales as they are."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        _check_dense_dtype(target.dtype)
        options = {key: kwargs[key] for key in ("non_blocking", "copy") if key in kwargs}
        moved = (None if t is None else t.to(target.device, **options) for t in self.tensors)
        return Weight(self.arguments[0], Tensors._make(moved), target.dtype, self.transform_digest)

    def pin_memory(self) -> Weight:
        """A copy in page-locked memory, from which `to(device, non_blocking=True)` overlaps."""
        pinned = (None if t is None else t.contiguous().pin_memory() for t in self.tensors)
        return Weight(self.arguments[0], Tensors._make(pinned), self.dtype, self.transform_digest)

    def is_pinned(self) -> bool:
        return all(tensor is None or tensor.is_pinned() for tensor in self.tensors)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Weight:
        """`w[rows]` or `w[rows, columns]`: exactly that part of the dense matrix.

        It shares memory with `w` where it starts on a byte and a group.
        """
        parts = index if isinstance(index, tuple) else (index, slice(None))
        if len(parts) != 2 or not all(isinstance(part, slice) for part in parts):
            raise TypeError(f"index must be one or two slices, got {index!r:.80}")
        rows, columns = (range(size)[part] for size, part in zip(self.shape, parts, strict=True))
        if rows.step != 1 or columns.step != 1:
            raise ValueError(f"a slice must have a step of 1, got {index!r}")
        rows = range(rows.start, max(rows.start, rows.stop))
        layout, tensors = slicing.take(self.layout, self.tensors, rows, columns)
        digest = self.transform_digest if layout.k == self.layout.k else transform_digest(tensors)
        return Weight(layout.text, tensors, self.dtype, digest)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense [N, K] matrix in the model's own basis; by default in `self.dtype`."""
        if dtype is not None:
            _check_dense_dtype(dtype)
        return expand.dequantize(self.layout, self.tensors, dtype or self.dtype)

    def describe(self) -> str:
        """The format in a few words, such as "uint4, scale and shift per 1x128"."""
        layout = self.layout
        shift = "zero point" if layout.shift_is_zero_point else "shift"
        factors = "scale" if self.tensors.shift is None else f"scale and {shift}"
        group = f"{layout.group_rows or layout.n}x{layout.group_cols or layout.k}"
        text = f"{_CODE_NAMES[layout.code_type].format(layout.bits)}, {factors} per {group}"
        rotation = list(ROTATIONS)[layout.rotation]
        return text if rotation is None else f"{text}, {rotation} {layout.block}"

    def __matmul__(self, x: Tensor) -> Tensor:
        """Serves code that writes `layer.weight @ x`, as Mamba's does."""
        ops.require_tensor("x", x)
        y = torch.nn.functional.linear(x.mT if x.ndim > 1 else x, self)  # type: ignore[arg-type]
        return y.mT if x.ndim > 1 else y

    def __repr__(self) -> str:
        return f"Weight({self.layout.n}x{self.layout.k}, {self.describe()}, on {self.device})"

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name):
            """Explains the error of model code that reads `layer.weight.T` or `.data`."""
            if not name.startswith("_") and hasattr(Tensor, name):
                raise AttributeError(_needs_dense(f".{name}"))
            raise AttributeError(f"'Weight' object has no attribute {name!r}")

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Serves code that calls `F.linear(x, layer.weight)`.

        Its presence also turns off the fused path of nn.TransformerEncoder, which reads weights.
        """
        from bitroof.functional import linear  # which imports this module

        if function is not torch.nn.functional.linear:
            raise TypeError(_needs_dense(getattr(function, "__name__", function)))
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        return linear(named["input"], named["weight"], named.get("bias"))


def _needs_dense(use: object) -> str:
    return (
        f"{use} needs a dense tensor, got a bitroof.Weight: "
        "call dequantize(), or name this layer in quantize_model's skip"
    )


def _check_dense_dtype(dtype: object) -> None:
    if dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")


def _check_carrier(name: str, codes: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    ops.require_tensor(name, codes)
    if codes.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {codes.dtype}")


def _check_matrix(codes: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _check_carrier("codes", codes, dtypes)
    if codes.ndim != 2:
        raise ValueError(f"codes must be [N, K], got shape {list(codes.shape)}")


def _as_bytes(packed: Tensor) -> Tensor:
    _check_carrier("packed", packed, (*_BYTES, torch.int16, torch.int32))
    if packed.dtype not in _BYTES and (packed.ndim == 0 or packed.stride(-1) != 1):
        raise ValueError(f"packed must be contiguous along K, got strides {packed.stride()}")
    return packed.view(torch.uint8)


def _checked_pair(name: str, pair: Any, minimum: int) -> tuple[int, int]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of ints, got {pair!r}")
    for index, value in enumerate(pair):
        ops.require_int(f"{name}[{index}]", value, minimum)
    return pair[0], pair[1]


def _as_grid(name: str, factors: Tensor | None) -> Tensor | None:
    if factors is None:
        return None
    ops.require_tensor(name, factors)
    return factors.detach().reshape(factors.numel(), 1) if factors.ndim < 2 else factors.detach()


def _groups(name: str, block: tuple[int, int] | None, *grids: Tensor | None) -> tuple[int, int]:
    """Without a block, a grid has one number for each row or one in all."""
    if block is not None:
        return _checked_pair(name, block, 1)
    return int(any(grid is not None and grid.numel() != 1 for grid in grids)), 0


def check_finite(tensors: Tensors) -> None:
    for name, tensor in tensors._asdict().items():
        if tensor is not None and tensor.is_floating_point() and not tensor.is_meta:
            values = to_float(tensor)
            # A sum is the quickest way to find them all finite, but it can overflow.
            if not math.isfinite(values.sum()) and len(wild := values[~values.isfinite()]):
                label = "centroids" if name == "table" else name
                raise ValueError(f"{label} must be finite, got {float(wild[0])}")


def _wrap(
    codes: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    table: Tensor | None,
    code_type: int,
    bits: int,
    shape: tuple[int, ...],
    group_size: int | None,
    *,
    transform: Transform | None = None,
    block: tuple[int, int] | None = None,
    zero_point: Tensor | int | None = None,
    coarse_scale: Tensor | None = None,
    coarse_shift: Tensor | None = None,
    coarse_block: tuple[int, int] | None = None,
    dtype: torch.dtype | None = None,
    **unknown: object,
) -> Weight:
    if unknown:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"a Weight's options are {known}, got {next(iter(unknown))!r}")
    n, k = _checked_pair("shape", shape, 0)
    ops.require_int("bits", bits, 1)
    ops.require_tensor("scale", scale)
    if group_size is not None and block is None:
        ops.require_int("group_size", group_size, 1)
        block = (1, group_size)
    if transform is None:
        transform = Transform()
    elif not isinstance(transform, Transform):
        raise TypeError(f"transform must be a bitroof.Transform, got {type(transform).__name__}")
    if zero_point is not None and shift is not None:
        raise ValueError("shift and zero_point are alternatives, got both")
    if isinstance(zero_point, int):
        zero_point = torch.tensor(zero_point, dtype=torch.float32, device=codes.device)
    column_scale = transform.column_scale
    if column_scale is not None and column_scale.requires_grad:
        column_scale = column_scale.detach()

    parts = (
        codes,
        _as_grid("scale", scale),
        _as_grid("shift", shift) if zero_point is None else _as_grid("zero_point", zero_point),
        None if table is None else table.detach(),
        transform.gather,
        column_scale,
        _as_grid("coarse_scale", coarse_scale),
        _as_grid("coarse_shift", coarse_shift),
    )
    tensors = Tensors._make(parts)
    layout = Layout(
        n,
        k,
        bits,
        code_type,
        *_groups("block", block, tensors.scale),
        int(zero_point is not None),
        *_groups("coarse_block", coarse_block, coarse_scale, coarse_shift),
        ROTATIONS[transform.rotation],
        transform.block,
    )
    ops.call(ops.check_weight, layout.text, *tensors)
    check_finite(tensors)
    if dtype is None:
        dtype = scale.dtype if scale.dtype in FLOAT_DTYPES else torch.float32
    _check_dense_dtype(dtype)
    return Weight(layout.text, tensors, dtype, transform_digest(tensors))
