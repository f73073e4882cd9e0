"""bitroof.linear and bitroof.plan."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from bitroof import ops
from bitroof.weight import Weight


class Plan(NamedTuple):
    kernel: str
    scratch_bytes: int


class _DifferentiableLinear(torch.autograd.Function):
    @staticmethod
    def forward(*call: Any) -> Any:
        return ops.linear(*call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout = inputs[4]
        ctx.save_for_backward(*inputs[5:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = ops.input_gradient(grad, ctx.layout, *tensors)
        if ctx.needs_input_grad[1]:
            bias_grad = grad[None].flatten(0, -2).sum(0, dtype=torch.float32)
        return x_grad, bias_grad, None, None, None, *[None] * len(tensors)


def _needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    # The Function refuses forward-mode tangents, which the bare operator would silently drop.
    return forward_ad._current_level >= 0


def _check_types(x: object, bias: object, out_dtype: object, scratch_limit: object) -> None:
    ops.require_tensor("x", x)
    if bias is not None:
        ops.require_tensor("bias", bias)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    if scratch_limit is not None:
        ops.require_int("scratch_limit", scratch_limit, 0)


def check_options(w: object, activations: object) -> None:
    if not isinstance(w, Weight):
        raise TypeError(
            f"w must be a bitroof.Weight, as from bitroof.quantize, got {type(w).__name__}"
        )
    check_activations(activations)


def check_activations(activations: object) -> None:
    if activations != "float":
        raise ValueError(f'activations must be "float", got {activations!r}')


def run_linear(*call: Any) -> Tensor:
    """The hot path: Python's own checks run only once the operator has refused the call."""
    try:
        needs_gradient = _needs_gradient(call[0], call[1])
        y: Tensor = _DifferentiableLinear.apply(*call) if needs_gradient else ops.linear(*call)
    except (RuntimeError, AttributeError) as error:
        _check_types(*call[:4])
        ops.reraise(error)
    return y


def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Tensor:
    """Returns `x @ W.T + bias`, of shape [..., N], summed in float32.

    Args:
        x: [..., K] in float16, bfloat16 or float32, with any strides.
        w: The N x K weight.
        bias: [N], in any of the three dtypes.
        activations: Must be "float".
        out: Receives the result. It may not overlap x, and gets no gradient.
        out_dtype: The result's dtype; by default that of `out`, or else of x.
        scratch_limit: The most temporary memory to use, in bytes; by default 64 MiB.
    """
    check_options(w, activations)
    if out is None:
        return run_linear(x, bias, out_dtype, scratch_limit, *w.arguments)
    _check_types(x, bias, out_dtype, scratch_limit)
    ops.require_tensor("out", out)
    if _needs_gradient(x, bias) or _needs_gradient(out, None):
        raise ValueError("out cannot carry a gradient, but x, bias or out requires one")
    ops.call(ops.linear_out, out, x, bias, out_dtype, scratch_limit, *w.arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def plan(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Plan:
    """The kernel that `linear` would run for these arguments, and the scratch it would take."""
    check_options(w, activations)
    _check_types(x, bias, out_dtype, scratch_limit)
    return Plan(*ops.call(ops.plan, x, bias, out_dtype, scratch_limit, *w.arguments))
