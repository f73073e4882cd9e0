"""The functions of OrbitQuant's `orbitquant_packed_matmul`. Tile and thread hints are ignored."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from bitroof import ops, tiles
from bitroof.activations import FLOAT, NO_INPUT_ACT
from bitroof.autograd import run_linear, run_plain_linear
from bitroof.hosts.patching import Host, Patches
from bitroof.hosts.weights import (
    NATIVE_DEVICES,
    NO_MORE_TENSORS,
    Arguments,
    as_vector,
    constant,
    row_scales,
)
from bitroof.layout import (
    HADAMARD,
    TABLE,
    UNSIGNED,
    ceil_div,
    largest_hadamard_block,
    layout_text,
    slab_rows,
)

__all__ = [
    "install",
    "matmul_packed_adaln_int4_cpu",
    "matmul_packed_w4a4_int8",
    "matmul_packed_weight",
    "quantize_activations_cpu",
    "quantize_activations_int8",
    "quantize_activations_packed_w4",
    "supports_cpu_activation",
    "supports_cpu_adaln",
    "supports_device",
    "uninstall",
]

_HOST = Host("orbitquant", "orbitquant", ("0.15",))
_patches = Patches()
_PACKAGE = "orbitquant_packed_matmul"
_SLAB_ELEMENTS = 1 << 24


def supports_device(device_type: str) -> bool:
    """Devices without kernels of their own, such as "mps", take the portable path."""
    if device_type not in ("cpu", "cuda", "mps"):
        raise ValueError(f'device_type must be "cpu", "cuda" or "mps", got {device_type!r}')
    return True


def supports_cpu_activation() -> bool:
    return True


def supports_cpu_adaln() -> bool:
    return True


def _beside(x: Tensor, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """OrbitQuant's functions move and convert their operands."""
    ops.require_tensor(name, tensor)
    if dtype is None:
        dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
    if tensor.dtype == dtype and tensor.device == x.device:
        return tensor
    return tensor.to(x.device, dtype)


def _bias_beside(x: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if bias is None else as_vector(_beside(x, "bias", bias, dtype))


def _stream(x: Tensor, name: str, packed: Tensor) -> Tensor:
    packed = _beside(x, name, packed, torch.uint8).contiguous()
    return packed if packed.ndim == 1 else packed.view(-1)


def _require_shape(n: int, k: int) -> None:
    ops.require_int("out_features", n, 0)
    ops.require_int("in_features", k, 1)


def _codebook_weight(
    x: Tensor,
    packed: Tensor,
    norms: Tensor,
    table: Tensor,
    bits: int,
    shape: tuple[int, int],
    order: int = tiles.ROWS,
) -> Arguments:
    ops.require_int("bits", bits, 1)
    _require_shape(*shape)
    codes = _stream(x, "packed_weight_indices", packed)
    scale, group_rows = row_scales("row_norms", _beside(x, "row_norms", norms), shape[0])
    text = layout_text(*shape, bits, TABLE, group_rows, order=order)
    return text, codes, scale if order == tiles.ROWS else scale.T, None, table


def matmul_packed_weight(
    x: Tensor,
    packed_weight_indices: Tensor,
    row_norms: Tensor,
    centroids: Tensor,
    *,
    bits: int,
    out_features: int,
    in_features: int,
    bias: Tensor | None = None,
    block_m: int = 64,
    block_n: int = 64,
    block_k: int = 128,
) -> Tensor:
    """`x @ (row_norms * centroids[indices]).T + bias`, for an x that is already rotated."""
    ops.require_tensor("x", x)
    table, shape = _beside(x, "centroids", centroids), (out_features, in_features)
    weight = _codebook_weight(x, packed_weight_indices, row_norms, table, bits, shape)
    return run_plain_linear(x, _bias_beside(x, bias), weight)


def _eight(device: torch.device) -> Tensor:
    return torch.full((1, 1), 8.0, dtype=torch.bfloat16, device=device)


def matmul_packed_adaln_int4_cpu(
    x: Tensor,
    packed_weight: Tensor,
    scales: Tensor,
    *,
    out_features: int,
    in_features: int,
    group_size: int,
    bias: Tensor | None = None,
) -> Tensor:
    """`x @ (scales * (codes - 8)).T + bias` in bfloat16, on any device."""
    ops.require_tensor("x", x)
    ops.require_int("group_size", group_size, 1)
    _require_shape(out_features, in_features)
    n, k, groups = out_features, in_features, ceil_div(in_features, group_size)
    padded = groups * group_size
    codes, scale = _stream(x, "packed_weight", packed_weight), _beside(x, "scales", scales)
    if scale.numel() != n * groups or len(codes) < ceil_div(n * padded, 2):
        raise ValueError(
            f"{n} rows of {groups} groups of {group_size} need {n * groups} scales and "
            f"{ceil_div(n * padded, 2)} bytes of packed_weight, "
            f"got {scale.numel()} and {len(codes)}"
        )
    x = _beside(x, "x", x, torch.bfloat16)
    if padded != k and padded % 2 == 0:
        codes = codes[: n * padded // 2].view(n, padded // 2)
    elif padded != k and x.shape[-1:] == (k,):  # rows of the stream begin within a byte
        x, k = torch.nn.functional.pad(x, (0, padded - k)), padded
    text = layout_text(n, k, 4, UNSIGNED, 1, group_size, 1)
    weight = text, codes, scale.reshape(n, groups), constant(_eight, x)
    return run_plain_linear(x, _bias_beside(x, bias, torch.bfloat16), weight)


def _levels(x: Tensor, name: str, codes: Tensor) -> Tensor:
    levels = _beside(x, name, codes, torch.int8)
    if levels.shape != (16,):
        raise ValueError(f"{name} must have 16 values, got shape {list(levels.shape)}")
    return levels


def _expand_nibbles(packed: Tensor, levels: Tensor) -> Tensor:
    """The int8 level of each index, looked up two at a time."""
    pairs = torch.stack(torch.broadcast_tensors(levels, levels[:, None]), -1).view(torch.int16)
    rows = packed.reshape(-1, packed.shape[-1])
    step = slab_rows(rows.shape[1], _SLAB_ELEMENTS // 2)
    codes = rows.new_empty(rows.shape, dtype=torch.int16)
    for source, target in zip(rows.split(step), codes.split(step), strict=True):
        torch.index_select(pairs.view(-1), 0, source.int().view(-1), out=target.view(-1))
    return codes.view(torch.int8).view(*packed.shape[:-1], 2 * packed.shape[-1])


def _integer_product(
    codes: Tensor, x_scale: Tensor, weight: Arguments, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    steps = FLOAT, NO_INPUT_ACT, x_scale
    bias = _bias_beside(codes, bias, dtype)
    return run_linear(codes, bias, dtype, None, *weight, *NO_MORE_TENSORS, *steps)


def matmul_packed_w4a4_int8(
    packed_activations: Tensor,
    packed_weight_indices: Tensor,
    token_norms: Tensor,
    row_norms: Tensor,
    activation_codes: Tensor,
    weight_codes: Tensor,
    *,
    activation_scale: float,
    weight_scale: float,
    out_features: int,
    in_features: int,
    bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.bfloat16,
    tile_m: int = 128,
    tile_n: int = 128,
    async_packed: bool = False,
    weight_k_major: bool = False,
) -> Tensor:
    """The exact product of the int8 codes that two streams of 4-bit indices stand for, scaled.

    With `weight_k_major` the weight's bytes are [K / 2, N].
    """
    x = _beside(packed_activations, "packed_activations", packed_activations, torch.uint8)
    if in_features < 2 or x.ndim == 0 or 2 * x.shape[-1] != in_features:
        raise ValueError(
            f"packed_activations must be [..., K / 2] for an even K = {in_features}, "
            f"got shape {list(x.shape)}"
        )
    norms = _beside(x, "token_norms", token_norms, torch.float32)
    if norms.numel() != x.shape[:-1].numel():
        raise ValueError(
            f"token_norms must have one value for each of {x.shape[:-1].numel()} rows, "
            f"got shape {list(norms.shape)}"
        )
    weight = _codebook_weight(
        x,
        packed_weight_indices,
        _beside(x, "row_norms", row_norms, torch.bfloat16),
        _levels(x, "weight_codes", weight_codes),
        4,
        (out_features, in_features),
        tiles.TRANSPOSED if weight_k_major else tiles.ROWS,
    )
    codes = _expand_nibbles(x, _levels(x, "activation_codes", activation_codes))
    x_scale = norms.reshape(*x.shape[:-1], 1) * (activation_scale * weight_scale)
    return _integer_product(codes, x_scale, weight, bias, output_dtype)


def _quantize(
    x: Tensor,
    rotation: tuple[Tensor, Tensor],
    boundaries: Tensor,
    levels: Tensor,
    eps: float,
    inv_sqrt_block: float,
    block: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The level of each rotated value [..., K], and each row's norm [..., 1]."""
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if block is None:
        block = largest_hadamard_block(x.shape[-1])
    if not inv_sqrt_block > 0:
        raise ValueError(f"inv_sqrt_block must be positive, got {inv_sqrt_block}")
    boundaries = _beside(x, "boundaries", boundaries, torch.float32)
    # The core's rotation is orthonormal. Any further factor moves to the boundaries.
    factor = inv_sqrt_block * math.sqrt(block)
    if not math.isclose(factor, 1, rel_tol=1e-6):
        boundaries = boundaries / factor
    gather = _beside(x, "permutation", rotation[0], torch.int32)
    signs = _beside(x, "signs", rotation[1], torch.int8)
    steps = gather, signs, HADAMARD, block, boundaries, levels, eps
    result: tuple[Tensor, Tensor] = ops.call(ops.quantize_with_levels, x, *steps)
    return result


def _indices(device: torch.device) -> Tensor:
    return torch.arange(256, device=device).to(torch.uint8).view(torch.int8)


def quantize_activations_cpu(
    x: Tensor,
    permutation: Tensor,
    signs: Tensor,
    centroids: Tensor,
    boundaries: Tensor,
    *,
    eps: float,
    inv_sqrt_block: float,
    block_size: int,
) -> Tensor:
    """Each rotated row, rounded to centroids times its norm, in x's dtype and on any device."""
    ops.require_tensor("x", x)
    ops.require_int("block_size", block_size, 1)
    centroids = _beside(x, "centroids", centroids, torch.float32)
    boundaries = _beside(x, "boundaries", boundaries, torch.float32)
    count = centroids.numel()
    if not 2 <= count <= 256 or centroids.ndim != 1 or boundaries.shape != (count - 1,):
        raise ValueError(
            "centroids must have 2 to 256 values and boundaries one fewer, "
            f"got shapes {list(centroids.shape)} and {list(boundaries.shape)}"
        )
    # The core's codebooks have a power of two, and no unit vector reaches the added boundaries.
    size = max(1 << (count - 1).bit_length(), 4)
    if size != count:
        boundaries = torch.nn.functional.pad(boundaries, (0, size - count), value=1e30)
    levels = constant(_indices, x)[:size]
    indices, norms = _quantize(
        x, (permutation, signs), boundaries, levels, eps, inv_sqrt_block, block_size
    )
    # The indices and norms are a codebook weight, which the core can expand.
    k, table = x.shape[-1], torch.nn.functional.pad(centroids, (0, 256 - count))
    out = x.new_empty(x.shape)
    slabs = (each.reshape(-1, each.shape[-1]) for each in (indices, norms, out))
    for codes, scale, target in zip(*(each.split(slab_rows(k)) for each in slabs), strict=True):
        text = layout_text(len(codes), k, 8, TABLE, 1)
        target.copy_(ops.call(ops.dequantize, text, codes, scale, None, table))
    return out


def quantize_activations_packed_w4(
    x: Tensor,
    permutation: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    *,
    eps: float = 1e-12,
    inv_sqrt_block: float,
    threads: int = 256,
) -> tuple[Tensor, Tensor]:
    """The rotated rows' 4-bit indices [..., K / 2] and their norms [...], for any even K."""
    ops.require_tensor("x", x)
    if x.ndim and x.shape[-1] % 2:
        raise ValueError(f"x must have an even number of features, got {x.shape[-1]}")
    levels = constant(_indices, x)[:16]
    codes, norms = _quantize(x, (permutation, signs), boundaries, levels, eps, inv_sqrt_block)
    return tiles.join_nibbles(codes.view(torch.uint8)), norms.squeeze(-1)


def quantize_activations_int8(
    x: Tensor,
    permutation: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    codes: Tensor,
    *,
    eps: float = 1e-12,
    inv_sqrt_block: float,
    threads: int = 256,
) -> tuple[Tensor, Tensor]:
    """`codes[index]` for the rotated rows [..., K] and their norms [...], for any K."""
    ops.require_tensor("x", x)
    levels = _levels(x, "codes", codes)
    values, norms = _quantize(x, (permutation, signs), boundaries, levels, eps, inv_sqrt_block)
    return values.contiguous(), norms.squeeze(-1)


def _integer_layer(layer: Any, x: Tensor) -> Tensor:
    """An OrbitQuantLinear's forward pass on its int8 surrogates."""
    layer._ensure_derived_constants(x.device)
    constants = layer._activation_kernel_constant_tensors(x.device)
    x_levels, x_step, weight_levels, weight_step = layer._int8_surrogate_constants(x.device)
    codes, norms = _quantize(
        x,
        (constants["permutation"], constants["signs"]),
        constants["boundaries"],
        x_levels,
        layer.activation_eps,
        layer.rotation.normalization,
        layer.rotation.block_size,
    )
    shape = (layer.out_features, layer.in_features)
    weight = _codebook_weight(
        x, layer.packed_weight_indices, layer.row_norms, weight_levels, layer.weight_bits, shape
    )
    bias = layer._bias_for(x.device, x.dtype)
    return _integer_product(codes, norms.mul_(x_step * weight_step), weight, bias, x.dtype)


def install() -> None:
    """Becomes OrbitQuant's native kernel package in this process, so that it downloads none."""
    _HOST.check_version()
    loader = _HOST.load("kernels.native_packed_matmul")
    _HOST.find("kernels.native_packed_matmul", "_NATIVE_KERNEL")
    forget_failures = _HOST.find("layers", "_clear_packed_matmul_probe_cache")
    layer_class = _HOST.find("layers", "OrbitQuantLinear")
    for method in ("_forward_impl", "_int8_surrogate_constants", "_bias_for"):
        _HOST.find("layers", f"OrbitQuantLinear.{method}")

    # On a GPU OrbitQuant gives these layers' products to Triton or cuBLAS, past its own package.
    def forward(self: Any, x: Tensor) -> Any:
        if not (
            "cuda" in NATIVE_DEVICES
            and x.is_cuda
            and x.dtype in (torch.float16, torch.bfloat16)
            and self.runtime_mode in ("auto_fused", "native_packed_matmul")
            and self.packed_weight_indices is not None
            and self.weight_bits in (2, 4)
            and self.activation_bits == 4
        ):
            return NotImplemented
        self.last_effective_runtime_mode = "native_packed_matmul"
        self.last_activation_kernel_backend = "bitroof"
        self.last_forward_device_type = "cuda"
        return _integer_layer(self, x)

    uninstall()
    this = sys.modules[__name__]
    # Whoever has imported OrbitQuant's own package by this name keeps it.
    if sys.modules.setdefault(_PACKAGE, this) is this:
        _patches.callback(sys.modules.pop, _PACKAGE, None)
    _patches.callback(forget_failures)
    _patches.replace(loader, "_NATIVE_KERNEL", this)
    _patches.precede(layer_class, "_forward_impl", forward)
    forget_failures()


def uninstall() -> None:
    """Undoes `install`."""
    _patches.close()
