"""WanGP's INT8 and FP8 products, and its native library."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitroof import functional, ops
from bitroof.activations import FLOAT, FP8, INT8
from bitroof.autograd import run_linear, run_plain_linear
from bitroof.hosts import quanto
from bitroof.hosts.patching import Host, Patches
from bitroof.hosts.weights import NATIVE_DEVICES, NO_MORE_TENSORS, as_vector, byte_weight
from bitroof.layout import FLOAT_DTYPES, Tensors
from bitroof.weight import Weight

__all__ = ["fp8_linear", "install", "install_library", "library_path", "linear", "uninstall"]

_HOST = Host("WanGP", "shared.qtypes", ("12",), "call install() inside WanGP, as its plugin does")
_patches = Patches()
_NAMES = ("weight", "scale")
_INT8 = (torch.int8,)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, group: int = 0
) -> Tensor:
    """`rot(x) @ (weight * scale).T + bias` for int8 [N, K]; `group` is ConvRot's, or 0 for none."""
    ops.require_int("group", group, 0)
    return run_plain_linear(x, as_vector(bias), byte_weight(weight, scale, group, _NAMES, _INT8))


def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, out: Tensor
) -> Tensor:
    """Writes `x @ (weight * scale).T + bias` to `out`, and returns it. The weight is FP8 [N, K]."""
    ops.require_tensor("out", out)
    text, *tensors = byte_weight(weight, scale, 0, _NAMES, _FP8)
    return functional.linear(
        x, Weight(text, Tensors(*tensors), out.dtype), as_vector(bias), out=out
    )


def library_path() -> Path:
    """The library with WanGP's native ABI 3, for its `load_library(path)`."""
    return ops.library_path("wangp_int8")


def install_library(folder: str | os.PathLike[str] | None = None, *, replace: bool = False) -> Path:
    """Copies that library and bitroof's core to a folder, by default the one that WanGP searches.

    A different library of that name, such as WanGP's own, is kept unless `replace` is set.
    """
    if folder is None:
        cache = os.environ.get("LOCALAPPDATA", Path.home() / ".cache")
        folder = Path(cache, "WanGP", "kernels", "native_int8_v3")
    source = library_path()
    target = Path(folder, source.name)
    if not replace and target.exists() and target.read_bytes() != source.read_bytes():
        raise FileExistsError(f"{target} is another library: pass replace=True to overwrite it")
    target.parent.mkdir(parents=True, exist_ok=True)
    core = source.with_name(source.name.replace("wangp_int8", "bitroof"))
    # Renamed into place, so that a process that has the old files open keeps them.
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for copy in [Path(shutil.copy(file, staging)) for file in (core, source)]:
            copy.replace(target.with_name(copy.name))
    return target


def _product(
    x: Any, weight: Any, bias: Tensor | None, mode: int, dtype: torch.dtype | None, group: int = 0
) -> Any:
    """For WanGP's tensors of codes and scales. Without `dtype`, the result has x's."""
    codes, scale = weight._data, weight._scale
    if (
        type(x) is not Tensor
        or x.dtype not in FLOAT_DTYPES
        or x.device.type not in NATIVE_DEVICES
        or not codes.device == scale.device == x.device
        or scale.numel() not in (1, len(codes))
        or (weight.axis == -1 and scale.numel() > 1)
        or (torch.is_grad_enabled() and weight.requires_grad)
    ):
        return NotImplemented
    dtype = dtype or x.dtype
    if mode == FLOAT:  # as WanGP does, which keeps a float32 input on the tensor cores
        x = x.to(weight.dtype)
    arguments = byte_weight(codes, scale, group)
    return run_linear(x, bias, dtype, None, *arguments, *NO_MORE_TENSORS, mode)


def install(activations: str = "float") -> None:
    """Runs WanGP's quanto, ConvRot and scaled FP8 layers on bitroof, whichever kernels it enables.

    Call it before a model is loaded: its layers keep the functions that they first find.

    Args:
        activations: With "int8", int8 layers quantize each row of their input, and FP8 layers that
            WanGP would give FP8 inputs do so too. With "float", nothing is quantized.
    """
    if activations not in ("float", "int8"):
        raise ValueError(f'activations must be "float" or "int8", got {activations!r}')
    _HOST.load()
    program = sys.modules.get("wgp", sys.modules["__main__"])
    _HOST.check_version(getattr(program, "WanGP_version", "unknown"))
    scaled_fp8 = _HOST.find("scaled_fp8", "ScaledFP8WeightTensor")
    for method in ("_linear_scaled", "_linear_fallback"):
        _HOST.find("scaled_fp8", f"ScaledFP8WeightTensor.{method}")
    rotated_layer = _HOST.find("int8_convrot", "QLinearInt8ConvRot")
    rotated_qtype = _HOST.find("int8_convrot", "_QINT8_CONVROT_QTYPE")
    uninstall()
    quanto.install()
    _patches.callback(quanto.uninstall)
    qbytes = quanto.HOST.find("tensor.weights.qbytes", "WeightQBytesTensor")
    quantizes = activations == "int8"

    def int8_product(x: Any, weight: Any, bias: Tensor | None, group: int = 0) -> Any:
        if not isinstance(weight, qbytes) or weight._data.dtype != torch.int8:
            return NotImplemented
        return _product(x, weight, bias, INT8 if quantizes else FLOAT, weight.dtype, group)

    # WanGP swaps the forward of quanto's linear whenever its settings are saved. This comes first.
    def torch_function(
        cls: type, function: object, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.linear or len(args) < 2:
            return NotImplemented
        bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        return int8_product(args[0], args[1], bias)

    def rotated_forward(self: Any, input: Tensor) -> Any:
        group = self._convrot_group_size if self.weight_qtype == rotated_qtype else 0
        return int8_product(input, self.qweight, self.bias, group)

    def fp8_product(self: Any, input: Tensor, bias: Tensor | None = None) -> Any:
        return _product(input, self, bias, FLOAT, self.dtype)

    def quantizing_fp8_product(self: Any, input: Tensor, bias: Tensor | None = None) -> Any:
        return _product(input, self, bias, FP8 if quantizes else FLOAT, None)

    _patches.precede(qbytes, "__torch_function__", torch_function)
    _patches.precede(rotated_layer, "forward", rotated_forward)
    _patches.precede(scaled_fp8, "_linear_fallback", fp8_product)
    _patches.precede(scaled_fp8, "_linear_scaled", quantizing_fp8_product)


def uninstall() -> None:
    """Undoes `install`."""
    _patches.close()
