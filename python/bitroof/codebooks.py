"""OrbitQuant's version 2 codebooks: Lloyd-Max for one coordinate of a random unit vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from bitroof import ops

_SURROGATE_STEPS = 2000


@functools.cache
def _centroids(k: int, bits: int) -> list[float]:
    centroids: list[float] = ops.call(ops.codebook, k, bits).tolist()
    return centroids


def lloyd_max(k: int, bits: int) -> tuple[Tensor, Tensor]:
    """The 2**bits ascending float32 centroids for rows of length k, and the boundaries between."""
    centroids = torch.tensor(_centroids(k, bits), dtype=torch.float64, device="cpu")
    return centroids.float(), ((centroids[:-1] + centroids[1:]) / 2).float()


def surrogates(centroids: Tensor) -> tuple[Tensor, float]:
    """The int8 levels, on the CPU, and the scale with which OrbitQuant approximates centroids."""
    targets = centroids.detach().cpu().double()
    steps = torch.arange(_SURROGATE_STEPS * 3 // 2 + 1, dtype=torch.float64, device="cpu")
    scales = (targets.abs().max() / 127 * (0.5 + steps / _SURROGATE_STEPS))[:, None]
    levels = (targets / scales).round().clamp(-127, 127)
    best = (levels * scales - targets).square().mean(1).argmin()
    return levels[best].to(torch.int8), float(scales[best])


def make_encoder(k: int, bits: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Maps 1-D values to the uint8 codes that torch.bucketize gives, several times faster.

    A table of equal cells, each too narrow to be near two boundaries, leaves one comparison.
    """
    centroids, boundaries = lloyd_max(k, bits)
    width, lowest = float(centroids.diff().min()) / 3, float(centroids[0])
    cells = math.ceil(-2 * lowest / width)
    starts = lowest + (torch.arange(cells + 1, dtype=torch.float32, device="cpu") - 0.5) * width
    passed = torch.bucketize(starts, boundaries)
    ahead = torch.nn.functional.pad(boundaries, (0, 1), value=math.inf)[passed].to(device)
    passed = passed.to(device, torch.uint8)

    def encode(values: Tensor) -> Tensor:
        cell = (values - lowest).div_(width).clamp_(0, cells).int()
        return passed.index_select(0, cell).add_(values > ahead.index_select(0, cell))

    return encode
