"""Gradients of the product, in eager calls, recorded graphs and torch.func's transforms.

A Python kernel on the dispatcher's Autograd key would double the cost of a call. So `ops.linear`
has none, and `run_linear` attaches a gradient only where one is or may later be needed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _DisableAutocast,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from bitroof import ops
from bitroof.activations import NO_INPUT_ACT, Steps, activate_backward
from bitroof.layout import FLOAT_DTYPES, WEIGHT_ARGUMENTS

_LAYOUT = 4  # after x, bias, out_dtype and scratch_limit
_STEPS = _LAYOUT + WEIGHT_ARGUMENTS
# What an operator's own __call__ forwards to, at the price of a Python frame.
_linear, _plain_linear = (getattr(op, "_op", op) for op in (ops.linear, ops.plain_linear))


def autocast_input(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # which is slower
    cast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in FLOAT_DTYPES
    return x.to(torch.get_autocast_dtype(kind)) if cast else x


def _run_under_autocast(operator: Any, x: Tensor, *rest: Any) -> Tensor:
    """Goes round the operator's autocast kernel, as entering Python again would treble the cost."""
    x = autocast_input(x)
    with _DisableAutocast():
        y: Tensor = operator(x, *rest)
    return y


class _Linear(torch.autograd.Function):
    """The gradient passes straight through a quantizer of activations."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*call: Any) -> Any:
        return ops.linear(*call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout, ctx.input_act = inputs[_LAYOUT], Steps(*inputs[_STEPS:]).input_act
        x = inputs[0] if ctx.input_act != NO_INPUT_ACT else None
        ctx.save_for_backward(x, *inputs[_LAYOUT + 1 : _STEPS])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[_LAYOUT:]):
            raise NotImplementedError("w is frozen, but one of its tensors requires a gradient")
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x, *tensors = ctx.saved_tensors
            x_grad = ops.input_gradient(grad, ctx.layout, *tensors)
            if x is not None:
                x_grad = activate_backward(x_grad, x, ctx.input_act)
        if ctx.needs_input_grad[1]:
            bias_grad = grad[None].flatten(0, -2).sum(0, dtype=torch.float32)
        return x_grad, bias_grad, *[None] * (len(ctx.needs_input_grad) - 2)


class _EagerLinear(torch.autograd.Function):
    """With a setup_context, which torch.func needs, apply inspects a signature on every call."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        y = _run_under_autocast(_linear, *call) if _is_any_autocast_enabled() else _linear(*call)
        _Linear.setup_context(ctx, call, y)
        return y

    backward: Any = staticmethod(_Linear.backward)


class _RecordedLinear(_Linear):
    """Stays one operator when a graph is decomposed, and so keeps its gradient."""

    @staticmethod
    def forward(*call: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return ops.differentiable_linear(*call)


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    # The Function refuses forward-mode tangents, which the bare operator would silently drop.
    return forward_ad._current_level >= 0


def _choose_operator(x: Tensor, bias: Tensor | None) -> Any:
    """None for an eager call without gradients."""
    # Under vmap a tensor does not say whether it requires a gradient.
    transformed = _are_functorch_transforms_active()
    # torch.compile traces again when a gradient is first needed. The other recorders never do.
    if is_dynamo_compiling():
        if is_exporting() or (transformed and torch.is_grad_enabled() and not x.requires_grad):
            return ops.differentiable_linear
        return _Linear.apply if needs_gradient(x, bias) else ops.linear
    if transformed and torch.is_grad_enabled():
        return _Linear.apply
    if _len_torch_dispatch_stack() or _get_tracing_state() or isinstance(x, Proxy):
        return ops.differentiable_linear
    if needs_gradient(x, bias):
        return _Linear.apply if transformed else _EagerLinear.apply
    return None


def may_need_gradient(x: Tensor, bias: Tensor | None) -> bool:
    """Whether a gradient is needed now, or may be when a recorded graph runs."""
    operator = _choose_operator(x, bias)
    return operator is not None and operator is not ops.linear


def run_linear(*call: Any) -> Tensor:
    """The hot path: Python's own checks run only once the operator has refused the call."""
    try:
        operator = _choose_operator(call[0], call[1])
        if operator is not None:
            y: Tensor = operator(*call)
        elif _is_any_autocast_enabled():
            y = _run_under_autocast(_linear, *call)
        else:
            y = _linear(*call)
    except (RuntimeError, AttributeError) as error:
        ops.check_call_types(*call[:4])
        ops.reraise(error)
    return y


def run_plain_linear(x: Tensor, bias: Tensor | None, weight: tuple[Any, ...]) -> Tensor:
    """As `run_linear` without options, which are worth a microsecond to leave out."""
    try:
        operator = _choose_operator(x, bias)
        if operator is not None:
            y: Tensor = operator(x, bias, None, None, *weight)
        elif _is_any_autocast_enabled():
            y = _run_under_autocast(_plain_linear, x, bias, *weight)
        else:
            y = _plain_linear(x, bias, *weight)
    except (RuntimeError, AttributeError) as error:
        ops.check_call_types(x, bias, None, None)
        ops.reraise(error)
    return y


def _batched(
    function: Callable[..., Tensor], info: Any, dims: tuple[int | None, ...], *call: Any
) -> tuple[Tensor, int]:
    """vmap's rule: one call if only x is batched, and otherwise one for each member."""
    if dims[0] is not None and all(dim is None for dim in dims[1:]):
        return function(call[0].movedim(dims[0], 0), *call[1:]), 0

    def member(index: int) -> list[Any]:
        return [a if d is None else a.select(d, index) for a, d in zip(call, dims, strict=True)]

    return torch.stack([function(*member(index)) for index in range(info.batch_size)]), 0


def _batched_quantizer(
    info: Any, dims: tuple[int | None, ...], x: Tensor, *rest: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    if dims[0] is None or any(dim is not None for dim in dims[1:]):
        raise NotImplementedError("quantize_activations can be mapped over x only")
    return ops.quantize_activations(x.movedim(dims[0], 0), *rest), (0, 0)


def _register() -> torch.library.Library:
    library = torch.library.Library("bitroof", "FRAGMENT")
    products = ("linear", "plain_linear", "linear_out", "linear_out_with_lora", "input_gradient")
    for name in (*products, "quantize_activations", "quantize_with_levels"):
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl("differentiable_linear", _RecordedLinear.apply, "Autograd")
    for operator in (ops.linear, ops.plain_linear, ops.input_gradient):
        torch.library.register_vmap(operator, partial(_batched, operator), lib=library)
    torch.library.register_vmap(ops.quantize_activations, _batched_quantizer, lib=library)
    return library


_library = _register()  # registrations last as long as this object
