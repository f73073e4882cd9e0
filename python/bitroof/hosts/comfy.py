"""A backend for comfy-kitchen, which runs ComfyUI's quantized layers."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bitroof import ops
from bitroof.activations import FLOAT, INPUT_ACTS, INT8, NO_INPUT_ACT, check_input_act
from bitroof.autograd import run_linear, run_plain_linear
from bitroof.hosts.patching import Host, Patches, in_front_of
from bitroof.hosts.weights import (
    NATIVE_DEVICES,
    NO_MORE_TENSORS,
    as_vector,
    byte_weight,
    row_scales,
)
from bitroof.layout import CONVROT, FLOAT_DTYPES, SIGNED, layout_text

__all__ = ["convrot_w4a4_linear", "fp8_linear", "install", "int8_linear", "uninstall"]

BACKEND = "bitroof"

_HOST = Host("comfy-kitchen", "comfy_kitchen", ("0.2",))
_patches = Patches()
_NAMES = ("weight", "weight_scale")
_INT8 = (torch.int8,)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """W8A8: each row of `rot(input_act(x))` is quantized to int8.

    "gelu_tanh" and "swiglu" happen inside the quantizer. "rms_norm" and the final
    `residual + residual_scale * y` are passes of their own.
    """
    if residual is not None and residual_scale is None:
        raise ValueError("residual needs a residual_scale, got None")
    if input_act == "rms_norm":
        if input_act_weight is None:
            raise ValueError('input_act "rms_norm" needs an input_act_weight, got None')
        x = torch.nn.functional.rms_norm(
            x, x.shape[-1:], input_act_weight.to(x.dtype), input_act_eps
        )
    act = NO_INPUT_ACT if input_act in ("none", "rms_norm") else check_input_act(input_act)
    if convrot:
        ops.require_int("convrot_groupsize", convrot_groupsize, 1)
    arguments = byte_weight(
        weight, weight_scale, convrot_groupsize if convrot else 0, _NAMES, _INT8
    )
    dtype = out_dtype or torch.bfloat16
    y = run_linear(x, as_vector(bias), dtype, None, *arguments, *NO_MORE_TENSORS, INT8, act)
    if residual is None or residual_scale is None:
        return y
    return torch.addcmul(residual.to(y.dtype), y, residual_scale.to(y.dtype))


def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    linear_dtype: str = "int4",
) -> Tensor:
    """Rotated signed nibbles [N, K / 2] with a scale for each row.

    Activations become int8 for either `linear_dtype`, as they do in comfy-kitchen from Hopper on.
    """
    if linear_dtype not in ("int4", "int8"):
        raise ValueError(f'linear_dtype must be "int4" or "int8", got {linear_dtype!r}')
    ops.require_tensor("qweight", qweight)
    ops.require_int("convrot_groupsize", convrot_groupsize, 1)
    if qweight.ndim != 2:
        raise ValueError(f"qweight must be [N, K / 2], got shape {list(qweight.shape)}")
    n, k = qweight.shape[0], 2 * qweight.shape[1]
    scale, group_rows = row_scales("wscales", wscales, n)
    text = layout_text(n, k, 4, SIGNED, group_rows, rotation=CONVROT, block=convrot_groupsize)
    weight = text, qweight.contiguous(), scale, None, None, *NO_MORE_TENSORS
    return run_linear(x, as_vector(bias), None, None, *weight, INT8)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`x @ (weight * weight_scale).T + bias`. With `input_scale`, x is e4m3 codes of that scale."""
    arguments = byte_weight(weight, weight_scale, 0, _NAMES, _FP8)
    if input_scale is not None:
        if input_scale.numel() != 1:
            raise ValueError(f"input_scale must be one value, got shape {list(input_scale.shape)}")
        steps = FLOAT, NO_INPUT_ACT, input_scale.float().reshape(1).expand(*x.shape[:-1], 1)
        dtype = out_dtype or torch.bfloat16
        return run_linear(x, as_vector(bias), dtype, None, *arguments, *NO_MORE_TENSORS, *steps)
    if out_dtype is None:
        return run_plain_linear(x, as_vector(bias), arguments)
    return run_linear(x, as_vector(bias), out_dtype, None, *arguments)


def _call_rule(function: Callable[..., Tensor], result: Any) -> Callable[[Mapping[str, Any]], Any]:
    """Declines what a later comfy-kitchen may add, and operands on several devices."""
    known = inspect.signature(function).parameters.keys()

    def rule(call: Mapping[str, Any]) -> Any:
        device = call["x"].device if "x" in call else None
        for name, value in call.items():
            if name not in known:
                return result.fail(name, "is unknown to bitroof")
            if isinstance(value, Tensor) and device is not None and value.device != device:
                return result.fail(name, f"must be on {device}, got {value.device}")
        if call.get("input_act") not in (*INPUT_ACTS, "none", "rms_norm"):
            return result.fail("input_act", f"{call['input_act']!r} is unknown to bitroof")
        return result.ok()

    return rule


def _register_backend() -> None:
    registry = _HOST.find("registry", "registry")
    priority = _HOST.find("registry", "registry._priority")
    constraints = _HOST.find("constraints", "FunctionConstraints")
    parameter = _HOST.find("constraints", "ParamConstraint")
    result = _HOST.find("constraints", "ValidationResult")
    floats = parameter(dtypes=frozenset(FLOAT_DTYPES))
    operands: dict[Callable[..., Tensor], dict[str, Any]] = {
        int8_linear: {
            "x": floats,
            "weight": parameter(dtypes=frozenset(_INT8)),
            "out_dtype": floats,
        },
        convrot_w4a4_linear: {"x": floats},
    }
    capabilities = {
        function.__name__: constraints(
            params=own, default_devices=NATIVE_DEVICES, call_rules=(_call_rule(function, result),)
        )
        for function, own in operands.items()
    }
    registry.register(BACKEND, sys.modules[__name__], capabilities)
    registry.enable(BACKEND)
    registry.set_priority([BACKEND, *(name for name in priority if name != BACKEND)])
    _patches.callback(registry.disable, BACKEND)  # it has no way to unregister


def _register_fp8() -> None:
    """FP8 products go past the registry, to handlers of torch's operators."""
    quantized = _HOST.find("tensor.base", "QuantizedTensor")
    handlers = _HOST.find("tensor.base", "_LAYOUT_DISPATCH_TABLE")
    register = _HOST.find("tensor.base", "register_layout_op")
    layout = _HOST.find("tensor.fp8", "TensorCoreFP8Layout")
    is_enabled = functools.partial(_HOST.find("registry", "registry.is_available"), BACKEND)

    def is_fp8(tensor: Any) -> bool:
        return isinstance(tensor, quantized) and issubclass(tensor.layout_cls, layout)

    def product(x: Any, weight: Any, bias: Any = None, *, transposed: bool = False) -> Any:
        if not (is_enabled() and is_fp8(weight) and weight._qdata.ndim == 2):
            return NotImplemented
        codes, scale = layout.get_plain_tensors(weight)
        codes, dtype, x_scale = codes.T if transposed else codes, x.dtype, None
        if is_fp8(x) and x._qdata.dtype == torch.float8_e4m3fn:
            x, x_scale = layout.get_plain_tensors(x)
        if (
            isinstance(x, quantized)
            or isinstance(bias, quantized)
            or dtype not in FLOAT_DTYPES
            or codes.dtype not in _FP8
            or codes.device.type not in NATIVE_DEVICES
            or any(each is not None and each.numel() != 1 for each in (scale, x_scale))
            or any(each is not None and each.device != x.device for each in (scale, x_scale))
            or (bias is not None and bias.shape != codes.shape[:1])
        ):
            return NotImplemented
        with torch.no_grad():  # autograd has recorded torch's operator already
            return fp8_linear(x, codes, scale, bias, None if x_scale is None else dtype, x_scale)

    def handler(attempt: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tensor, args, kwargs: NotImplemented if kwargs else attempt(*args)

    attempts: dict[Any, Callable[..., Any]] = {
        torch.ops.aten.linear.default: product,
        torch.ops.aten.mm.default: functools.partial(product, transposed=True),
        torch.ops.aten.addmm.default: lambda bias, x, w: product(x, w, bias, transposed=True),
    }
    for operator, attempt in attempts.items():
        original = handlers[operator][layout]
        register(operator, layout)(in_front_of(original, handler(attempt)))
        _patches.callback(register(operator, layout), original)


def install() -> None:
    """Makes "bitroof" comfy-kitchen's first backend. Its `disable_backend` also covers FP8."""
    _HOST.check_version()
    uninstall()
    _register_fp8()
    _register_backend()


def uninstall() -> None:
    """Undoes `install`."""
    _patches.close()
