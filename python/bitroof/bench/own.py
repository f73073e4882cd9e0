"""bitroof's entries in a race: the whole call, its two halves, and the call with adapters."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import bitroof
from bitroof.activations import ACTIVATIONS
from bitroof.bench import check
from bitroof.bench.layer import Layer
from bitroof.bench.sample import Sample
from bitroof.bench.settings import BITROOF, LORA, PRODUCT, QUANTIZER, Adapters, Format
from bitroof.portable import quantize_activations as quantize_in_torch

# The transformed input, the decoded weight and the output may each be rounded once.
ROUNDINGS = 6
# Tensor cores keep about 13 bits of a sum of FP8 products, until it is promoted.
FP8_SUM_ERROR = 0.005


def contenders(format: Format, lora: Adapters | None) -> dict[str, Callable[[Sample], Layer]]:
    found: dict[str, Callable[[Sample], Layer]] = {BITROOF: whole_call}
    if format.activations != "float":
        found |= {QUANTIZER: _quantizer, PRODUCT: _product}
    return found | ({LORA: partial(_with_adapters, lora)} if lora else {})


def _quantize(sample: Sample, x: Tensor) -> bitroof.QuantizedActivations:
    return bitroof.quantize_activations(x, sample.weight, sample.format.activations)


def _as_multiplied(sample: Sample, x: Tensor) -> Tensor:
    """Quantized rows come from bitroof, whose quantizer is checked as a contender of its own."""
    if sample.format.activations == "float":
        return sample.rotate(x)
    rows = _quantize(sample, x.to(sample.dtype))
    return rows.codes.float().mul_(rows.scale)


def whole_call(sample: Sample) -> Layer:
    mode = sample.format.activations

    def multiply(weight: bitroof.Weight, x: Tensor) -> Tensor:
        return bitroof.linear(x, weight, activations=mode)

    return Layer(
        multiply,
        sample.weight,
        sample.weight.nbytes,
        sample.stored,
        partial(_as_multiplied, sample),
        ROUNDINGS,
        FP8_SUM_ERROR if mode == "fp8" else 0,
    )


def _product(sample: Sample) -> Layer:
    return replace(whole_call(sample), convert_input=partial(_quantize, sample))


def _quantizer(sample: Sample) -> Layer:
    mode = ACTIVATIONS[sample.format.activations]

    def worst_error(scale: Tensor, x: Tensor) -> float:
        """How much further any value is from the input than torch's own rounding, in codes."""
        codes, worst = _quantize(sample, x).codes, torch.zeros((), device=x.device)
        rows = max(1, check.SLAB_ELEMENTS // x.shape[1])
        for slab in zip(x.split(rows), codes.split(rows), scale.split(rows), strict=True):
            x_slab, found, found_scale = slab
            exact = sample.rotate(x_slab.float())
            best, best_scale = quantize_in_torch(exact, *sample.unrotated.arguments, mode)
            excess = (found.float() * found_scale - exact).abs_()
            excess -= (best.float() * best_scale - exact).abs_()
            worst = torch.maximum(worst, (excess / best_scale).max())
        return check.as_number(worst)

    return replace(
        whole_call(sample),
        function=lambda _, x: _quantize(sample, x).scale,
        state=None,
        nbytes=0,
        worst_error=worst_error,
        roundings=0,
        # An orbit boundary is halfway between two centroids, and not between their surrogates.
        extra_error=1.01 if sample.format.activations.startswith("orbit") else 0.01,
    )


def _with_adapters(adapters: Adapters, sample: Sample) -> Layer:
    (n, k), (count, rank) = sample.shape, adapters
    generator = torch.Generator(sample.codes.device).manual_seed(1)

    def draw(rows: int, columns: int) -> Tensor:
        values = torch.randn(rows, columns, device=generator.device, generator=generator)
        return (values / math.sqrt(columns)).to(sample.dtype)

    # Unequal strengths are the usual case, and cost one more kernel.
    lora = [(draw(rank, k), draw(n, rank), 1 / (2 + index)) for index in range(count)]
    downs = torch.cat([down.float() for down, _, _ in lora])
    mode = sample.format.activations
    return replace(
        whole_call(sample),
        function=lambda weight, x: bitroof.linear(x, weight, activations=mode, lora=lora),
        reference=torch.cat([sample.stored, *(up.float() * s for _, up, s in lora)], 1),
        rotate=lambda x: torch.cat([_as_multiplied(sample, x), x @ downs.T], 1),
        roundings=ROUNDINGS + 2,
    )
