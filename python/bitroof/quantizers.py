"""bitroof.quantize: from a dense matrix to a Weight, a slab of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bitroof import ops, portable
from bitroof.codebooks import lloyd_max, make_encoder
from bitroof.layout import (
    CONVROT,
    FLOAT_DTYPES,
    HADAMARD,
    NO_ROTATION,
    UNSIGNED,
    Layout,
    ceil_div,
    row_bytes,
    slab_rows,
)
from bitroof.packing import pack
from bitroof.transforms import ConvRot, OrbitRotation
from bitroof.weight import Weight

FORMATS = (
    "int8",
    "int8-convrot",
    "fp8",
    "fp8-e5m2",
    "fp8-tensor",
    *(f"int{bits}" for bits in range(2, 8)),
    *(f"orbit{bits}" for bits in range(1, 9)),
)

# Sums of squares of a row of such values still fit in float32.
_LARGEST_WEIGHT = 2.0**48
_ORBIT_SMALLEST_NORM = 1e-10
# Some loaders refuse a scale that is not positive, even for a row of zeros.
_ZERO_GROUP_SCALE = 1e-30
# The levels by which each candidate's range is narrower than its group's, as in cpu/kernels/fit.h.
# At 2 bits the best range is about half the full one.
_CLIPPINGS = tuple(0.16 * place for place in range(-4, 12))


@torch.no_grad()
def quantize(dense: Tensor, format: str, *, group_size: int | None = None, seed: int = 0) -> Weight:
    """Quantizes a dense [N, K] matrix on its own device.

    Args:
        dense: Finite floats, with any K and any strides.
        format: One of `bitroof.FORMATS`.
        group_size: How many weights along K share a scale; the last group may be short.
            By default 128 for "int2" to "int7" (64 if only that divides K), else the whole row.
        seed: Draws the rotation of the "orbit" formats.
    """
    check_format(format, group_size)
    ops.require_int("seed", seed, 0)
    _check_dense(dense)
    dense = dense.detach()
    greatest = _check_magnitudes(dense)
    k = dense.shape[1]
    if format.startswith("orbit"):
        return _quantize_orbit(dense, int(format[-1]), seed)
    if format.startswith(("int8", "fp8")):
        shared = greatest if format == "fp8-tensor" else None
        return _quantize_bytes(dense, format, min(group_size or k, k), shared)
    default = 64 if k % 128 == 64 else 128
    return _quantize_affine(dense, int(format[-1]), min(group_size or default, k))


def check_format(format: str, group_size: int | None) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    if group_size is not None:
        ops.require_int("group_size", group_size, 1)
        if format.startswith("orbit") or format == "fp8-tensor":
            raise ValueError(f"group_size must be None for {format}, got {group_size}")


def _check_dense(dense: Tensor) -> None:
    ops.require_tensor("dense", dense)
    if dense.dtype not in (*FLOAT_DTYPES, torch.float64) or dense.layout != torch.strided:
        raise TypeError(
            "dense must be a strided float16, bfloat16, float32 or float64 tensor, "
            f"got {dense.layout} {dense.dtype}"
        )
    if dense.ndim != 2 or dense.shape[1] == 0:
        raise ValueError(f"dense must be [N, K] with K at least 1, got shape {list(dense.shape)}")


def _check_magnitudes(dense: Tensor) -> float:
    """Returns the greatest."""
    greatest = 0.0
    for rows, slab in _slabs(dense):
        low, high = torch.aminmax(slab)
        own = float(torch.maximum(-low, high))
        greatest = max(greatest, own)
        if not own <= _LARGEST_WEIGHT:
            row, column = (~(slab.abs() <= _LARGEST_WEIGHT)).nonzero()[0].tolist()
            row += rows.start
            raise ValueError(
                "dense must be finite and at most 2^48 in magnitude, "
                f"got {float(dense[row, column])} at [{row}, {column}]"
            )
    return greatest


def _slabs(dense: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Float32 rows that must not be changed in place. A meta tensor has none."""
    n, k = dense.shape
    # A CPU is fastest on slabs that stay in its cache, an accelerator with few launches.
    step = slab_rows(k, 1 << 18 if dense.is_cpu else 1 << 22)
    for start in range(0, 0 if dense.is_meta else n, step):
        rows = slice(start, min(start + step, n))
        yield rows, dense[rows].float().contiguous()


def _per_group(
    function: Callable[[Tensor], tuple[Tensor, ...]], slab: Tensor, group_size: int
) -> list[Tensor]:
    """Maps [rows, groups, width] to tensors of [rows, groups, any], and joins each along K."""
    whole = slab.shape[1] // group_size * group_size
    results = [function(slab[:, :whole].unflatten(1, (-1, group_size)))]
    if whole < slab.shape[1]:
        results.append(function(slab[:, None, whole:]))
    return [torch.cat([t.flatten(1) for t in parts], 1) for parts in zip(*results, strict=True)]


def _new_rows(dense: Tensor, bits: int) -> Tensor:
    n, k = dense.shape
    return dense.new_zeros((n, row_bytes(k, bits)), dtype=torch.uint8)


def _new_grid(dense: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    return dense.new_empty((len(dense), ceil_div(dense.shape[1], group_size)), dtype=dtype)


def _divisor(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, scale, 1.0)


def _fit_symmetric(
    groups: Tensor, dtype: torch.dtype, greatest: float | None
) -> tuple[Tensor, Tensor]:
    """Maps `greatest`, or else each group's own greatest magnitude, to the largest code."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    if greatest is None:
        scale = groups.abs().amax(-1, keepdim=True) / largest
    else:
        scale = groups.new_full((*groups.shape[:-1], 1), greatest) / largest
    scale = torch.where(scale > 0, scale, _ZERO_GROUP_SCALE)
    values = (groups / scale).clamp_(-largest, largest)
    if not dtype.is_floating_point:
        return values.round_().to(dtype).view(torch.uint8), scale
    if values.is_mps:  # which has no FP8 dtypes
        return values.cpu().to(dtype).view(torch.uint8).to(groups.device), scale
    return values.to(dtype).view(torch.uint8), scale


def _quantize_bytes(dense: Tensor, format: str, group_size: int, greatest: float | None) -> Weight:
    k = dense.shape[1]
    name = "e5m2" if format == "fp8-e5m2" else "e4m3"
    fp8 = torch.float8_e5m2 if name == "e5m2" else torch.float8_e4m3fn
    dtype = fp8 if format.startswith("fp8") else torch.int8
    blocks = (256, 64, 16, 4) if format == "int8-convrot" else ()
    rotation = next((ConvRot(block) for block in blocks if k % block == 0), None)
    codes, scale = _new_rows(dense, 8), _new_grid(dense, group_size, torch.float32)
    for rows, slab in _slabs(dense):
        if rotation is not None:
            slab = ops.transform(slab, None, None, CONVROT, rotation.block)
        fit = functools.partial(_fit_symmetric, dtype=dtype, greatest=greatest)
        codes[rows, :k], scale[rows] = _per_group(fit, slab, group_size)

    if greatest is not None and len(dense) > 0:
        scale = scale[0, 0].clone()
    block = (1, group_size) if group_size < k else None
    if dtype == torch.int8:
        data = codes.view(dtype)[:, :k]
        w = Weight.int8(data, scale, block=block, transform=rotation, dtype=dense.dtype)
    else:
        w = Weight.fp8(codes[:, :k], scale, name, block=block, dtype=dense.dtype)
    # A view would lose its padding, and so its alignment, when moved to another device.
    padded = w.tensors._replace(codes=codes.view(w.tensors.codes.dtype))
    return Weight(w.layout.text, padded, w.dtype)


def _fit_affine(groups: Tensor, top: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Tries a few clippings of each group's range, and keeps the least squared error.

    Zero is always a level, where the range holds it. That costs a little squared error, yet models
    agree far better with their originals than under a free least-squares fit. The scale is NaN
    where a 16-bit dtype does not hold the group's step as a normal number.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    span, limits = high - low, torch.finfo(dtype)
    fractions = groups.new_tensor([1 - levels / (top + 1) for levels in _CLIPPINGS])
    scales = (span / top * fractions).to(dtype).float()
    lowest = ((low + high) / 2 / _divisor(scales) - top / 2).clamp_(-top, 0).round_()
    shifts = torch.where((low <= 0) & (high >= 0), lowest * scales, low).to(dtype).float()

    def encode(scale: Tensor, shift: Tensor) -> Tensor:
        return (groups - shift).div_(_divisor(scale)).round_().clamp_(0, top)

    errors = [
        torch.linalg.vector_norm(encode(scale, shift).mul_(scale).add_(shift).sub_(groups), dim=-1)
        for scale, shift in zip(scales.split(1, -1), shifts.split(1, -1), strict=True)
    ]
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scale, shift = scales.gather(-1, best), shifts.gather(-1, best)
    codes = encode(scale, shift).to(torch.uint8)
    if limits.bits == 16:
        lost = ((span > 0) & (span < limits.tiny * top)) | (span > limits.max / 2)
        scale.masked_fill_(lost, torch.nan)
    return codes, scale, shift


def _fit_rows(
    dense: Tensor, bits: int, group_size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The packed codes, and scales and shifts of `dtype`."""
    k = dense.shape[1]
    packed = _new_rows(dense, bits)
    scale, shift = _new_grid(dense, group_size, dtype), _new_grid(dense, group_size, dtype)
    if dense.is_cpu:
        whole = dense.dtype in FLOAT_DTYPES and dense.stride(1) == 1
        for rows, slab in [(slice(None), dense)] if whole else _slabs(dense):
            layout = Layout(len(slab), k, bits, UNSIGNED, 1, group_size).text
            ops.call(ops.quantize_weight, slab, layout, packed[rows], scale[rows], shift[rows])
        return packed, scale, shift
    fit = functools.partial(_fit_affine, top=(1 << bits) - 1, dtype=dtype)
    for rows, slab in _slabs(dense):
        codes, scale[rows], shift[rows] = _per_group(fit, slab, group_size)
        packed[rows, : ceil_div(k * bits, 8)] = pack(codes, bits)
    return packed, scale, shift


def _quantize_affine(dense: Tensor, bits: int, group_size: int) -> Weight:
    n, k = dense.shape
    dtype = dense.dtype if dense.element_size() == 2 else torch.float32
    packed, scale, shift = _fit_rows(dense, bits, group_size, dtype)
    if not dense.is_meta and bool(scale.isnan().any()):
        del packed, scale, shift
        packed, scale, shift = _fit_rows(dense, bits, group_size, torch.float32)
    return Weight.affine(
        packed, scale, shift, bits=bits, shape=(n, k), group_size=group_size, dtype=dense.dtype
    )


def _native_encoder(k: int, bits: int) -> Callable[[Tensor], Tensor]:
    """make_encoder for unit rows end to end, by way of the activation quantizer.

    That divides each row by its norm plus an epsilon. A huge power of two swallows the norm, and
    the division is then exact for all but values below 1e-29.
    """
    epsilon = 2.0**30
    boundaries = lloyd_max(k, bits)[1] / epsilon
    levels = torch.arange(1 << bits, dtype=torch.uint8, device="cpu").view(torch.int8)
    steps = None, None, NO_ROTATION, 0

    def encode(values: Tensor) -> Tensor:
        rows = values.view(-1, k)
        codes: Tensor = ops.quantize_with_levels(rows, *steps, boundaries, levels, epsilon)[0]
        return codes.view(torch.uint8).flatten()

    return encode


def _quantize_orbit(dense: Tensor, bits: int, seed: int) -> Weight:
    n, k = dense.shape
    rotation = OrbitRotation.from_seed(k, seed, device=dense.device)
    centroids = lloyd_max(k, bits)[0].to(dense.device)
    native = dense.is_cpu and bits > 1
    encode = _native_encoder(k, bits) if native else make_encoder(k, bits, dense.device)
    stream = dense.new_empty(ceil_div(n * k * bits, 8), dtype=torch.uint8)
    norms = dense.new_empty(n, dtype=torch.bfloat16)
    # Both of these round exactly as OrbitQuant's rotation does.
    transform = ops.transform if dense.is_cpu else portable.transform
    for rows, slab in _slabs(dense):
        norm = torch.linalg.vector_norm(slab, dim=1)
        unit = transform(slab, rotation.gather, rotation.column_scale, HADAMARD, rotation.block)
        unit.div_(norm.clamp(min=_ORBIT_SMALLEST_NORM)[:, None])
        packed = pack(encode(unit.flatten()), bits)
        start = rows.start * k * bits // 8
        stream[start : start + len(packed)] = packed
        norms[rows] = norm
    return Weight.codebook(
        stream, norms, centroids, bits=bits, shape=(n, k), transform=rotation, dtype=dense.dtype
    )
