"""What the operators do beyond the compiled kernels: other devices, tracing and autocast.

Each is a registration with torch's dispatcher, so a plain call pays nothing for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitroof import expand, ops, portable
from bitroof.activations import INT8, Steps, empty_quantized
from bitroof.layout import FLOAT_DTYPES, WEIGHT_ARGUMENTS, Layout


def _plain_linear(x: Tensor, bias: Tensor | None, *weight: Any) -> Any:
    return ops.linear(x, bias, None, None, *weight)


def _linear_out_without_lora(out: Tensor, hidden: Tensor, up: Tensor, *call: Any) -> bool:
    ops.linear_out(out, *call)
    return False


PORTABLE_OPERATORS: dict[str, Callable[..., Any]] = {
    "linear": portable.linear,
    "plain_linear": _plain_linear,
    "linear_out": portable.linear_out,
    "linear_out_with_lora": _linear_out_without_lora,
    "plan": portable.plan,
    "dequantize": portable.dequantize,
    "transform": portable.transform,
    "quantize_activations": portable.quantize_activations,
    "quantize_with_levels": portable.quantize_with_levels,
}

_AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "mps": "AutocastMPS",
    "xpu": "AutocastXPU",
}


def _check_without_data(out: Tensor | None, *call: Any) -> None:
    """Traced shapes may be symbolic, so traced calls are checked when they run."""
    if any(isinstance(argument, Tensor) and argument.is_meta for argument in (out, *call)):
        ops.check_linear(out, *call)


def _fake_linear(
    x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, limit: int | None, *weight: Any
) -> Tensor:
    _check_without_data(None, x, bias, out_dtype, limit, *weight)
    return x.new_empty((*x.shape[:-1], Layout.parse(weight[0]).n), dtype=out_dtype)


def _fake_input_gradient(grad: Tensor, text: str, *parts: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], Layout.parse(text).k))


def _fake_quantize_activations(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _check_without_data(None, x, None, None, None, *rest)
    return empty_quantized(x, Layout.parse(rest[0]).k, Steps(*rest[WEIGHT_ARGUMENTS:]).activations)


def _fake_quantize_with_levels(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_quantized(x, x.shape[-1], INT8)


def _autocast(operator: Any, device_type: str, x: Tensor, *rest: Any) -> Any:
    """Casts x alone: torch.library.register_autocast would round the scales too."""
    if x.dtype in FLOAT_DTYPES and x.device.type == device_type:
        x = x.to(torch.get_autocast_dtype(device_type))
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(x, *rest)
    finally:
        torch.set_autocast_enabled(device_type, True)


def _register() -> torch.library.Library:
    library = torch.library.Library("bitroof", "FRAGMENT")
    for name, function in {**PORTABLE_OPERATORS, "input_gradient": expand.input_gradient}.items():
        library.impl(name, function, "CompositeExplicitAutograd")
    library.impl("differentiable_linear", ops.linear, "CompositeExplicitAutograd")
    for operator in (ops.linear, ops.plain_linear, ops.differentiable_linear):
        for device_type, key in _AUTOCAST_KEYS.items():
            library.impl(operator, functools.partial(_autocast, operator, device_type), key)
        fake = _plain_linear if operator is ops.plain_linear else _fake_linear
        torch.library.register_fake(operator, fake, lib=library)
    torch.library.register_fake(ops.linear_out, _check_without_data, lib=library)
    torch.library.register_fake(ops.input_gradient, _fake_input_gradient, lib=library)
    torch.library.register_fake(ops.quantize_activations, _fake_quantize_activations, lib=library)
    torch.library.register_fake(ops.quantize_with_levels, _fake_quantize_with_levels, lib=library)
    return library


_library = _register()  # registrations last as long as this object
