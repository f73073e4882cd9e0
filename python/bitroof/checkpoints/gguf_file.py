"""GGUF files as named tensors. Importing this needs the optional gguf package."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

from bitroof.checkpoints.source import DTYPES, MAX_HEADER_BYTES, Entry

MAX_READS = 1 << 20  # the package makes several objects for each, and a tensor takes six
_LONGEST_ARRAY = 64  # of those that are read: bitroof needs none but shapes
_LENGTH = struct.Struct("<Q")

# Architectures whose tensors differ from transformers' only in name, and in llama's row order.
_DECODERS = ("llama", "qwen2", "qwen3")
_DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class _Reader(gguf.GGUFReader):
    """Adds bounds, since the package reads past the end of a file without a word."""

    reads = 0
    in_header = True

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("big-endian files are not supported")
        end = int(offset) + int(count) * numpy.dtype(dtype).itemsize
        if end > len(self.data):
            raise ValueError("it is truncated")
        self.reads += 1
        if self.in_header and (end > MAX_HEADER_BYTES or self.reads > MAX_READS):
            raise ValueError(f"its header exceeds {MAX_HEADER_BYTES} bytes or {MAX_READS} fields")
        return numpy.frombuffer(self.data, dtype, int(count), int(offset))  # faster than a slice

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Passes over long arrays. The package would take seconds to read a vocabulary."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, numpy.uint32)[0])
        count, end = int(self._get(orig_offs + 4, numpy.uint64)[0]), orig_offs + 12
        if count <= _LONGEST_ARRAY or kind == gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == gguf.GGUFValueType.STRING:
            header = self.data[:MAX_HEADER_BYTES].data
            while count and end + 8 <= len(header):
                end, count = end + 8 + _LENGTH.unpack_from(header, end)[0], count - 1
            end += 8 * count  # of those that do not fit
        else:
            end += count * numpy.dtype(self.gguf_scalar_to_np[kind]).itemsize
        self._get(end, numpy.uint8, 0)  # which checks the bounds
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.in_header = False
        tensors = {}
        for field in fields:
            try:
                if field.name in tensors:
                    raise ValueError("a name is repeated")
                super()._build_tensors(start_offs, [field])
            except ValueError as error:
                raise ValueError(f"{error} at {field.name}") from None
            tensors[field.name] = self.tensors[0]
        self.tensors = list(tensors.values())


def open_gguf(file: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Quantized tensors have their logical shape, and read as bytes."""
    try:
        reader = _Reader(file, "c")
    except (ValueError, LookupError, RecursionError) as error:
        raise ValueError(f"{file} cannot be read as GGUF: {error}") from None
    entries = {}
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        if (original := reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")) is not None:
            sizes = original.contents()
            valid = isinstance(sizes, list) and all(type(x) is int and x >= 0 for x in sizes)
            if not valid or math.prod(sizes) != math.prod(shape):
                raise ValueError(f"{original.name} must hold {list(shape)}, got {sizes!r:.80}")
            shape = tuple(sizes)
        dtype = tensor.tensor_type.name
        read = functools.partial(_read, tensor.data, DTYPES.get(dtype), shape)
        entries[tensor.name] = Entry(dtype, shape, tensor.n_bytes, read)
    metadata = {
        name: str(field.contents())
        for name, field in reader.fields.items()
        if name.endswith(("general.architecture", ".head_count", ".head_count_kv"))
    }
    return _as_transformers(entries, metadata), metadata


def _read(data: Any, dtype: torch.dtype | None, shape: tuple[int, ...]) -> Tensor:
    flat = torch.from_numpy(data).flatten()
    return flat if dtype is None else flat.view(dtype).view(shape)


def _as_transformers(entries: dict[str, Entry], metadata: dict[str, str]) -> dict[str, Entry]:
    """Undoes llama.cpp's conversion of a decoder."""
    architecture = metadata.get("general.architecture")
    if architecture not in _DECODERS:
        return entries
    heads = metadata.get("llama.attention.head_count", "")
    interleaved = {"attn_q": heads, "attn_k": metadata.get("llama.attention.head_count_kv", heads)}
    renamed = {}
    for name, entry in entries.items():
        match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)", name)
        if match is not None and match[2] in _DECODER_NAMES:
            if architecture == "llama" and match[2] in interleaved:
                entry = _separate_halves(name, entry, interleaved[match[2]])
            block = "" if match[1] is None else f"model.layers.{match[1]}."
            name = f"{block}{_DECODER_NAMES[match[2]]}.{match[3]}"
        if name != "rope_freqs.weight":  # transformers derives these from its config
            renamed[name] = entry
    return renamed


def _separate_halves(name: str, entry: Entry, heads: str) -> Entry:
    """llama.cpp interleaves the two halves of each head's rows, for its rotary embedding."""
    n, count = math.prod(entry.shape[:1]), int(heads) if heads.isdecimal() else 0
    if count == 0 or n == 0 or n % (2 * count):
        raise ValueError(f"{name} must have an even number of rows for each of {heads!r} heads")

    def read() -> Tensor:
        stored = entry.read()
        return stored.view(count, n // count // 2, 2, -1).transpose(1, 2).reshape(stored.shape)

    return dataclasses.replace(entry, read=read)
