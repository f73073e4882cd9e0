"""What every reader is made of: one layer's stored tensors, checked as they are taken."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitroof.checkpoints.locate import parse_object
from bitroof.checkpoints.source import DTYPES, Source
from bitroof.layout import FLOAT_DTYPES
from bitroof.weight import Weight

MAX_OPTIONS_BYTES = 1 << 16


class Layer:
    """A quantized weight in a file. Its tensors are `prefix` followed by one of `parts`."""

    markers: ClassVar[tuple[str, ...]] = ()  # any of these parts shows the format
    parts: ClassVar[tuple[str, ...]] = ()
    methods: ClassVar[tuple[str, ...]] = ()  # the config's quant_method, where a config matters
    transposes_conv1d: bool = False  # stores GPT-2's [K, N] weights as [N, K]
    keeps_float_activations: ClassVar[bool] = False  # its own library never quantizes them

    def __init__(self, source: Source, prefix: str) -> None:
        self.source = source
        self.prefix = prefix

    @property
    def name(self) -> str:
        """Of the dense tensor that this stands for."""
        return self.prefix + "weight"

    @property
    def keys(self) -> list[str]:
        return [self.prefix + part for part in self.parts if self.has(part)]

    @property
    def label(self) -> str:
        """The format in a few words."""
        raise NotImplementedError

    def read(self, n: int, k: int) -> Weight:
        """Few formats record N and K, so they come from the model."""
        raise NotImplementedError

    def has(self, part: str) -> bool:
        return self.prefix + part in self.source.entries

    def shape(self, part: str) -> tuple[int, ...]:
        if not self.has(part):
            raise ValueError(f"{self.prefix}{part} is missing")
        return self.source.entries[self.prefix + part].shape

    def dtype(self, part: str) -> torch.dtype | None:
        self.shape(part)
        return DTYPES.get(self.source.entries[self.prefix + part].dtype)

    def take(self, part: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """The tensor, which must have one of the dtypes and, if any are given, of the shapes."""
        shape, dtype = self.shape(part), self.dtype(part)
        if dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise ValueError(f"{self.prefix}{part} must be {allowed}, got {dtype}")
        if shapes and shape not in shapes:
            allowed = " or ".join(str(list(option)) for option in dict.fromkeys(shapes))
            raise ValueError(f"{self.prefix}{part} must have shape {allowed}, got {list(shape)}")
        return self.source.entries[self.prefix + part].read()

    def matrix(self, part: str, dtypes: Sequence[torch.dtype], n: int, k: int) -> Tensor:
        """[N, K], which a convolution stores with more dimensions."""
        stored = self.shape(part)
        fits = stored[:1] == (n,) and torch.Size(stored).numel() == n * k
        return self.take(part, dtypes, stored if fits else (n, k)).view(n, k)

    def row_scale(self, part: str, n: int) -> Tensor:
        """One value, or one for each row, with any further dimensions of 1."""
        stored = self.shape(part)
        fits = stored[:1] in ((), (1,), (n,)) and set(stored[1:]) <= {1}
        return self.take(part, FLOAT_DTYPES, *([stored] if fits else [(), (n,), (n, 1)])).flatten()

    def grid(self, part: str, rows: int, columns: int) -> Tensor:
        """Scales, whose last dimension may be left out where it is 1."""
        shapes = [(rows, columns), *([(rows,)] if columns == 1 else [])]
        return self.take(part, FLOAT_DTYPES, *shapes).view(rows, columns)

    def json(self, part: str) -> dict[str, Any]:
        data = self.take(part, [torch.uint8, torch.int8]).flatten().view(torch.uint8)
        if len(data) > MAX_OPTIONS_BYTES:
            raise ValueError(
                f"{self.prefix}{part} must have at most {MAX_OPTIONS_BYTES} bytes, got {len(data)}"
            )
        return parse_object(bytes(data.tolist()), self.prefix + part)

    def config(self) -> dict[str, Any]:
        """For formats whose tensors do not say how they are to be read."""
        method = self.source.config.get("quant_method")
        if method not in self.methods:
            raise ValueError(
                f"{self.keys[0]} needs a config.json beside it whose quantization_config has the "
                f"quant_method {' or '.join(self.methods)}, got {method!r}"
            )
        return self.source.config


def positive(settings: dict[str, Any], key: str, default: int | None = None) -> int:
    value = settings.get(key, default)
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"{key} must be a positive integer, got {value!r:.80}")
    return value


def flag(settings: dict[str, Any], key: str) -> bool:
    """Strict, since the text "false" would count as true."""
    value = settings.get(key, False)
    if value not in (True, False, None):
        raise ValueError(f"{key} must be true or false, got {value!r:.80}")
    return bool(value)


def unsupported(format: object) -> ValueError:
    return ValueError(f"the format {format!s:.200} is not supported")
