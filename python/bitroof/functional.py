"""bitroof.linear and bitroof.plan."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bitroof import ops
from bitroof.autograd import needs_gradient, run_linear
from bitroof.weight import Weight


class Plan(NamedTuple):
    kernel: str
    scratch_bytes: int


def check_options(w: object, activations: object) -> None:
    if not isinstance(w, Weight):
        raise TypeError(
            f"w must be a bitroof.Weight, as from bitroof.quantize, got {type(w).__name__}"
        )
    check_activations(activations)


def check_activations(activations: object) -> None:
    if activations != "float":
        raise ValueError(f'activations must be "float", got {activations!r}')


def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Tensor:
    """Returns `x @ W.T + bias`, of shape [..., N], summed in float32.

    Args:
        x: [..., K] in float16, bfloat16 or float32, with any strides.
        w: The N x K weight.
        bias: [N], in any of the three dtypes.
        activations: Must be "float".
        out: Receives the result. It may not overlap x, and gets no gradient.
        out_dtype: The result's dtype; by default that of `out`, or else of x.
        scratch_limit: The most temporary memory to use, in bytes; by default 64 MiB.
    """
    check_options(w, activations)
    if out is None:
        return run_linear(x, bias, out_dtype, scratch_limit, *w.arguments)
    ops.check_call_types(x, bias, out_dtype, scratch_limit)
    ops.require_tensor("out", out)
    if needs_gradient(x, bias) or needs_gradient(out, None):
        raise ValueError("out cannot carry a gradient, but x, bias or out requires one")
    ops.call(ops.linear_out, out, x, bias, out_dtype, scratch_limit, *w.arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def plan(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "float",
    out_dtype: torch.dtype | None = None,
    scratch_limit: int | None = None,
) -> Plan:
    """The kernel that `linear` would run for these arguments, and the scratch it would take."""
    check_options(w, activations)
    ops.check_call_types(x, bias, out_dtype, scratch_limit)
    return Plan(*ops.call(ops.plan, x, bias, out_dtype, scratch_limit, *w.arguments))
