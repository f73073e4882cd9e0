"""The layouts other than rows (bitroof_layout of bitroof.h), in plain torch operations.

Each is a permutation of digits of n and k, whose letters are those of the header.
"""

from __future__ import annotations

import torch
from torch import Tensor

ROWS, TRANSPOSED, AWQ, MARLIN = range(4)
MARLIN_TILE_ROWS, MARLIN_TILE_COLUMNS = 64, 16

_MARLIN_SIZES = {"w": 4, "h": 2, "c": 8, "u": 2, "v": 4, "e": 2}
# "N" and "K" count whole tiles.
_MARLIN_NATURAL = "NwhcKuve"
_MARLIN_STORED = {4: "KNcvwehu", 8: "KNcvwheu"}


def _reorder(codes: Tensor, sizes: dict[str, int], source: str, target: str) -> Tensor:
    digits = codes.reshape([sizes[letter] for letter in source])
    return digits.permute([source.index(letter) for letter in target])


def _marlin_sizes(n: int, k: int) -> dict[str, int]:
    return _MARLIN_SIZES | {"N": n // MARLIN_TILE_ROWS, "K": k // MARLIN_TILE_COLUMNS}


def _split(data: Tensor, bits: int) -> Tensor:
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1)


def join_nibbles(codes: Tensor) -> Tensor:
    return torch.add(codes[..., ::2], codes[..., 1::2], alpha=16)


def _join(codes: Tensor, bits: int, rows: int) -> Tensor:
    codes = codes.reshape(rows, -1)
    return codes if bits == 8 else join_nibbles(codes)


def codes_in_rows(order: int, codes: Tensor, n: int, k: int, bits: int, rows: slice) -> Tensor:
    """The bytes of some rows of a weight. `rows` begins and ends on whole tiles, or at N."""
    count = rows.stop - rows.start
    data = codes.reshape(-1).view(torch.uint8)[: n * -(-k * bits // 8)]
    if order == TRANSPOSED:
        return data.view(-1, n)[:, rows].T.contiguous()
    if order == AWQ:
        sizes = {"N": count // 4, "K": k // 64, "n": 4, "k": 2, "a": 4, "b": 4, "c": 2}
        stored = _split(data.view(n, -1)[rows], bits)
        return _join(_reorder(stored, sizes, "NKnkbca", "NnKkabc"), bits, count)
    stored = _split(data.view(k // MARLIN_TILE_COLUMNS, n, -1)[:, rows], bits)
    natural = _reorder(stored, _marlin_sizes(count, k), _MARLIN_STORED[bits], _MARLIN_NATURAL)
    return _join(natural, bits, count)


def factors_in_rows(order: int, table: Tensor, rows: slice) -> Tensor:
    """[rows, groups] from a table of [groups, N]."""
    table = table[:, rows]
    groups, count = table.shape
    if order == MARLIN:
        runs = table.reshape(groups, -1, *((8, 8, 1) if groups > 1 else (4, 4, 2)))
        table = runs.transpose(2, 3).reshape(groups, count)
    return table.T


def marlin_tiles(rows: Tensor, bits: int, columns: Tensor | None = None) -> Tensor:
    """Bytes [K / 16, 2 * N * bits] from the rows' bytes, whose `columns` are first gathered."""
    n, k = len(rows), rows.shape[1] * 8 // bits
    codes = _split(rows, bits).reshape(n, k)
    if columns is not None:
        codes = codes.index_select(1, columns)
    stored = _reorder(codes, _marlin_sizes(n, k), _MARLIN_NATURAL, _MARLIN_STORED[bits])
    return _join(stored, bits, k // MARLIN_TILE_COLUMNS)
