"""What a format and its mode of activations lose, against float64."""

import math

import torch

import bitroof
from bitroof.bench.results import Accuracy
from bitroof.bench.sample import quantize_as
from bitroof.bench.settings import Format, Shape

ROWS = 128
MOST_OUTPUTS = 512
# Transformers have a few channels that are far larger than the rest in every token.
OUTLIER_SPACING = 128
OUTLIER_SIZE = 50


def measure_accuracy(
    format: Format, shape: Shape, device: torch.device, dtype: torch.dtype
) -> Accuracy:
    n, k = min(shape.n, MOST_OUTPUTS), shape.k
    generator = torch.Generator().manual_seed(0)
    original = (torch.randn(n, k, generator=generator) / math.sqrt(k)).to(device, dtype)
    normal = torch.randn(ROWS, k, generator=generator)
    heavy = normal.clone()
    heavy[:, torch.randperm(k, generator=generator)[::OUTLIER_SPACING]] *= OUTLIER_SIZE

    weight = quantize_as(original, format)
    # Without its rotation, the weight stands for another matrix than the original.
    rotated = quantize_as(original, Format(format.name, format.group_size))
    is_original = rotated.layout == weight.layout
    errors: list[float | None] = []
    for values in (normal, heavy):
        x = values.to(device, dtype)
        y = bitroof.linear(x, weight, activations=format.activations).double()
        for dense in (weight.dequantize(torch.float64), original.double() if is_original else None):
            exact = None if dense is None else x.double() @ dense.T
            errors.append(None if exact is None else ((y - exact).norm() / exact.norm()).item())
    return Accuracy(str(format), n, k, *errors)
