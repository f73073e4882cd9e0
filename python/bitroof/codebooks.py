"""OrbitQuant's version 2 codebooks: Lloyd-Max for one coordinate of a random unit vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

_QUADRATURE_POINTS = 64
# The density is below 1e-31 of its peak beyond this many standard deviations.
_TAIL_DEVIATIONS = 12
_NEWTON_STEPS = 50


def lloyd_max(k: int, bits: int) -> tuple[Tensor, Tensor]:
    """The 2**bits ascending float32 centroids for rows of length k, and the boundaries between."""
    half = torch.tensor(_positive_centroids(k, bits), dtype=torch.float64, device="cpu")
    centroids = torch.cat([-half.flip(0), half])
    return centroids.float(), _midpoints(centroids).float()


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


def _midpoints(values: Tensor) -> Tensor:
    return (values[:-1] + values[1:]) / 2


def _gauss_legendre() -> tuple[Tensor, Tensor]:
    """Nodes and weights on [0, 1], from the eigenvectors of the Jacobi matrix."""
    order = torch.arange(1, _QUADRATURE_POINTS, dtype=torch.float64)
    nodes, vectors = torch.linalg.eigh(torch.diag(order / (4 * order**2 - 1).sqrt(), -1))
    return (nodes + 1) / 2, vectors[0] ** 2


def _cosine_power(sine: Tensor, power: float) -> Tensor:
    return torch.exp(torch.special.xlog1py(power / 2, -(sine**2)))


@functools.cache
def _positive_centroids(k: int, bits: int) -> list[float]:
    count = 1 << (bits - 1)
    if k == 1:  # the coordinate is 1 or -1, so any table that holds those is exact
        return [(index + 1) / count for index in range(count)]
    with torch.device("cpu"):
        return _solve(k, count).tolist()


def _solve(k: int, count: int) -> Tensor:
    """Newton's method on "each centroid is the mean of its cell".

    With t = sin(angle), the density (1 - t^2)^((k - 3) / 2) dt is cos(angle)^(k - 2) d(angle),
    which is smooth for every k.
    """
    last_angle = min(math.pi / 2, _TAIL_DEVIATIONS / math.sqrt(k))
    nodes, weights = _gauss_legendre()

    # Fine quantizers space their points by the cube root of the density: a close first guess.
    sines = _midpoints(torch.linspace(0, last_angle, 1 << 14, dtype=torch.float64)).sin()
    shares = _cosine_power(sines, k / 3).cumsum(0)
    middles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    centroids: Tensor = sines[torch.searchsorted(shares, middles * shares[-1])]

    for _ in range(_NEWTON_STEPS):
        edges = _midpoints(centroids)
        angles = torch.cat([edges.new_zeros(1), edges.asin(), edges.new_full((1,), last_angle)])
        widths = angles.diff()[:, None]
        points = (angles[:-1, None] + widths * nodes).sin()
        masses = _cosine_power(points, k - 2) * weights * widths
        mass = masses.sum(1)
        means = (masses * points).sum(1) / mass

        # How each mean follows its two edges, each of which follows two centroids.
        density = _cosine_power(edges, k - 3)
        by_upper = density * (edges - means[:-1]) / mass[:-1] / 2
        by_lower = density * (means[1:] - edges) / mass[1:] / 2
        beside = torch.diag(by_upper, 1) + torch.diag(by_lower, -1)
        step = torch.linalg.solve(torch.diag(1 - beside.sum(1)) - beside, means - centroids)
        centroids = centroids + step
        if step.abs().max() < 1e-10 * centroids[-1]:
            return centroids
    raise RuntimeError(f"the codebook of {2 * count} centroids for K = {k} did not converge")
