"""The roofline of the device, from the best that torch's own operations reach on it now."""

from dataclasses import dataclass

import torch

from bitroof.bench.timing import Trial, cache_defeating_bytes, race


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
    return min(min(race(trials, device)) for _ in range(5))


def _bandwidth(device: torch.device) -> float:
    # On a GPU, long enough that starting and draining the kernel do not count.
    size = cache_defeating_bytes(device) * (4 if device.type == "cuda" else 1)
    memory = torch.ones(2, size // 8 + 1, device=device)
    first, second = memory
    moves = (memory.sum, lambda: torch.dot(first, second), lambda: first.copy_(second))
    return memory.nbytes / _fastest([Trial(move, samples=3) for move in moves], device)


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    # A CPU without 16-bit arithmetic is fastest in f32, and so slow in `dtype` that size matters.
    size, dtypes = (8192, {dtype}) if device.type == "cuda" else (768, {dtype, torch.float32})

    def product(element: torch.dtype) -> Trial:
        a = torch.randn(size, size, dtype=element, device=device)
        return Trial(lambda: torch.nn.functional.linear(a, a), samples=3)

    return 2 * size**3 / _fastest([product(element) for element in dtypes], device)
