"""From a host's tensors to the operators' arguments, anew on every call.

Unlike the constructors of `Weight`, these read no data, so they neither wait for a device nor break
a graph. The operators check the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitroof import ops, tiles
from bitroof.layout import CONVROT, E4M3, E5M2, NO_ROTATION, SIGNED, TABLE, layout_text

Arguments = tuple[Any, ...]

# A weight's tensors after its table, for calls that go on with activations or input_act.
NO_MORE_TENSORS = (None, None, None, None)

BYTE_TYPES = {
    torch.int8: SIGNED,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e4m3fnuz: TABLE,
}


# Elsewhere bitroof has only its portable path, which a host's own code may well beat.
NATIVE_DEVICES = frozenset({"cpu", "cuda"} if torch.ops.bitroof.runs_on_cuda() else {"cpu"})

_constants: dict[tuple[object, torch.device], Tensor] = {}


def constant(make: Callable[[torch.device], Tensor], like: Tensor) -> Tensor:
    """`make(device)`, kept from one call to the next unless a graph is being recorded."""
    device = like.device
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return make(device)
    if (make, device) not in _constants:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            return make(device)
        with torch.inference_mode(False):  # a later caller may need gradients
            # A blocking copy, so that every stream may read the result.
            _constants[make, device] = make(torch.device("cpu")).to(device)
    return _constants[make, device]


def _fnuz_values(device: torch.device) -> Tensor:
    """Tables are finite, so the one NaN, which no quantizer writes, reads as zero."""
    codes = torch.arange(256, device=device).to(torch.uint8)
    return codes.view(torch.float8_e4m3fnuz).float().nan_to_num(0)


def row_scales(name: str, scale: Tensor, n: int) -> tuple[Tensor, int]:
    """A grid of one column, and the rows that each of its values spans."""
    ops.require_tensor(name, scale)
    count = scale.numel()
    if count not in (1, n):
        raise ValueError(f"{name} must have 1 or N = {n} values, got shape {list(scale.shape)}")
    if scale.requires_grad:
        scale = scale.detach()
    return scale if scale.shape == (count, 1) else scale.reshape(count, 1), 0 if count == 1 else 1


def byte_weight(
    weight: Tensor,
    scale: Tensor,
    group: int = 0,
    names: tuple[str, str] = ("weight", "scale"),
    dtypes: tuple[torch.dtype, ...] = tuple(BYTE_TYPES),
) -> Arguments:
    """Int8 or FP8 codes [N, K] with a scale for each row or one in all, in ConvRot's `group`."""
    ops.require_tensor(names[0], weight)
    dtype = weight.dtype
    if dtype not in dtypes:
        raise TypeError(f"{names[0]} must be {' or '.join(map(str, dtypes))}, got {dtype}")
    if weight.ndim != 2:
        raise ValueError(f"{names[0]} must be [N, K], got shape {list(weight.shape)}")
    n, k = weight.shape
    grid, group_rows = row_scales(names[1], scale, n)
    codes = weight if dtype == torch.int8 else weight.view(torch.uint8)
    order = tiles.ROWS
    if not codes.is_contiguous():
        if codes.T.is_contiguous():
            codes, grid, order = codes.T, grid.T, tiles.TRANSPOSED
        elif codes.stride(1) != 1 or codes.stride(0) < k:
            codes = codes.contiguous()
    code_type = BYTE_TYPES[dtype]
    rotation = CONVROT if group else NO_ROTATION
    text = layout_text(n, k, 8, code_type, group_rows, rotation=rotation, block=group, order=order)
    return text, codes, grid, None, constant(_fnuz_values, codes) if code_type == TABLE else None


def as_vector(bias: Tensor | None) -> Tensor | None:
    """Hosts count a bias's values, whatever its shape."""
    return bias.reshape(-1) if isinstance(bias, Tensor) and bias.ndim != 1 else bias
