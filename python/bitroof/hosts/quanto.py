"""optimum-quanto's operators. The tiles are read as they arrive, and `workspace` is never used."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitroof import ops, tiles
from bitroof.activations import FLOAT, NO_INPUT_ACT
from bitroof.autograd import run_linear, run_plain_linear
from bitroof.hosts.patching import Host, Patches
from bitroof.hosts.weights import (
    BYTE_TYPES,
    NATIVE_DEVICES,
    NO_MORE_TENSORS,
    Arguments,
    byte_weight,
    constant,
)
from bitroof.layout import E4M3, FLOAT_DTYPES, TABLE, UNSIGNED, layout_text, slab_rows

__all__ = [
    "gemm_f16f8_marlin",
    "gemm_f16i4_awq",
    "gemm_f16i4_marlin",
    "install",
    "pack_fp8_marlin",
    "qbytes_mm",
    "uninstall",
    "unpack",
]

HOST = Host("optimum-quanto", "optimum.quanto", ("0.2",))
_patches = Patches()


def _require_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    ops.require_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def _require_shape(name: str, tensor: Tensor, shape: tuple[int, int], rule: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, {rule}, got {list(tensor.shape)}")


def _require_choice(name: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(str, choices))}, got {value!r}")


def _require_rows(name: str, x: Tensor, rows: int, k: int) -> None:
    ops.require_tensor(name, x)
    if x.numel() != rows * k:
        raise ValueError(f"{name} must have {rows} rows of {k} values, got shape {list(x.shape)}")


def unpack(t: Tensor, bits: int) -> Tensor:
    """uint8 [P, ...] as [P * 8 / bits, ...]: the lowest field of every byte, then the next."""
    _require_dtype("t", t, torch.uint8)
    _require_choice("bits", bits, (2, 4))
    if t.ndim == 0:
        raise ValueError("t must have at least one dimension, got a scalar")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=t.device)
    return (t >> shifts.view(-1, *[1] * t.ndim)).bitwise_and_((1 << bits) - 1).flatten(0, 1)


def gemm_f16i4_awq(
    input: Tensor,
    other: Tensor,
    other_scale: Tensor,
    other_shift: Tensor,
    rows: int,
    out_cols: int,
    in_cols: int,
    bits: int,
    group_size: int,
) -> Tensor:
    """`input @ (codes * scale + shift).T`, for AWQ's int16 [N / 4, K] and tables of [groups, N]."""
    _require_rows("input", input, rows, in_cols)
    _require_choice("bits", bits, (4,))
    weight = _awq_weight(other, other_scale, other_shift, out_cols, in_cols, group_size)
    return run_plain_linear(input, None, weight)


def _awq_weight(
    codes: Tensor, scale: Tensor, shift: Tensor, n: int, k: int, group: int
) -> Arguments:
    _require_dtype("other", codes, torch.int16)
    _require_shape("other", codes, (n // 4, k), "out_cols / 4 by in_cols")
    ops.require_tensor("other_scale", scale)
    ops.require_tensor("other_shift", shift)
    ops.require_int("group_size", group, 1)
    return layout_text(n, k, 4, UNSIGNED, 1, group, order=tiles.AWQ), codes, scale, shift


def _marlin_weight(
    names: tuple[str, str], codes: Tensor, scale: Tensor, shift: Tensor | None, bits: int
) -> Arguments:
    _require_dtype(names[0], codes, torch.int32)
    ops.require_tensor(names[1], scale)
    if codes.ndim != 2 or scale.ndim != 2:
        raise ValueError(
            f"{names[0]} and {names[1]} must be 2-D, "
            f"got shapes {list(codes.shape)} and {list(scale.shape)}"
        )
    k = codes.shape[0] * tiles.MARLIN_TILE_COLUMNS
    groups, n = scale.shape
    _require_shape(names[0], codes, (codes.shape[0], n * bits // 2), "to match the scales")
    if groups == 0 or k % groups:
        raise ValueError(f"{names[1]} must have rows that divide K = {k}, got {groups}")
    code_type = UNSIGNED if bits == 4 else E4M3
    text = layout_text(n, k, bits, code_type, 1, k // groups, order=tiles.MARLIN)
    return text, codes, scale, shift


def gemm_f16i4_marlin(
    input: Tensor, other: Tensor, other_scale: Tensor, other_shift: Tensor, workspace: Tensor
) -> Tensor:
    """The same product for Marlin's int32 [K / 16, 2N] and its permuted tables of [groups, N]."""
    ops.require_tensor("other_shift", other_shift)
    weight = _marlin_weight(("other", "other_scale"), other, other_scale, other_shift, 4)
    return run_plain_linear(input, None, weight)


def _marlin_fp8_weight(codes: Tensor, scale: Tensor) -> Arguments:
    return _marlin_weight(("b_q_weight", "b_scales"), codes, scale, None, 8)


def gemm_f16f8_marlin(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    num_bits: int,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    """`a @ (codes * scale).T`, for e4m3 codes in Marlin's int32 [K / 16, 4N]."""
    _require_rows("a", a, size_m, size_k)
    _require_choice("num_bits", num_bits, (8,))
    weight = _marlin_fp8_weight(b_q_weight, b_scales)
    _require_shape("b_q_weight", b_q_weight, (size_k // 16, 4 * size_n), "size_k / 16 by 4 size_n")
    return run_plain_linear(a, None, weight)


def pack_fp8_marlin(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """Marlin's tiles from GPTQ's int32 [K * bits / 32, N]. `perm` is empty, or gathers along K."""
    _require_dtype("b_q_weight", b_q_weight, torch.int32)
    _require_dtype("perm", perm, torch.int32)
    _require_choice("num_bits", num_bits, (4, 8))
    tile_n, tile_k = tiles.MARLIN_TILE_ROWS, tiles.MARLIN_TILE_COLUMNS
    if size_n % tile_n or size_k % tile_k or size_k <= 0:
        raise ValueError(
            f"size_n must be a multiple of {tile_n} and size_k a positive one of {tile_k}, "
            f"got {size_n} and {size_k}"
        )
    shape = (size_k * num_bits // 32, size_n)
    _require_shape("b_q_weight", b_q_weight, shape, "a stream of size_k codes in each column")
    if perm.shape not in ((0,), (size_k,)):
        raise ValueError(f"perm must have 0 or {size_k} values, got shape {list(perm.shape)}")
    columns = perm.clamp(0, size_k - 1) if len(perm) else None
    packed = b_q_weight.new_empty((size_k // tile_k, size_n * num_bits // 2))
    step = slab_rows(size_k, 1 << 24, tile_n)
    for start in range(0, size_n, step):
        rows = b_q_weight[:, start : start + step].T.contiguous().view(torch.uint8)
        words = tiles.marlin_tiles(rows, num_bits, columns).view(torch.int32)
        packed[:, start * num_bits // 2 : (start + step) * num_bits // 2] = words
    return packed


def _one(device: torch.device) -> Tensor:
    return torch.ones(1, device=device)


def _qbytes_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    dtype = scales.dtype
    if dtype == torch.float64:
        bias = None if bias is None else bias.float()
        return _qbytes_linear(x, codes, scales.float(), bias).double()
    if scales.ndim == 2 and scales.shape[1] != 1:  # a weight that was quantized along K
        x = x.float() * scales.reshape(-1)
        return _qbytes_linear(x, codes, constant(_one, x), bias).to(dtype)
    weight = byte_weight(codes, scales, 0, ("B", "scales"))
    if x.dtype != torch.int8 or codes.dtype != torch.int8:
        return run_plain_linear(x if x.dtype == dtype else x.to(dtype), bias, weight)
    steps = FLOAT, NO_INPUT_ACT, constant(_one, x).expand(*x.shape[:-1], 1)
    return run_linear(x, bias, dtype, None, *weight, *NO_MORE_TENSORS, *steps)


def qbytes_mm(A: Tensor, B: Tensor, scales: Tensor) -> Tensor:
    """`A @ (B * scales).T` in the dtype of `scales`. B is int8 or FP8; A may be too."""
    ops.require_tensor("A", A)
    ops.require_tensor("scales", scales)
    return _qbytes_linear(A, B, scales, None)


def _field_values(bits: int, field: int) -> Callable[[torch.device], Tensor]:
    return lambda device: (torch.arange(256, device=device) >> field * bits).float() % (1 << bits)


_FIELD_VALUES = {bits: [_field_values(bits, i) for i in range(8 // bits)] for bits in (2, 4)}


def _planes_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Any:
    """quanto's qint2 and qint4 in place. A byte holds one code of each of several far-apart rows,
    so each such plane of rows is an 8-bit weight whose table picks its field."""
    bits = weight.qtype.bits
    n, k = weight.shape
    rows, planes = n * bits // 8, _FIELD_VALUES[bits]
    if weight.axis != 0 or rows * len(planes) != n or x.dtype != weight.dtype:
        return NotImplemented
    codes = weight._data._data
    group, is_zero_point = codes.shape[-1], not weight._shift.is_floating_point()
    text = layout_text(rows, k, 8, TABLE, 1, group, int(is_zero_point))
    scale = weight._scale.reshape(len(planes), rows, -1)
    shift = (weight._shift if is_zero_point else -weight._shift).reshape(scale.shape)
    codes = codes.reshape(rows, k)
    y = x.new_empty((*x.shape[:-1], n))
    for i, values in enumerate(planes):
        own = slice(i * rows, (i + 1) * rows)
        plane = text, codes, scale[i], shift[i], constant(values, x)
        own_bias = None if bias is None else bias[own]
        ops.call(ops.linear_out, y[..., own], x, own_bias, None, None, *plane)
    return y


def _replace_forward(function: Any, product: Callable[..., Any]) -> None:
    """quanto's own backward goes on serving."""

    def forward(ctx: Any, input: Tensor, other: Any, bias: Tensor | None = None) -> Any:
        ctx.save_for_backward(input, other)
        return product(input, other, bias)

    _patches.precede(function, "forward", forward)


_SCHEMAS = {
    gemm_f16i4_awq: "(Tensor input, Tensor other, Tensor other_scale, Tensor other_shift, "
    "int rows, int out_cols, int in_cols, int bits, int group_size) -> Tensor",
    gemm_f16i4_marlin: "(Tensor input, Tensor other, Tensor other_scale, Tensor other_shift, "
    "Tensor workspace) -> Tensor",
    gemm_f16f8_marlin: "(Tensor a, Tensor b_q_weight, Tensor b_scales, Tensor workspace, "
    "int num_bits, int size_m, int size_n, int size_k) -> Tensor",
    pack_fp8_marlin: "(Tensor b_q_weight, Tensor perm, int size_k, int size_n, int num_bits) "
    "-> Tensor",
}


def _register_operators() -> None:
    library = torch.library.Library("quanto", "FRAGMENT")
    _patches.callback(library._destroy)  # which also keeps the registrations alive until then
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for function, schema in _SCHEMAS.items():
            # quanto defines these only on Linux with an NVIDIA GPU.
            if not hasattr(torch.ops.quanto, function.__name__):
                library.define(function.__name__ + schema)
            for key in ("CompositeExplicitAutograd", "CUDA"):
                library.impl(function.__name__, function, key, allow_override=True)
        for key in ("CPU", "CUDA", "MPS"):
            library.impl("unpack", unpack, key, allow_override=True)
        for device in NATIVE_DEVICES:
            library.impl("qbytes_mm", qbytes_mm, device.upper(), allow_override=True)


def install() -> None:
    """Serves quanto's operators and linear layers from now on, so that it compiles nothing."""
    HOST.check_version()
    qbytes = HOST.find("tensor.weights.qbytes", "WeightQBytesLinearFunction")
    marlin_fp8 = HOST.find("tensor.weights.marlin.fp8.qbits", "MarlinF8QBytesLinearFunction")
    awq = HOST.find("tensor.weights.awq.qbits", "AWQWeightQBitsLinearFunction")
    any_weight = HOST.find("tensor.function", "QuantizedLinearFunction")
    planes = HOST.find("tensor.weights.qbits", "WeightQBitsTensor")
    uninstall()
    _register_operators()

    def is_plain(x: Tensor) -> bool:
        return type(x) is Tensor and x.dtype in FLOAT_DTYPES and x.device.type in NATIVE_DEVICES

    def qbytes_product(x: Tensor, weight: Any, bias: Tensor | None) -> Any:
        if not is_plain(x) or weight._data.dtype not in BYTE_TYPES:
            return NotImplemented
        return _qbytes_linear(x, weight._data, weight._scale, bias)

    def marlin_product(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
        x = x.dequantize() if hasattr(x, "qtype") else x
        return run_plain_linear(x, bias, _marlin_fp8_weight(weight._data._data, weight._scale))

    def awq_product(x: Tensor, weight: Any, bias: Tensor | None) -> Any:
        if not is_plain(x):
            return NotImplemented
        tensors, (n, k) = (weight._data._data, weight._scale, weight._shift), weight.shape
        return run_plain_linear(x, bias, _awq_weight(*tensors, n, k, weight._group_size))

    def planes_product(x: Tensor, weight: Any, bias: Tensor | None) -> Any:
        serves = (
            is_plain(x) and type(weight) is planes and not torch.is_autocast_enabled(x.device.type)
        )
        return _planes_linear(x, weight, bias) if serves else NotImplemented

    _replace_forward(qbytes, qbytes_product)
    _replace_forward(marlin_fp8, marlin_product)
    _replace_forward(awq, awq_product)
    _replace_forward(any_weight, planes_product)


def uninstall() -> None:
    """Undoes `install`."""
    _patches.close()
