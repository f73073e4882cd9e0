"""Clocks. Everything that is compared is sampled in turns, so that drift touches all alike."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[Tensor], Tensor]

GRAPH_MOST_ROWS = 512
GRAPH_FEWEST_CALLS = 32
GRAPH_REPLAYS = 7
# Launch costs and caches do not show in a call this long, and its graph would run for seconds.
GRAPH_LONGEST_CALL = 3e-3
CPU_SAMPLE_SECONDS = 5e-3
MOST_SAMPLES = 200


@dataclass(frozen=True)
class Trial:
    """Work to be timed: each of `samples` runs makes `calls` calls."""

    run: Callable[[], object]
    calls: int = 1
    samples: int = 1
    method: str = ""
    replayed: Tensor | None = None
    """What a graph's last call wrote. A kernel that escaped the capture leaves it wrong."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Captures need a side stream, and libraries set up their workspaces once for each stream."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def cache_defeating_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 160_000_000
    return max(300_000_000, 3 * int(torch.cuda.get_device_properties(device).L2_cache_size))


def _stopwatch(run: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Runs once. The result gives the seconds taken, after the device has been synchronized."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        return lambda: float(start.elapsed_time(end)) / 1e3
    started = time.perf_counter()
    run()
    seconds = time.perf_counter() - started
    return lambda: seconds


def race(
    trials: Sequence[Trial], device: torch.device, before_each: Callable[[], None] | None = None
) -> list[float]:
    """Each trial's median seconds per call, with its samples spread over the whole race."""
    turns = sorted(
        ((sample + 0.5) / trial.samples, index)
        for index, trial in enumerate(trials)
        for sample in range(trial.samples)
    )
    readings: list[list[Callable[[], float]]] = [[] for _ in trials]
    for _, index in turns:
        if before_each:
            before_each()
        readings[index].append(_stopwatch(trials[index].run, device))
    synchronize(device)
    return [
        statistics.median(read() for read in own) / trial.calls
        for own, trial in zip(readings, trials, strict=True)
    ]


def make_trial(
    copies: Sequence[Call], x: Any, seconds: float, between: Callable[[], object] | None = None
) -> Trial:
    """Cycles through `copies` of a layer that has already run once, by the method that suits x."""
    cycle, on_gpu = itertools.cycle(copies), x.device.type == "cuda"

    def step() -> Tensor:
        if between:
            between()
        return next(cycle)(x)

    def run(calls: int) -> Tensor:
        for _ in range(calls - 1):
            step()
        return step()

    # The better of two, so that one hiccup does not change the method.
    once = max(min(race([Trial(step)] * 2, x.device)), 1e-6)
    if on_gpu and x.shape[0] <= GRAPH_MOST_ROWS and once <= GRAPH_LONGEST_CALL:
        calls = len(copies) * math.ceil(GRAPH_FEWEST_CALLS / len(copies))
        return _captured(lambda: run(calls), calls)
    calls = 2 if on_gpu else math.ceil(CPU_SAMPLE_SECONDS / once)
    samples = min(max(round(seconds / (calls * once)), 3), MOST_SAMPLES)
    return Trial(lambda: run(calls), calls, samples, "events" if on_gpu else "clock")


def _captured(run: Callable[[], Tensor], calls: int) -> Trial:
    # Not torch.cuda.graph(), which may collect garbage each time: a sweep makes many graphs.
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as cleanup:
        if gc.isenabled():  # collecting an old graph would invalidate the capture
            gc.disable()
            cleanup.callback(gc.enable)
        graph.capture_begin()
        cleanup.callback(graph.capture_end)
        output = run()
    output.fill_(math.nan)
    graph.replay()
    return Trial(graph.replay, calls, GRAPH_REPLAYS, "graph", output)
