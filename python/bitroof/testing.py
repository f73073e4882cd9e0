"""Control over the choice of kernel, for tests and benchmarks."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator

import torch

from bitroof.dispatch import PORTABLE_OPERATORS

_PORTABLE = "portable"
_TABLE: tuple[str, ...] = tuple(
    itertools.takewhile(bool, map(torch.ops.bitroof.kernel_name, itertools.count()))
)

_forced: list[str] = []
_planned: list[int] = []
_portable_override: list[torch.library.Library] = []


def kernels(device: torch.device | str, *, any_layout: bool = False) -> tuple[str, ...]:
    """The rows of the kernel table for a kind of device, or "portable" alone if it has none.

    `any_layout` adds those that read only the orders of bytes that other programs hand over.
    """
    kind = torch.device(device).type
    if kind == "cpu" or (kind == "cuda" and torch.ops.bitroof.runs_on_cuda()):
        return tuple(
            name for name in _TABLE if name.startswith(kind) or (any_layout and name.endswith(kind))
        )
    return (_PORTABLE,)


@contextlib.contextmanager
def force_kernel(name: str) -> Iterator[None]:
    """Makes every thread use one kernel, or "portable", in place of the planner's choice.

    A call that the kernel cannot serve raises NotImplementedError.
    """
    if name != _PORTABLE and name not in _TABLE:
        raise ValueError(f"name must be one of {', '.join(_TABLE)} or portable, got {name!r}")
    _forced.append(name)
    try:
        _select(name)
        yield
    finally:
        _forced.pop()
        _select(_forced[-1] if _forced else None)


@contextlib.contextmanager
def plan_as(architecture: str) -> Iterator[None]:
    """Makes every thread choose GPU kernels as an older device would, such as "sm_86".

    The code that runs is still that compiled for the real device. CPU calls are not affected.
    """
    match = re.fullmatch(r"sm_(\d{2,3})a?", architecture) if isinstance(architecture, str) else None
    if match is None or int(match[1]) < 75:
        raise ValueError(f'architecture must be "sm_75" or a later one, got {architecture!r}')
    _planned.append(int(match[1]))
    try:
        torch.ops.bitroof.plan_as(_planned[-1])
        yield
    finally:
        _planned.pop()
        torch.ops.bitroof.plan_as(_planned[-1] if _planned else 0)


def _select(name: str | None) -> None:
    torch.ops.bitroof.force_kernel(_TABLE.index(name) if name in _TABLE else -1)
    if _portable_override:
        _portable_override.pop()._destroy()
    if name == _PORTABLE:
        # BackendSelect comes just before the device's own key, so nothing is overwritten.
        library = torch.library.Library("bitroof", "IMPL")
        _portable_override.append(library)
        for operator, function in PORTABLE_OPERATORS.items():
            library.impl(operator, function, "BackendSelect")
