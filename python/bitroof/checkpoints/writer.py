"""Writes a safetensors file one tensor at a time, which the library cannot do."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from bitroof.checkpoints.source import (
    DTYPE_NAMES,
    DTYPES,
    MAX_HEADER_BYTES,
    VERSION,
    VERSION_KEY,
    Entry,
)
from bitroof.files import replacing
from bitroof.layout import ALIGNMENT

_CHUNK_BYTES = 1 << 24


def write(
    path: Path, tensors: Iterable[tuple[str, Tensor | Entry]], metadata: dict[str, str], room: int
) -> None:
    """`path` appears only once it is whole. The header is written last, into `room` bytes.

    The format allows no gaps. So that every tensor is aligned, those whose sizes would misalign
    the next wait in temporary files, and follow in order of falling element size.
    """
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"path must be a regular file in an existing folder, got {str(path)!r}")
    header: dict[str, Any] = {
        "__metadata__": {**metadata, "format": "pt", VERSION_KEY: str(VERSION)}
    }
    start = -(-(8 + len(_encode(header)) + room) // 64) * 64
    if start > MAX_HEADER_BYTES:
        raise ValueError(f"the header must have at most {MAX_HEADER_BYTES} bytes, got {start}")

    with replacing(path.resolve()) as draft, draft.open("wb") as file, ExitStack() as stack:
        file.seek(start)
        queues: dict[int, tuple[IO[bytes], list[str]]] = {ALIGNMENT: (file, [])}
        for name, tensor in tensors:
            if name in header:
                raise ValueError(f"each tensor must have a name of its own, got {name} twice")
            header[name] = _describe(name, tensor, 0)
            step = (
                DTYPES[header[name]["dtype"]].itemsize if tensor.nbytes % ALIGNMENT else ALIGNMENT
            )
            if step not in queues:
                queues[step] = stack.enter_context(tempfile.TemporaryFile(dir=draft.parent)), []
            _write_bytes(queues[step][0], tensor)
            queues[step][1].append(name)
            del tensor  # before the next is made

        offset = 0
        for _, (queue, names) in sorted(queues.items(), reverse=True):
            for name in names:
                # To the end: WanGP's reader takes the header's order for that of the bytes.
                entry = header[name] = header.pop(name)
                entry["data_offsets"] = [offset, offset := offset + entry["data_offsets"][1]]
            if queue is not file:
                queue.seek(0)
                shutil.copyfileobj(queue, file)
        text = _encode(header)
        if 8 + len(text) > start:
            raise RuntimeError(f"the header needs {len(text)} bytes, but has {start - 8}")
        file.seek(0)
        file.write((start - 8).to_bytes(8, "little") + text.ljust(start - 8))
        file.flush()
        os.fsync(file.fileno())


def header_room(tensors: Iterable[tuple[str, Tensor | Entry]]) -> int:
    """Enough for these tensors, or others like them, anywhere in a file below a petabyte."""
    return len(_encode({name: _describe(name, tensor, 10**14) for name, tensor in tensors}))


def _encode(header: dict[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()


def _describe(name: str, tensor: Tensor | Entry, offset: int) -> dict[str, Any]:
    if isinstance(tensor, Entry):
        dtype = tensor.dtype
    elif tensor.dtype in DTYPE_NAMES and tensor.layout == torch.strided:
        dtype = DTYPE_NAMES[tensor.dtype]
    else:
        raise TypeError(f"safetensors cannot hold {name}, which is {tensor.layout} {tensor.dtype}")
    return {
        "dtype": dtype,
        "shape": list(tensor.shape),
        "data_offsets": [offset, offset + tensor.nbytes],
    }


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    rows = torch.atleast_1d(tensor.detach())
    if rows.numel():
        for chunk in rows.split(max(_CHUNK_BYTES // rows[0].nbytes, 1)):
            yield chunk.cpu().resolve_conj().resolve_neg().contiguous()


def _copy_bytes(file: IO[bytes], path: Path, offset: int, count: int) -> None:
    with path.open("rb") as source:
        source.seek(offset)
        while count:
            if not (data := source.read(min(count, _CHUNK_BYTES))):
                raise OSError(f"{path} shrank while it was read")
            count -= file.write(data)


def _write_bytes(file: IO[bytes], tensor: Tensor | Entry) -> None:
    if isinstance(tensor, Entry):
        if tensor.place is not None:  # an embedding alone can take gigabytes
            _copy_bytes(file, *tensor.place, tensor.nbytes)
            return
        tensor = tensor.read()
    for chunk in _chunks(tensor):  # through ctypes, since numpy may not be installed
        file.write((ctypes.c_char * chunk.nbytes).from_address(chunk.data_ptr()))
