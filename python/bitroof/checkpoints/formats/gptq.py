"""GPTQ and AutoAWQ, which use the same names for words that run along N."""

from __future__ import annotations

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer, flag, unsupported
from bitroof.checkpoints.relayout import (
    build_rows,
    group_order,
    group_size,
    join_nibbles,
    reorder,
    zero_point_weight,
)
from bitroof.layout import ceil_div
from bitroof.packing import unpack
from bitroof.weight import Weight

_WORDS = [torch.int32]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies


class GptqOrAwq(Layer):
    markers = ("qweight",)
    parts = ("qweight", "qzeros", "scales", "g_idx")
    methods = ("gptq", "awq")
    transposes_conv1d = True

    @property
    def label(self) -> str:
        config = self.source.config
        if config.get("quant_method") == "awq":
            return f"AWQ {config.get('version') or config.get('format') or 'gemm'!s:.40}"
        if config.get("quant_method") != "gptq":
            return "GPTQ or AWQ, with no config"
        format = config.get("checkpoint_format") or config.get("format") or "gptq"
        format = "marlin" if flag(config, "is_marlin_format") else str(format).lower()
        return {"gptq": "GPTQ v1", "gptq_v2": "GPTQ v2"}.get(format, f"GPTQ {format:.40}")

    def read(self, n: int, k: int) -> Weight:
        config = self.config()
        if self.label.lower() not in ("awq gemm", "gptq v1", "gptq v2"):
            raise unsupported(self.label)
        groups = (self.shape("scales") or (1,))[0]
        stated = [config.get("group_size"), config.get("q_group_size")]
        size = group_size(k, groups, stated, self.prefix + "scales")
        scale = self.grid("scales", groups, n).T
        read = self._read_awq if config["quant_method"] == "awq" else self._read_gptq
        return read(n, k, scale, size)

    def _read_awq(self, n: int, k: int, scale: Tensor, size: int) -> Weight:
        if n % 8 or k % 2:
            raise ValueError(f"AWQ needs N a multiple of 8 and K even, got {n} x {k}")
        words = self.take("qweight", _WORDS, (k, n // 8))
        zeros = self.take("qzeros", _WORDS, (scale.shape[1], n // 8)).view(torch.uint8)

        def make(rows: slice) -> Tensor:
            # Pairs neighbours along K first, which leaves half as many bytes to transpose.
            data = words[:, rows.start // 8 : rows.stop // 8].view(torch.uint8)
            even, odd = data[0::2], data[1::2]
            fields = join_nibbles(even & 15, odd), (even >> 4).bitwise_or_(odd & 0xF0)
            columns = [field.T.contiguous().view(-1, 4, k // 2) for field in fields]
            picked = [columns[nibble % 2][:, nibble // 2] for nibble in _AWQ_NIBBLES]
            return torch.stack(picked, 1).flatten(0, 1)

        zeros = unpack(zeros, 4, n).view(len(zeros), -1, 8)[..., _AWQ_NIBBLES].flatten(1)
        return zero_point_weight(build_rows(n, k, 4, make), scale, zeros.T, 4, k, size)

    def _read_gptq(self, n: int, k: int, scale: Tensor, size: int) -> Weight:
        # GPTQModel can give each layer its own width, so the config's is only the fallback.
        shape, stated = self.shape("qweight"), self.source.config.get("bits")
        widths = [bits for bits in (2, 3, 4, 8) if shape == (ceil_div(k * bits, 32), n)]
        if not widths:
            raise ValueError(
                f"{self.prefix}qweight must have shape [{k} * bits / 32, {n}] for 2, 3, 4 or 8 "
                f"bits, got {list(shape)}"
            )
        bits = next((width for width in widths if width == stated), widths[0])
        words = self.take("qweight", _WORDS)
        zeros = self.take("qzeros", _WORDS, (scale.shape[1], ceil_div(n * bits, 32)))
        order = None
        if self.has("g_idx"):
            indices = self.take("g_idx", [torch.int32, torch.int64], (k,))
            order = group_order(indices, size, self.prefix + "g_idx")

        def make(rows: slice) -> Tensor:
            data = words[:, rows].T.flatten().view(torch.uint8).view(-1, 4 * len(words))
            return data if order is None else reorder(data, bits, order)

        zeros = _gptq_zeros(zeros, bits, n, v1=self.label == "GPTQ v1")
        return zero_point_weight(build_rows(n, k, bits, make), scale, zeros.T, bits, k, size, order)


def _gptq_zeros(words: Tensor, bits: int, n: int, v1: bool) -> Tensor:
    """Version 1 stores each zero point less 1."""
    top = (1 << bits) - 1
    if v1 and bits != 3:
        # A zero point of 0 borrowed from its neighbour, which a sum of whole words gives back.
        words = (words.long() + 0xFFFFFFFF // top).int()
    zeros = unpack(words.view(torch.uint8), bits, n)
    return (zeros + 1) & top if v1 and bits == 3 else zeros
