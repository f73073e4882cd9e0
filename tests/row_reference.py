"""What bitroof.h says of input activations and quantized rows, in float64."""

import dataclasses
import functools
import math

import torch

from bitroof.codebooks import lloyd_max, surrogates  # test_golden.py holds both to OrbitQuant's

EPS32 = torch.finfo(torch.float32).eps


def activate(x, input_act):
    x = x.double()
    if input_act == "swiglu":
        gate, up = x.chunk(2, -1)
        return gate / (1 + torch.exp(-gate)) * up
    if input_act == "gelu_tanh":
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x


@functools.cache
def grid(activations, k, device):
    """The ascending values of the codes, the boundaries between them, and a factor of the scale."""
    if activations.startswith("orbit"):
        centroids, boundaries = lloyd_max(k, int(activations[5:]))
        levels, factor = surrogates(centroids)
    else:
        levels = torch.arange(-127, 128)
        if activations == "fp8":
            positive = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
            levels = torch.cat([-positive[1:].flip(0), positive])
        boundaries, factor = (levels[:-1] + levels[1:]) / 2, 1 / levels[-1].item()
    return levels.double().to(device), boundaries.double().to(device), factor


@dataclasses.dataclass(frozen=True)
class QuantizedRows:
    """Where float32's rounding could put a value on either side of a boundary, low < high."""

    low: torch.Tensor
    high: torch.Tensor
    scale: torch.Tensor
    scale_error: float  # relative

    @staticmethod
    def of(rows, activations, *, mixed):
        """`mixed` says that each value's error follows its row's greatest, as after a rotation."""
        k = rows.shape[-1]
        levels, boundaries, factor = grid(activations, k, rows.device)
        greatest = rows.abs().amax(-1, keepdim=True)
        scale_error = EPS32 * (16 if mixed else 2)
        if activations.startswith("orbit"):
            norm = rows.norm(dim=-1, keepdim=True)
            scale, divisor = norm * factor, norm + 1e-10
            scale_error += EPS32 * (4 + math.sqrt(k) / 2)
        else:
            scale = divisor = (greatest * factor).clamp(min=1e-30)
        slack = 2 * scale_error * rows.abs() + (16 * EPS32 * greatest if mixed else 0)
        if activations.startswith("orbit"):  # a GPU places a value within the codebook's range
            slack += 8 * EPS32 * boundaries[-1] * divisor * (greatest > 0)
        low, high = (
            levels[torch.bucketize(((rows + offset) / divisor).contiguous(), boundaries)]
            for offset in (-slack, slack)
        )
        return QuantizedRows(low, high, scale, scale_error)

    def check(self, codes, scale, label=""):
        assert (codes.shape, scale.shape) == (self.low.shape, self.scale.shape), label
        assert scale.dtype == torch.float32, label
        torch.testing.assert_close(
            scale.double(), self.scale, rtol=self.scale_error, atol=0, msg=lambda t: f"{label}: {t}"
        )
        values = codes.float()
        wrong = ~((self.low <= values) & (values <= self.high))
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{label}: {int(wrong.sum())} of {wrong.numel()} codes are wrong; at {first}, "
                f"got {values[first].item()} for {self.low[first].item()}"
            )

    @property
    def values(self):
        return self.scale * (self.low + self.high) / 2

    @property
    def doubt(self):
        return self.scale * (self.high - self.low) / 2


def rounded_table(table):
    """As integer activations meet a table. The division is float32's, which decides the ties."""
    step = (table.cpu().float().abs().max() / 127).clamp(min=1e-30)
    return ((table.cpu().float() / step).round().double() * step.double()).to(table.device)
