"""The named tensors of a checkpoint, and the settings that lie beside them."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

# Not the package's own name for it, which WanGP's offloader replaces with a lesser reader.
from safetensors.torch import safe_open  # type: ignore[attr-defined]
from torch import Tensor

from bitroof.checkpoints.locate import locate, parse_object, read_object

VERSION_KEY = "bitroof_format_version"
VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_NAME_LENGTH = 1024  # matching prefixes takes time by its square

DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
DENSE_DTYPES = ("F16", "BF16", "F32", "F64")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor that has not been read. `dtype` is the file's name for it."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Tensor]
    place: tuple[Path, int] | None = None  # the file and offset, if `read` gives just those bytes


class Source:
    """Tensors are views of the mapped files, or with `stream` copies that are read on demand."""

    def __init__(self, files: Sequence[Path], *, stream: bool = False) -> None:
        self.files = files
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self._objects: dict[str, dict[str, Any]] = {}
        self._companions: dict[str, Source | None] = {}
        for file in files:
            entries, metadata = _open(file, stream)
            if repeated := entries.keys() & self.entries.keys():
                raise ValueError(f"{min(repeated)} must be in one shard, got it again in {file}")
            _check_version(file, metadata)
            check_names(entries)
            self.entries |= entries
            self.metadata |= metadata

    @staticmethod
    def open(
        path: str | os.PathLike[str], revision: str | None = None, *, stream: bool = False
    ) -> Source:
        return Source(locate(path, revision), stream=stream)

    def beside(self, name: str) -> dict[str, Any]:
        """A JSON file in the same folder; empty if there is none."""
        if name not in self._objects:
            self._objects[name] = read_object(self.files[0].with_name(name))
        return self._objects[name]

    def companion(self, name: str) -> Source | None:
        """Another file of tensors in the same folder."""
        if name not in self._companions:
            path = self.files[0].with_name(name)
            self._companions[name] = Source([path]) if path.is_file() else None
        return self._companions[name]

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The quantizer's settings, wherever its library leaves them."""
        model = self.beside("config.json")
        for holder in (model, model.get("text_config")):
            for key in ("quantization_config", "compression_config"):
                if isinstance(holder, dict) and isinstance(holder.get(key), dict):
                    return dict(holder[key])
        for name, method in (
            ("quantization_config.json", None),
            ("quantize_config.json", "gptq"),
            ("quant_config.json", "awq"),
        ):
            if settings := self.beside(name):
                return {"quant_method": method, **settings}
        return {}


def check_names(names: Iterable[str]) -> None:
    if len(longest := max(names, key=len, default="")) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a name must have at most {MAX_NAME_LENGTH} characters, "
            f"got {len(longest)} in {longest[:80]}..."
        )


def _check_version(file: Path, metadata: dict[str, str]) -> None:
    version = metadata.get(VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        raise ValueError(
            f"{file} has {VERSION_KEY} {version:.20}, and this bitroof reads {VERSION}: upgrade it"
        )


def _open(file: Path, stream: bool) -> tuple[dict[str, Entry], dict[str, str]]:
    with file.open("rb") as handle:
        start = handle.read(16)
    if start.startswith(b"GGUF"):
        try:
            from bitroof.checkpoints.gguf_file import open_gguf
        except ModuleNotFoundError as error:
            raise ImportError(f"{file} is GGUF, which needs `pip install gguf`: {error}") from None
        return open_gguf(file)
    try:
        opened: Any = safe_open(file, "pt", backend="pread" if stream else "mmap")
    except SafetensorError as error:
        raise ValueError(f"{file} {_diagnose(file, start) or f'is damaged: {error}'}") from None
    entries, offset = {}, 8 + int.from_bytes(start[:8], "little")
    for name in opened.offset_keys():
        view = opened.get_slice(name)
        dtype, shape = view.get_dtype(), tuple(view.get_shape())
        if dtype not in DTYPES:
            raise ValueError(f"{name} has the dtype {dtype}, which is not supported")
        nbytes = math.prod(shape) * DTYPES[dtype].itemsize
        read = functools.partial(_read_aligned, opened, name)
        entries[name] = Entry(dtype, shape, nbytes, read, (file, offset))
        offset += nbytes  # the library has checked that there are no gaps
    return entries, opened.metadata() or {}


def _read_aligned(opened: Any, name: str) -> Tensor:
    """Some writers, such as WanGP's, start a tensor wherever the previous one ended."""
    tensor: Tensor = opened.get_tensor(name)
    if tensor.data_ptr() % tensor.element_size() == 0:
        return tensor
    return tensor.flatten().view(torch.uint8).clone().view(tensor.dtype).view(tensor.shape)


def _diagnose(file: Path, start: bytes) -> str | None:
    """What is wrong with a file that safetensors refused, where more can be said."""
    if start.startswith(b"version https"):
        return "is a Git LFS pointer: run `git lfs pull`"
    if start[8:9] != b"{":
        pickled = re.match(b"PK\x03\x04|\x80[\x02-\x05]", start)
        return "is a pickle, which is never opened" if pickled else "is not safetensors or GGUF"
    length, size = int.from_bytes(start[:8], "little"), file.stat().st_size
    if length > MAX_HEADER_BYTES:
        return f"must have a header of at most {MAX_HEADER_BYTES} bytes, got {length}"
    if 8 + length > size:
        return "is truncated: it ends inside its header"
    with file.open("rb") as handle:
        header = parse_object(handle.read(8 + length)[8:], f"the header of {file}")
    header.pop("__metadata__", None)
    try:
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items()]
        _, name = min(pair for pair in ends if 8 + length + pair[0] > size)
    except (LookupError, TypeError, ValueError):
        return None
    return f"is truncated: it ends before the end of {name}"
