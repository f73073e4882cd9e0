"""What may happen to x before the product: an input activation, and quantizing each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from bitroof.layout import ALIGNMENT

# bitroof_activations and bitroof_input_act of bitroof.h. "orbitB" has the number B.
FLOAT, INT8, FP8 = 0, 1, 9
ACTIVATIONS = {"float": FLOAT, "int8": INT8, "fp8": FP8} | {f"orbit{b}": b for b in range(2, 9)}
NO_INPUT_ACT, GELU_TANH, SWIGLU = range(3)
INPUT_ACTS = {None: NO_INPUT_ACT, "gelu_tanh": GELU_TANH, "swiglu": SWIGLU}


class Steps(NamedTuple):
    """The arguments that follow the weight in the operators. With `x_scale`, x is quantized."""

    activations: int = FLOAT
    input_act: int = NO_INPUT_ACT
    x_scale: Tensor | None = None


def check_activations(activations: object) -> int:
    if not isinstance(activations, str) or activations not in ACTIVATIONS:
        raise ValueError(
            f'activations must be "float", "int8", "fp8" or "orbit2" to "orbit8", '
            f"got {activations!r}"
        )
    return ACTIVATIONS[activations]


def check_input_act(input_act: object) -> int:
    if not (input_act is None or isinstance(input_act, str)) or input_act not in INPUT_ACTS:
        raise ValueError(f'input_act must be "gelu_tanh", "swiglu" or None, got {input_act!r}')
    return INPUT_ACTS[input_act]


def activate(x: Tensor, input_act: int) -> Tensor:
    if input_act == SWIGLU:
        gate, up = x.chunk(2, -1)
        return silu(gate) * up
    return gelu(x, approximate="tanh") if input_act == GELU_TANH else x


def activate_backward(grad: Tensor, x: Tensor, input_act: int) -> Tensor:
    """The gradient of x, given that of `activate(x)`."""
    dtype = torch.promote_types(grad.dtype, x.dtype)
    grad, x = grad.to(dtype), x.to(dtype)
    if input_act == SWIGLU:
        gate, up = x.chunk(2, -1)
        return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * silu(gate)], -1)
    result: Tensor = torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    return result


def empty_quantized(x: Tensor, k: int, activations: int) -> tuple[Tensor, Tensor]:
    """Codes and scales for the rows of x, laid out as the compiled operators lay them out."""
    dtype = torch.float8_e4m3fn if activations == FP8 else torch.int8
    padded = x.new_empty((*x.shape[:-1], k + -k % ALIGNMENT), dtype=torch.uint8)
    return padded.view(dtype)[..., :k], x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
