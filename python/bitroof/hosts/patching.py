"""Finding a host, and replacing parts of it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

_Function = Callable[..., Any]


class Host(NamedTuple):
    name: str  # of its distribution, if it has one
    package: str
    series: tuple[str, ...]  # the releases whose source was read: "0.2" stands for every 0.2.x
    advice: str = ""

    def load(self, submodule: str = "") -> ModuleType:
        name = f"{self.package}.{submodule}" if submodule else self.package
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            if len(str(error.name)) > len(self.package):
                raise self._unknown(name) from None
            advice = self.advice or f"run `pip install {self.name}`"
            raise ImportError(f"{self.name} was not found: {advice}", name=name) from None

    def find(self, submodule: str, path: str) -> Any:
        """The object at a dotted path in one of the host's modules."""
        module = self.load(submodule)
        try:
            return functools.reduce(getattr, path.split("."), module)
        except AttributeError:
            raise self._unknown(f"{module.__name__}.{path}") from None

    def check_version(self, version: object = None) -> None:
        """Raises if the host is missing. A release that is only unknown will most likely work."""
        version = version or getattr(self.load(), "__version__", None) or self._installed()
        if not any(f"{version}.".startswith(f"{series}.") for series in self.series):
            warnings.warn(
                f"bitroof knows {self._known()}, but this is version {version}: "
                "check the results, or update bitroof",
                RuntimeWarning,
                stacklevel=3,
            )

    def _installed(self) -> str:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return "unknown"

    def _known(self) -> str:
        return f"{self.name} {' and '.join(f'{series}.x' for series in self.series)}"

    def _unknown(self, name: str) -> ImportError:
        return ImportError(f"bitroof knows {self._known()}, but this version has no {name}")


def in_front_of(original: _Function, attempt: _Function) -> _Function:
    """A function that calls `attempt`, and then `original` if that returned NotImplemented."""

    def either(*args: Any, **kwargs: Any) -> Any:
        result = attempt(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return either


class Patches(contextlib.ExitStack):
    """The changes to one host. `close()` undoes them."""

    def replace(self, owner: object, name: str, value: object) -> None:
        original = vars(owner)[name]
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner)[name] is value:  # or someone else has replaced it since
                setattr(owner, name, original)

        self.callback(restore)

    def precede(self, owner: type, name: str, attempt: _Function) -> None:
        """Puts `attempt` in front of a method of any kind."""
        method = vars(owner)[name]
        if isinstance(method, staticmethod | classmethod):
            self.replace(owner, name, type(method)(in_front_of(method.__func__, attempt)))
        else:
            self.replace(owner, name, in_front_of(method, attempt))
