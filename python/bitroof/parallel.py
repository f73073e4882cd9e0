"""bitroof.parallelize: tensor parallelism on torch.distributed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bitroof.convert import Model, dense_layer, replace_modules
from bitroof.layout import Tensors, ceil_div, row_bytes
from bitroof.module import Linear
from bitroof.selection import is_plain, matching
from bitroof.weight import Weight

# Named as in torch and transformers, which speak of the columns and rows of Wᵀ.
# Each says whether the input arrives split, and whether the output leaves so.
_STYLES = {
    "colwise": (False, True),
    "colwise_gather_output": (False, False),
    "rowwise": (True, False),
}


def parallelize(
    model: Model, plan: Mapping[str, str] | None = None, *, group: dist.ProcessGroup | None = None
) -> Model:
    """Keeps only this process's share of the planned layers, in place, and returns the model.

    Every process of the group must call it on the same model, and then give it the same inputs.
    After an error the model is unchanged.

    Args:
        plan: Maps patterns, as in `quantize_model`'s skip, to "colwise" (splits the outputs),
            "colwise_gather_output" (then joins them) or "rowwise" (takes split inputs, and sums
            the results). By default a transformers model's own plan.
        group: The processes; by default all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("parallelize needs torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must include this process, got one without {dist.get_rank()}")
    if plan is None:
        plan = _own_plan(model, dist.get_world_size(group))
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan must map patterns to styles, got {type(plan).__name__}")
    replacements: dict[nn.Module, nn.Module] = {}
    for pattern, style in plan.items():
        if style not in _STYLES:
            raise ValueError(f"plan[{pattern!r}] must be {' or '.join(_STYLES)}, got {style!r}")
        for name, layer in matching(model, pattern, "plan").items():
            try:
                if layer not in replacements:
                    replacements[layer] = ParallelLinear(layer, style, group)
            except (TypeError, ValueError) as error:
                raise type(error)(f"cannot split {name} {style}: {error}") from None
    replace_modules(model, replacements)
    return model


def _own_plan(model: Any, processes: int) -> dict[str, str]:
    plan = dict(getattr(model, "tp_plan", None) or {})
    if not plan:
        raise ValueError("plan must be given for a model that has no tp_plan, got None")
    config = model.config.get_text_config()
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None) or processes) % processes:
            raise ValueError(f"{key} must be a multiple of the {processes} processes, got {heads}")
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    # An embedding stays whole, and so a head that is tied to it.
    whole = {name for name, module in model.named_modules() if tied and module is head}
    return {
        pattern: style
        for pattern, style in plan.items()
        if pattern not in whole and not style.startswith("embedding")
    }


class ParallelLinear(nn.Module):
    """One process's share of a quantized or dense layer, and the exchange that completes it."""

    def __init__(self, layer: nn.Module, style: str, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        if not isinstance(layer, nn.Linear) or not is_plain(layer):
            raise TypeError(f"the layer must be linear, with no hooks, got {type(layer).__name__}")
        self.style, self.group = style, group
        self.splits_input, self.splits_output = _STYLES[style]
        size = layer.in_features if self.splits_input else layer.out_features
        processes, rank = dist.get_world_size(group), dist.get_rank(group)
        if size % processes:
            raise ValueError(f"the size must be a multiple of {processes} processes, got {size}")
        shares = [
            slice(i * size // processes, (i + 1) * size // processes) for i in range(processes)
        ]
        if self.splits_input:
            if isinstance(layer, Linear):
                for share in shares:  # so that all processes raise, and none waits for another
                    layer.weight[:0, share]
            self.shard = _shard(layer, (slice(None), shares[rank]), None)
            self.bias = _copy(layer.bias)  # added once, after the sum
        else:
            bias = None if layer.bias is None else _copy(layer.bias, shares[rank])
            self.shard = _shard(layer, (shares[rank], slice(None)), bias)
            self.bias = None
        self.train(layer.training)

    @property
    def weight(self) -> Tensor | Weight:
        """For model code that reads its dtype or device."""
        return self.shard.weight

    def forward(self, input: Tensor) -> Tensor:
        if self.splits_input:
            total: Tensor = _Sum.apply(self.shard(input), self.group)
            return total if self.bias is None else torch.add(total, self.bias).to(total.dtype)
        y: Tensor = self.shard(
            _Broadcast.apply(input, self.group) if input.requires_grad else input
        )
        if not self.splits_output:
            y = _Join.apply(y, self.group)
        return y

    def extra_repr(self) -> str:
        return self.style


def _copy(tensor: Tensor | None, index: Any = ...) -> nn.Parameter | None:
    if tensor is None:
        return None
    part = tensor.detach()[index].clone(memory_format=torch.contiguous_format)
    return nn.Parameter(part, tensor.requires_grad)


def _shard(layer: nn.Linear, index: tuple[slice, slice], bias: Tensor | None) -> nn.Linear:
    """In memory of its own, so that the whole weight can be freed."""
    if isinstance(layer, Linear):
        return Linear(_compact(layer.weight[index]), bias, activations=layer.activations)
    weight = _copy(layer.weight, index)
    assert weight is not None
    return dense_layer(weight, bias)


def _compact(w: Weight) -> Weight:
    """A copy whose rows are padded as `quantize` pads them."""
    codes, layout = w.tensors.codes, w.layout
    width = ceil_div(layout.k * layout.bits, 8)
    rows = codes.new_zeros(layout.n, row_bytes(layout.k, layout.bits))
    rows[:, :width] = codes[:, :width]
    others = (
        t if t is None else t.clone(memory_format=torch.contiguous_format) for t in w.tensors[1:]
    )
    return Weight(layout.text, Tensors._make((rows, *others)), w.dtype)


def _summed(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Broadcast(torch.autograd.Function):
    """Marks an input that every process holds, and so contributes a gradient to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        return _summed(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.width, ctx.rank = part.shape[-1], dist.get_rank(group)
        parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, part.contiguous(), group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.narrow(-1, ctx.rank * ctx.width, ctx.width), None
