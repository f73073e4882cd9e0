"""bitroof.linear, bitroof.quantize_activations and bitroof.plan."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitroof import lora as low_rank
from bitroof import ops
from bitroof.activations import FLOAT, INPUT_ACTS, NO_INPUT_ACT, check_activations, check_input_act
from bitroof.autograd import (
    autocast_input,
    may_need_gradient,
    needs_gradient,
    run_linear,
    run_plain_linear,
)
from bitroof.shared_input import QuantizedActivations, TransformIdentity, version_of
from bitroof.weight import Weight


class Plan(NamedTuple):
    kernel: str
    scratch_bytes: int


def _check_weight(w: object) -> None:
    if not isinstance(w, Weight):
        raise TypeError(
            f"w must be a bitroof.Weight, as from bitroof.quantize, got {type(w).__name__}"
        )


def check_options(w: Weight, activations: object) -> None:
    """Refuses now a mode that calls with this weight would refuse later."""
    _check_weight(w)
    mode = check_activations(activations)
    if mode != FLOAT:
        x = torch.empty(0, w.shape[1], dtype=torch.float32, device=w.device)
        ops.call(ops.check_linear, None, x, None, None, None, *w.arguments, mode)


def linear(
    x: Tensor | QuantizedActivations,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    input_act: str | None = None,
    lora: Sequence[low_rank.Adapter] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Tensor:
    """Returns `input_act(x) @ W.T + bias`, of shape [..., N], summed in float32 or exactly.

    Args:
        x: [..., K] in float16, bfloat16 or float32, with any strides; or the result of
            `quantize_activations`.
        w: The N x K weight.
        bias: [N], in any of the three dtypes.
        activations: How each row of x enters the product: as it is ("float"), or quantized to
            "int8", "fp8", or OrbitQuant's codebook of "orbit2" to "orbit8".
        input_act: "gelu_tanh", or "swiglu" for an x of [..., 2K] that holds gate and then up.
        lora: Adapters (down [r, K], up [N, r], strength). Each adds
            `strength * input_act(x) @ down.T @ up.T`, from the unquantized, unrotated input.
        out: Receives the result. It may not overlap x, and gets no gradient.
        out_dtype: The result's dtype; by default that of `out`, or else of x.
        scratch_limit: The most temporary memory to use, in bytes; by default 64 MiB.
    """
    if lora == () and out is None and type(w) is Weight and not isinstance(x, QuantizedActivations):
        if activations == "float" and (input_act, out_dtype, scratch_limit) == (None, None, None):
            return run_plain_linear(x, bias, w.arguments)
        steps = check_activations(activations), check_input_act(input_act)
        return run_linear(x, bias, out_dtype, scratch_limit, *w.arguments, *steps)

    _check_weight(w)
    adapters = low_rank.check_adapters(lora, w)
    if out is not None:
        ops.require_tensor("out", out)
        out_dtype = out_dtype or (out.dtype if isinstance(x, QuantizedActivations) else None)
        if needs_gradient(out, None) or low_rank.require_gradient(adapters):
            raise ValueError("out cannot carry a gradient, but it or an adapter requires one")
    elif isinstance(x, Tensor):
        x = autocast_input(x)
    call = _operator_arguments(x, w, bias, activations, input_act, out_dtype, scratch_limit)
    if not adapters and out is not None:
        return _multiply(out, *call)
    if not adapters:
        if isinstance(x, Tensor) or call[0] is x.codes:  # which autocast would not change
            return run_linear(*call)
        with _without_autocast(w.device.type):
            return run_linear(*call)

    if isinstance(x, QuantizedActivations):
        input_act, x = x.input_act, x.unchanged_source()
    with _without_autocast(w.device.type):
        if may_need_gradient(x, bias) or low_rank.require_gradient(adapters) or _is_traced():
            y = low_rank.added(_multiply(out, *call), x, INPUT_ACTS[input_act], adapters)
            return y if out is None else out.copy_(y)
        return _written(low_rank.multiply(out, call, x, INPUT_ACTS[input_act], adapters))


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def _multiply(out: Tensor | None, *call: Any) -> Tensor:
    if out is None:
        return run_linear(*call)
    if needs_gradient(call[0], call[1]):
        raise ValueError("out cannot carry a gradient, but x or bias requires one")
    ops.call(ops.linear_out, out, *call)
    return _written(out)


def _written(out: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def _operator_arguments(
    x: Tensor | QuantizedActivations,
    w: Weight,
    bias: Tensor | None,
    activations: str,
    input_act: str | None,
    out_dtype: torch.dtype | None,
    scratch_limit: int | None,
) -> tuple[Any, ...]:
    mode, act = check_activations(activations), check_input_act(input_act)
    if not isinstance(x, QuantizedActivations):
        ops.check_call_types(x, bias, out_dtype, scratch_limit)
        return x, bias, out_dtype, scratch_limit, *w.arguments, mode, act

    ops.check_call_types(x.source, bias, out_dtype, scratch_limit)
    if activations not in ("float", x.activations):
        raise ValueError(
            f"activations must be {x.activations!r}, to which x was quantized, got {activations!r}"
        )
    if input_act is not None:
        raise ValueError(
            f"input_act must be None for a quantized x, got {input_act!r}: "
            "give it to quantize_activations"
        )
    rest = (bias, out_dtype or x.dtype, scratch_limit, *w.arguments)
    if x.transform.confirm(TransformIdentity.of(w)) and not may_need_gradient(x.source, None):
        return x.codes, *rest, FLOAT, NO_INPUT_ACT, x.scale
    return x.unchanged_source(), *rest, check_activations(x.activations), INPUT_ACTS[x.input_act]


def quantize_activations(
    x: Tensor, w: Weight, activations: str, *, input_act: str | None = None
) -> QuantizedActivations:
    """Quantizes x once for all the weights that have w's transform, such as those of Q, K and V.

    `linear` and `Linear` take the result in place of x. The arguments are those of `linear`.
    """
    _check_weight(w)
    ops.require_tensor("x", x)
    mode, act = check_activations(activations), check_input_act(input_act)
    if mode == FLOAT:
        raise ValueError('activations must be "int8", "fp8" or "orbit2" to "orbit8", got "float"')
    x = autocast_input(x)
    codes, scale = ops.call(ops.quantize_activations, x.detach(), *w.arguments, mode, act)
    return QuantizedActivations(
        codes, scale, activations, input_act, x, version_of(x), TransformIdentity.of(w)
    )


def plan(
    x: Tensor | QuantizedActivations,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    input_act: str | None = None,
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Plan:
    """The kernel that `linear` would run for these arguments, and the scratch it would take."""
    _check_weight(w)
    call = _operator_arguments(x, w, bias, activations, input_act, out_dtype, scratch_limit)
    return Plan(*ops.call(ops.plan, *call))
