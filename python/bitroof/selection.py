"""Which of a model's layers to quantize: patterns of names, and what must stay dense."""

from __future__ import annotations

import collections
import fnmatch
import warnings
from collections.abc import Iterable

import torch
from torch import nn

from bitroof.module import Linear


def choose_layers(model: nn.Module, skip: Iterable[str] | str) -> dict[str, nn.Linear]:
    """The layers to quantize, by name. A Conv1D passes for an nn.Linear here."""
    kept = _needed_dense(model)
    for pattern in patterns_of("skip", skip):
        kept |= inside(model, pattern, "skip")
    dense = {
        name: layer
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.Linear) or is_conv1d(layer))
        and not isinstance(layer, Linear)
        and layer not in kept
    }
    if customized := [name for name, layer in dense.items() if not is_plain(layer)]:
        warnings.warn(
            f"{len(customized)} nn.Linear layers, such as {customized[0]!r}, stay dense because "
            "they have hooks, extra state or a forward of their own",
            stacklevel=3,
        )
    elif not dense:
        warnings.warn("the model has no nn.Linear layer left to quantize", stacklevel=3)
    return {name: layer for name, layer in dense.items() if is_plain(layer)}


def in_blocks(model: nn.Module) -> set[nn.Module]:
    """What lies inside an nn.ModuleList, which is where models keep their repeated blocks."""
    repeated = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return {inner for blocks in repeated for inner in blocks.modules()}


def patterns_of(argument: str, patterns: Iterable[str] | str) -> list[str]:
    if not isinstance(patterns, Iterable):
        raise TypeError(
            f"{argument} must be a pattern or an iterable of patterns, got {patterns!r}"
        )
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matching(model: nn.Module, pattern: object, argument: str) -> dict[str, nn.Module]:
    """The modules whose names, or a dotted ending of them, match a shell-style pattern."""
    if not isinstance(pattern, str):
        raise TypeError(f"{argument} must hold strings, got {type(pattern).__name__}")
    matches = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, "*." + pattern)
    }
    if not matches:
        raise ValueError(f"each pattern in {argument} must match a module's name, got {pattern!r}")
    return matches


def inside(model: nn.Module, pattern: object, argument: str) -> set[nn.Module]:
    matches = matching(model, pattern, argument).values()
    return {inner for module in matches for inner in module.modules()}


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


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' linear layer with a [K, N] weight, as in GPT-2."""
    kind = type(layer)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_plain(layer: nn.Module) -> bool:
    """Whether a linear layer does nothing that its replacement would not."""
    hooks = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    if any(hooks) or next(layer.children(), None) is not None:
        return False
    forward = getattr(layer.forward, "__func__", None)
    if isinstance(layer, Linear):
        return forward is Linear.forward
    state = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    return (
        forward is (type(layer) if is_conv1d(layer) else nn.Linear).forward
        and type(layer.weight) is nn.Parameter
        and state == ({"weight"} if layer.bias is None else {"weight", "bias"})
    )


def derives_from(model: nn.Module, name: str) -> bool:
    """isinstance for a class of another library, which would take seconds to import."""
    return any(base.__name__ == name for base in type(model).__mro__)
