"""Keeps Python's time out of a GPU's figures."""

from collections.abc import Callable
from typing import Any

import torch


def replayable(
    run: Callable[[], object], device: torch.device, pool: Any = None
) -> Callable[[], object]:
    """Runs once, and returns what runs it again: on a GPU, a graph of the current side stream."""
    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, torch.cuda.current_stream()):
        run()

    def replay(_holds_the_tensors: object = run) -> None:
        graph.replay()

    return replay
