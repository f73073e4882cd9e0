"""Loads the compiled operators, and turns their failures into Python's usual exceptions."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch


def library_path(stem: str) -> Path:
    """One of the compiled libraries in the package."""
    name = f"{stem}.dll" if sys.platform == "win32" else f"lib{stem}.so"
    # An editable install keeps the sources and the libraries in different folders.
    folders = [Path(folder) / "lib" for folder in sys.modules["bitroof"].__path__]
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise ImportError(f"bitroof is not built: {name} is not in {folders[0]}. Run `pip install .`")


torch.ops.load_library(str(library_path("bitroof_torch")))

linear = torch.ops.bitroof.linear.default
plain_linear = torch.ops.bitroof.plain_linear.default  # linear without options
differentiable_linear = torch.ops.bitroof.differentiable_linear.default
linear_out = torch.ops.bitroof.linear_out.default
linear_out_with_lora = torch.ops.bitroof.linear_out_with_lora.default
plan = torch.ops.bitroof.plan.default
check_linear = torch.ops.bitroof.check_linear.default
check_weight = torch.ops.bitroof.check_weight.default
quantize_weight = torch.ops.bitroof.quantize_weight.default
dequantize = torch.ops.bitroof.dequantize.default
input_gradient = torch.ops.bitroof.input_gradient.default
transform = torch.ops.bitroof.transform.default
quantize_activations = torch.ops.bitroof.quantize_activations.default
quantize_with_levels = torch.ops.bitroof.quantize_with_levels.default
codebook = torch.ops.bitroof.codebook.default

_EXCEPTIONS: dict[str, type[Exception]] = {
    "ValueError": ValueError,
    "TypeError": TypeError,
    "NotImplementedError": NotImplementedError,
    "OutOfMemoryError": torch.OutOfMemoryError,
    "RuntimeError": RuntimeError,
}


def reraise(error: Exception) -> NoReturn:
    """Raises the exception that the binding named in its message, or else `error` itself."""
    match = re.match(r"bitroof (\w+): (.*)", str(error))
    if match is None:
        raise error
    raise _EXCEPTIONS[match[1]](match[2]) from None


def call(operator: Any, *arguments: object) -> Any:
    try:
        return operator(*arguments)
    except RuntimeError as error:
        reraise(error)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}") from None


def require_int(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_call_types(x: object, bias: object, out_dtype: object, scratch_limit: object) -> None:
    require_tensor("x", x)
    if bias is not None:
        require_tensor("bias", bias)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    if scratch_limit is not None:
        require_int("scratch_limit", scratch_limit, 0)


def cuda_architectures() -> str:
    """The GPU architectures compiled in, such as "90a-real"; empty in a CPU-only build."""
    return str(torch.ops.bitroof.cuda_architectures())
