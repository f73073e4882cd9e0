"""What a call costs the thread that makes it, on a layer too small to matter."""

from functools import partial

import torch

import bitroof
from bitroof.bench.results import HostTime
from bitroof.bench.sample import quantize_as
from bitroof.bench.settings import Format, Shape
from bitroof.bench.timing import Call, Trial, race, synchronize

# Few enough for CUDA's launch queue even at several kernels a call, so that no call waits.
CALLS_PER_SAMPLE = 100
SAMPLES = 21
# On the CPU the arithmetic is part of the call, so there it must be next to nothing.
SHAPES = {"cuda": Shape(1024, 1024), "cpu": Shape(16, 128)}


def measure_host(format: Format, bias: bool, device: torch.device, dtype: torch.dtype) -> HostTime:
    n, k = SHAPES[device.type]
    dense = torch.nn.Linear(k, n, bias=bias, device=device, dtype=dtype).requires_grad_(False)
    weight, mode = quantize_as(dense.weight.detach(), format), format.activations
    offsets = dense.bias.detach() if bias else None
    x = torch.randn(1, k, device=device, dtype=dtype)

    # Each loop makes its call directly: a wrapper would add to one side only.
    def call_module(module: Call) -> None:
        for _ in range(CALLS_PER_SAMPLE):
            module(x)

    def call_function() -> None:
        for _ in range(CALLS_PER_SAMPLE):
            bitroof.linear(x, weight, offsets, activations=mode)

    loops = (
        partial(call_module, dense),
        partial(call_module, bitroof.Linear(weight, offsets, activations=mode)),
        call_function,
    )
    trials = [Trial(loop, CALLS_PER_SAMPLE, SAMPLES) for loop in loops]
    seconds = race(trials, torch.device("cpu"), before_each=partial(synchronize, device))
    return HostTime(str(format), bias, *(1e6 * each for each in seconds))
