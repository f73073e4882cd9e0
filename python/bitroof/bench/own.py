"""bitroof's entries in a race: the whole call, its two halves, and the call with adapters."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import bitroof
from bitroof.bench import check
from bitroof.bench.layer import Layer
from bitroof.bench.sample import Sample
from bitroof.bench.settings import BITROOF, LORA, PRODUCT, QUANTIZER, Adapters, Format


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
        check.OWN_ROUNDINGS,
        check.sum_error(mode, sample.weight),
    )


def _product(sample: Sample) -> Layer:
    return replace(whole_call(sample), convert_input=partial(_quantize, sample))


def _quantizer(sample: Sample) -> Layer:
    mode = sample.format.activations

    def worst_error(scale: Tensor, x: Tensor) -> float:
        rows = max(1, check.SLAB_ELEMENTS // x.shape[1])
        slabs = (part.split(rows) for part in (_quantize(sample, x).codes, scale, x))
        return max(
            check.quantizer_error(codes, scales, sample.rotate(values.float()), mode)
            for codes, scales, values in zip(*slabs, strict=True)
        )

    return replace(
        whole_call(sample),
        function=lambda _, x: _quantize(sample, x).scale,
        state=None,
        nbytes=0,
        worst_error=worst_error,
        roundings=0,
        extra_error=check.quantizer_tolerance(mode),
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
        roundings=check.OWN_ROUNDINGS + 2,
    )
