"""bitroof.quantize_model, and what else replaces a model's layers."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from bitroof.activations import check_activations
from bitroof.functional import check_options
from bitroof.layout import HADAMARD
from bitroof.module import Linear
from bitroof.quantizers import check_format, quantize
from bitroof.selection import (
    choose_layers,
    derives_from,
    in_blocks,
    inside,
    is_conv1d,
    is_plain,
)
from bitroof.weight import Weight

Model = TypeVar("Model", bound=nn.Module)

Activations = str | Mapping[str, str]
"""One mode for every layer, or a mode for each pattern of names."""


def quantize_model(
    model: Model,
    format: str,
    *,
    activations: Activations = "float",
    skip: Iterable[str] | str = (),
    group_size: int | None = None,
    seed: int = 0,
) -> Model:
    """Replaces nn.Linear and Conv1D layers with bitroof.Linear, in place, and returns the model.

    After an error the model is unchanged. Layers that a replacement could break stay dense: those
    with a tied weight, hooks, a parametrization or a forward of their own, and the projections of
    nn.MultiheadAttention.

    Args:
        activations: A mode of `bitroof.linear` that suits the format, or a mapping from patterns
            to modes. The first pattern that matches counts, and other layers keep "float".
        skip: Shell-style patterns for modules to leave alone, with all that they contain. Each is
            matched against whole names and their dotted endings, and must match some module.
        format, group_size, seed: As for `bitroof.quantize`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError(
            "model must contain its layers, got a bare nn.Linear: "
            "use bitroof.Linear(bitroof.quantize(layer.weight, format), layer.bias)"
        )
    check_recipe(format, group_size, activations)
    modes = modes_of(model, activations)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in choose_layers(model, skip).items():
        w = quantize_layer(name, layer, layer.weight, format, group_size=group_size, seed=seed)
        replacements[layer] = replacement(layer, w, layer.bias, modes.get(layer, "float"))
    replace_modules(model, replacements)
    return model


def dequantize_model(model: Model, *, dtype: torch.dtype | None = None) -> Model:
    """Replaces each bitroof.Linear with a dense layer, in place, and returns the model."""
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(f"model must be an nn.Module with layers, got {type(model).__name__}")
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            if not is_plain(layer):
                raise ValueError(f"{name} must have no hooks, which a replacement would lose")
            weight = nn.Parameter(layer.weight.dequantize(dtype), requires_grad=False)
            replacements[layer] = dense_layer(weight, layer.bias, layer.replaces_conv1d)
            replacements[layer].train(layer.training)
    for module in model.modules():  # PEFT's wrappers note which way round their base lies
        if getattr(getattr(module, "base_layer", None), "replaces_conv1d", False):
            module.fan_in_fan_out = True  # type: ignore[assignment]
    replace_modules(model, replacements)
    for module in model.modules():  # or a saved copy would claim to be quantized
        if vars(module).get("quantization_method") == "bitroof":
            vars(module)["hf_quantizer"].remove_quantization_config(module)
    return model


def dense_layer(weight: nn.Parameter, bias: Tensor | None, conv1d: bool = False) -> nn.Linear:
    """From an [N, K] weight."""
    n, k = weight.shape
    with torch.device("meta"):
        if conv1d:
            layer = importlib.import_module("transformers.pytorch_utils").Conv1D(n, k)
            weight = nn.Parameter(weight.T.contiguous(), weight.requires_grad)
        else:
            layer = nn.Linear(k, n)
    if bias is not None and not isinstance(bias, nn.Parameter):
        bias = nn.Parameter(bias, requires_grad=False)
    layer.weight, layer.bias = weight, bias
    return cast(nn.Linear, layer)


def check_modes(activations: Activations) -> list[str]:
    modes = list(activations.values()) if isinstance(activations, Mapping) else [activations]
    for mode in modes:
        check_activations(mode)
    return modes


def check_recipe(format: str, group_size: int | None, activations: Activations) -> None:
    """Refuses a mode that the format cannot take, before any work is done."""
    check_format(format, group_size)
    for mode in set(check_modes(activations)) - {"float"}:
        check_options(quantize(torch.empty(1, 16, device="meta"), format), mode)


def modes_of(model: nn.Module, activations: Activations) -> dict[nn.Module, str]:
    check_modes(activations)
    if not isinstance(activations, Mapping):
        return dict.fromkeys(model.modules(), activations)
    modes: dict[nn.Module, str] = {}
    for pattern, mode in activations.items():
        modes = dict.fromkeys(inside(model, pattern, "activations"), mode) | modes
    return modes


def suits(w: Weight, mode: str) -> bool:
    """The orbit codebooks fit rotated activations only, though any table can be given them."""
    try:
        check_options(w, mode)
    except ValueError:
        return False
    return not mode.startswith("orbit") or w.layout.rotation == HADAMARD


def quantize_layer(
    name: str, layer: nn.Module, dense: Tensor, format: str, *, group_size: int | None, seed: int
) -> Weight:
    """`dense` is the layer's weight as the layer holds it."""
    try:
        matrix = dense.T if is_conv1d(layer) else dense
        return quantize(matrix, format, group_size=group_size, seed=seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {name}: {error}") from None


def replacement(layer: nn.Module, w: Weight, bias: Tensor | None, mode: str) -> Linear:
    new = Linear(w, bias, activations=mode).train(layer.training)
    new.replaces_conv1d = is_conv1d(layer) or getattr(layer, "replaces_conv1d", False)
    if "codes" in layer._parameters:
        hold_codes_as_parameter(new)
    return new


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Under every name, so that shared modules stay shared."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent).register_module(child, replacements[module])
    if derives_from(model, "ModelMixin"):
        # diffusers' sequential and streamed offloading would leave buffers on the GPU.
        for layer in in_blocks(model).intersection(replacements.values()):
            if isinstance(layer, Linear):
                hold_codes_as_parameter(layer)


def hold_codes_as_parameter(layer: Linear) -> None:
    layer.codes = nn.Parameter(layer.weight.tensors.codes, requires_grad=False)
