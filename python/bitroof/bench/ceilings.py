"""The roofline of the device, from the best that torch's own operations reach on it now."""

from dataclasses import dataclass
from functools import partial

import torch

from bitroof.bench.timing import Trial, cache_defeating_bytes, race

PRODUCT_SIZES = (512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_SECONDS = 4e-3
ROUNDS = 15


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    def seconds(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_second, operations / self.flops)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    return Ceilings(_bandwidth(device), _flops(device, dtype))


def _fastest(trials: list[Trial], device: torch.device) -> float:
    """A ceiling is the best case, and the first round is also the warm-up."""
    return min(race(trials * ROUNDS, device))


def _bandwidth(device: torch.device) -> float:
    # On a GPU, long enough that starting and draining the kernel do not count.
    size = cache_defeating_bytes(device) * (4 if device.type == "cuda" else 1)
    memory = torch.ones(2, size // 8 + 1, device=device)
    first, second = memory
    moves = (memory.sum, lambda: torch.dot(first, second), lambda: first.copy_(second))
    return memory.nbytes / _fastest([Trial(move) for move in moves], device)


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    def reached(element: torch.dtype) -> float:
        """Products grow until they fill the device, which for some CPUs and types is at once."""
        for size in PRODUCT_SIZES:
            a = torch.randn(size, size, dtype=element, device=device)
            seconds = _fastest([Trial(partial(torch.nn.functional.linear, a, a))], device)
            if seconds > LONG_ENOUGH_SECONDS:
                break
        return 2 * size**3 / seconds

    # A CPU without 16-bit arithmetic is fastest in f32.
    return max(map(reached, {dtype} if device.type == "cuda" else {dtype, torch.float32}))
