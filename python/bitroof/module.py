"""bitroof.Linear: a module that keeps a Weight in plain buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bitroof import ops
from bitroof.activations import ACTIVATIONS
from bitroof.autograd import run_linear, run_plain_linear
from bitroof.functional import check_options, linear
from bitroof.layout import FLOAT_DTYPES, Layout, Tensors, as_integers, transform_digest
from bitroof.shared_input import QuantizedActivations
from bitroof.transforms import checked_permutation
from bitroof.weight import Weight, check_finite

# Weights share these small tensors. Each layer copies them, since offloaders swap a buffer's
# `.data` and safetensors refuses shared memory.
_SHARED = ("table", "gather", "column_scale")
_FACTORS = Tensors._fields[1:]


def stand_in() -> Tensor:
    """What a saved layer has in place of a dense weight. Its shape fits no dense layer.

    Loaders take a missing weight for one that is yet to be trained, and draw it at random. All of
    them refuse one of the wrong shape.
    """
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


class Linear(nn.Linear):
    """An nn.Linear with a Weight. Casts such as `.half()` change the bias and `weight.dtype` only.

    A bias that is an nn.Parameter stays one; any other becomes a buffer. `codes` may be assigned
    a frozen nn.Parameter, for offloaders that move nothing else.
    """

    bias: Tensor | None  # type: ignore[assignment]
    replaces_conv1d = False  # whose dense weight is the transpose, as a saved file must say
    codes: Tensor
    activations: str
    _transform_digest: str | None = None

    def __init__(
        self, w: Weight, bias: Tensor | None = None, *, activations: str = "float"
    ) -> None:
        check_options(w, activations)
        nn.Module.__init__(self)  # nn.Linear's would make a dense weight
        self.__dict__["activations"] = activations  # __setattr__ would look for the weight
        self._hold(w)
        if bias is not None:
            _check_bias(bias, w)
        if isinstance(bias, nn.Parameter):
            self.register_parameter("bias", bias)
        else:
            self.register_buffer("bias", bias)

    def _hold(self, w: Weight) -> None:
        self.out_features, self.in_features = w.shape
        self._layout, self._dtype = w.arguments[0], w.dtype
        self._transform_digest = w.transform_digest or transform_digest(w.tensors)
        for name, tensor in w.tensors._asdict().items():
            if name in self._parameters:
                self._parameters[name] = nn.Parameter(tensor, requires_grad=False)
            elif name in _SHARED and tensor is not None:
                with torch.inference_mode(False):  # a later call may need gradients
                    self.register_buffer(name, tensor.clone())
            else:
                self.register_buffer(name, tensor)

    @property
    def weight(self) -> Weight:  # type: ignore[override]
        """A view of the present buffers. Assign a Weight of the same shape to replace them."""
        buffers = self._buffers  # as in forward
        codes = buffers.get("codes")
        factors: list[Any] = [buffers[name] for name in _FACTORS]
        tensors = Tensors(self.codes if codes is None else codes, *factors)
        return Weight(self._layout, tensors, self._dtype, self._transform_digest)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activations":
            check_options(self.weight, value)
        # Not a property's setter, which Module.__setattr__ passes over for a Parameter.
        if name != "weight":
            return super().__setattr__(name, value)
        check_options(value, self.activations)
        if value.shape != self.weight.shape:
            raise ValueError(f"weight must be {list(self.weight.shape)}, got {list(value.shape)}")
        self._hold(value)

    def forward(self, input: Tensor | QuantizedActivations) -> Tensor:
        # Module.__getattr__ would cost about half a microsecond for each tensor.
        buffers = self._buffers
        bias = self._parameters.get("bias", buffers.get("bias"))
        if bias is None and "bias" not in buffers:  # parametrized, or replicated by DataParallel
            bias = self.bias
        if isinstance(input, QuantizedActivations):
            return linear(input, self.weight, bias, activations=self.activations)
        codes = buffers.get("codes")  # unless they are a parameter
        weight = (
            self._layout,
            self.codes if codes is None else codes,
            buffers["scale"],
            buffers["shift"],
            buffers["table"],
            buffers["gather"],
            buffers["column_scale"],
            buffers["coarse_scale"],
            buffers["coarse_shift"],
        )
        if self.activations == "float":
            return run_plain_linear(input, bias, weight)
        return run_linear(input, bias, None, None, *weight, ACTIVATIONS[self.activations])

    def reset_parameters(self) -> None:
        raise TypeError("a quantized weight cannot be drawn anew: assign layer.weight instead")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self.weight.describe()}"
            + ("" if self.activations == "float" else f", activations={self.activations}")
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        w = self.weight
        dtype = fn(torch.empty(0, dtype=w.dtype, device=w.device)).dtype

        def convert(tensor: Tensor) -> Tensor:
            if not any(tensor is part for part in w.tensors):
                return fn(tensor)
            integers = as_integers(tensor)
            moved = fn(integers)
            if moved.dtype != integers.dtype:  # Module.type casts integers too
                return tensor.to(moved.device)
            return tensor if moved is integers else moved.view(tensor.dtype)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._dtype = dtype
        return self

    def get_extra_state(self) -> Tensor:
        """The layout, since the tensors of different formats can have the same shapes."""
        return torch.tensor([int(field) for field in self._layout.split()], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to do: _load_from_state_dict has found it equal to this layer's."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = stand_in()

    def _check_state(self, layout: Tensor | None, given: dict[str, Tensor]) -> None:
        """Refuses the weight as a whole, so that a layer is never left with parts of two."""
        if layout is not None and layout.tolist() != self.get_extra_state().tolist():
            raise ValueError(
                f"the format must be this layer's {Layout.parse(self._layout)}, "
                f"got the fields {layout.tolist()}"
            )
        held = self.weight.tensors
        for name, tensor in given.items():
            ops.require_tensor(name, tensor)
            shape = getattr(getattr(held, name), "shape", None)
            if tensor.shape != shape:
                rule = "be absent" if shape is None else f"have shape {list(shape)}"
                raise ValueError(f"{name} must {rule}, got shape {list(tensor.shape)}")
        mixed = held._replace(**given)
        on_meta = (None if t is None else t.new_empty(t.shape, device="meta") for t in mixed)
        ops.call(ops.check_weight, self._layout, *on_meta)
        check_finite(Tensors._make(map(given.get, Tensors._fields)))
        if "gather" in given:
            checked_permutation(given["gather"])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        held = self.weight.tensors._asdict()
        given = {n: state_dict[prefix + n] for n in held if prefix + n in state_dict}
        try:
            self._check_state(state_dict.get(prefix + "_extra_state"), given)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        for name, new in given.items():
            old = held[name]
            if new.dtype != old.dtype or 0 in old.stride():  # copying in place would round or fail
                with torch.inference_mode(False):  # a later call may need gradients
                    blank = old.new_empty(new.shape, dtype=new.dtype)
                    is_parameter = name in self._parameters
                    setattr(self, name, nn.Parameter(blank, False) if is_parameter else blank)
        if getattr(state_dict.get(prefix + "weight"), "shape", None) == stand_in().shape:
            del state_dict[prefix + "weight"]  # from the loader's own copy
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._transform_digest = transform_digest(self.weight.tensors)


def _check_bias(bias: Tensor, w: Weight) -> None:
    ops.require_tensor("bias", bias)
    if bias.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(f"bias must be float32, float16 or bfloat16, got {bias.dtype}")
    if bias.shape != w.shape[:1] or bias.device != w.device:
        raise ValueError(
            f"bias must have shape [{w.shape[0]}] on {w.device}, as the weight has, "
            f"got {list(bias.shape)} on {bias.device}"
        )
