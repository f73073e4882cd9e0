"""The form in which every contender, bitroof included, enters a race."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from bitroof.bench.timing import Call

# Peers round scales, zero points and sometimes partial sums to the activations' dtype.
PEER_ROUNDINGS = 16


class UnsupportedError(Exception):
    """The contender has no kernel for this case. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(frozen=True)
class Layer:
    function: Callable[[Any, Any], Tensor]
    """Takes `state` and x."""
    state: Any
    """The weight as the contender stores it. It is deep-copied to defeat the caches."""
    nbytes: int
    reference: Tensor
    """The f32 matrix that `function` should multiply by."""
    rotate: Callable[[Tensor], Tensor] | None = None
    """What `function` should do to x first, in f32."""
    roundings: float = PEER_ROUNDINGS
    """The error allowed, in epsilons of the activations' dtype."""
    extra_error: float = 0.0
    caveat: str = ""
    """Why its time is not comparable with bitroof's, if it is not."""
    most_rows: int | None = None
    convert_input: Callable[[Tensor], Any] | None = None
    """Applied to x outside the timing."""
    worst_error: Callable[[Tensor, Tensor], float] | None = None
    """Of a result for an x, if the result is not a product."""

    def copies(self, count: int) -> list[Call]:
        states = [self.state, *(copy.deepcopy(self.state) for _ in range(count - 1))]
        return [partial(self.function, state) for state in states]
