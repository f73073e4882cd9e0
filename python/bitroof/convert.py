"""bitroof.quantize_model: replaces a model's nn.Linear layers."""

from __future__ import annotations

import collections
import fnmatch
import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from bitroof.functional import check_activations
from bitroof.module import Linear
from bitroof.quantizers import check_format, quantize

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    activations: str = "float",
    skip: Iterable[str] | str = (),
    group_size: int | None = None,
    seed: int = 0,
) -> Model:
    """Replaces nn.Linear layers with bitroof.Linear, in place, and returns the model.

    After an error the model is unchanged. Layers that a replacement could break stay dense: those
    with a tied weight, hooks, a parametrization or a forward of their own, and the projections of
    nn.MultiheadAttention.

    Args:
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
    check_format(format, group_size)
    check_activations(activations)
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a pattern or an iterable of patterns, got {skip!r}")

    named = list(model.named_modules(remove_duplicate=False))
    kept = _skipped(named, [skip] if isinstance(skip, str) else skip) | _needed_dense(model)
    replacements: dict[nn.Module, Linear] = {}
    customized = []
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or layer in kept:
            continue
        if not is_plain(layer):
            customized.append(name)
            continue
        try:
            w = quantize(layer.weight, format, group_size=group_size, seed=seed)
            replacements[layer] = Linear(w, layer.bias).train(layer.training)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name}: {error}") from None

    if customized:
        warnings.warn(
            f"{len(customized)} nn.Linear layers, such as {customized[0]!r}, stay dense because "
            "they have hooks, extra state or a forward of their own",
            stacklevel=2,
        )
    elif not replacements:
        warnings.warn("the model has no nn.Linear layer left to quantize", stacklevel=2)

    for name, module in named:
        if module in replacements:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent).register_module(child, replacements[module])
    return model


def _skipped(named: list[tuple[str, nn.Module]], patterns: Iterable[str]) -> set[nn.Module]:
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold strings, got {type(pattern).__name__}")
        matches = [
            module
            for name, module in named
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, "*." + pattern)
        ]
        if not matches:
            raise ValueError(f"each pattern in skip must match a module's name, got {pattern!r}")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _needed_dense(model: nn.Module) -> set[nn.Module]:
    """Modules whose parameters something else holds or reads."""
    needed: set[nn.Module] = set()
    holders = collections.defaultdict(set)
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            needed.add(module.out_proj)
        for name, parameter in module.named_parameters(recurse=False):
            if name != "bias" and not nn.parameter.is_lazy(parameter):
                holders[_identity(parameter)].add(module)
    return needed.union(*(modules for modules in holders.values() if len(modules) > 1))


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied weights, even when tied through `.data`."""
    has_address = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    address = tensor.data_ptr() if has_address else 0
    return (tensor.device, address) if address else id(tensor)


def is_plain(layer: nn.Linear) -> bool:
    hooks = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    state = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    return (
        getattr(layer.forward, "__func__", None) is nn.Linear.forward
        and type(layer.weight) is nn.Parameter
        and state == ({"weight"} if layer.bias is None else {"weight", "bias"})
        and not any(hooks)
        and next(layer.children(), None) is None
    )
