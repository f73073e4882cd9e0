"""`bitroof selftest`: every kernel that this machine can run, against plain torch operations."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

import bitroof
from bitroof import portable, testing, tiles
from bitroof.activations import INPUT_ACTS, activate
from bitroof.bench import check
from bitroof.bench.sample import quantize_as
from bitroof.bench.settings import Shape, parse_format
from bitroof.info import print_environment
from bitroof.layout import E4M3, SIGNED, UNSIGNED, Layout, Tensors
from bitroof.terminal import first_line, make_console, plain_table

FORMATS = (
    "int2 int3:g32 int4 int4:g32 int5 int6:g64 int7 int8 int8:g128 int8-convrot fp8 fp8-e5m2 "
    "fp8-block table4 orbit1 orbit2 orbit3 orbit4 orbit6 orbit8 "
    "int8+int8 int8-convrot+int8 int4+int8 table4+int8 fp8+fp8 fp8-e5m2+fp8 fp8-block+fp8 "
    "orbit2+orbit4 orbit3+orbit3 orbit4+orbit4 orbit8+orbit8"
)
# For each kind of device, a layer of several tiles and a ragged one, and the rows to run them at.
LAYERS = {
    "cpu": {Shape(104, 768): (1, 3, 8, 33), Shape(13, 204): (2, 17)},
    "cuda": {Shape(1040, 2304): (1, 2, 16, 50, 200, 1100), Shape(203, 1108): (1, 9, 130)},
}
# The orders of bytes that other programs hand over: order, bits, code type and group size.
FOREIGN = (
    (tiles.AWQ, 4, UNSIGNED, 128),
    (tiles.MARLIN, 4, UNSIGNED, 128),
    (tiles.MARLIN, 8, E4M3, 0),
    (tiles.TRANSPOSED, 8, SIGNED, 0),
)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
QUANTIZERS = "activation quantizers"
MOST_FAILURES_SHOWN = 3


@dataclass(frozen=True)
class Case:
    name: str
    weight: bitroof.Weight
    row_counts: Sequence[int]
    activations: str = "float"


@dataclass
class Tally:
    calls: int = 0
    worst: float = 0.0
    """The largest error, as a share of that allowed."""
    failures: list[str] = field(default_factory=list)

    def record(self, call: str, share: float, reason: str = "") -> None:
        self.calls += 1
        self.worst = max(self.worst, share)
        if share > 1:
            self.failures.append(f"{call}: {reason or f'{share:.3g} times the error allowed'}")


class Tester:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)
        self.kernels = testing.kernels(device, any_layout=True)
        self.tallies = {name: Tally() for name in (*self.kernels, QUANTIZERS)}

    def run(self) -> None:
        input_acts = itertools.cycle([None, None, "gelu_tanh", None, "swiglu"])
        cases = self._quantized_weights(), self._foreign_weights(), [self._two_level_weight()]
        for case in itertools.chain(*cases):
            text, tensors = case.weight.layout.text, case.weight.tensors
            if case.activations != "float":
                tensors = portable.with_rounded_table(tensors)
            stored = portable.dequantize(text, *tensors)
            for m, dtype in itertools.product(case.row_counts, DTYPES):
                self._test(case, stored, m, dtype, next(input_acts))

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def _quantized_weights(self) -> Iterator[Case]:
        for shape, row_counts in LAYERS[self.device.type].items():
            dense = self._random(*shape, dtype=torch.bfloat16) / math.sqrt(shape.k)
            for format in map(parse_format, FORMATS.split()):
                weight = quantize_as(dense, format)
                yield Case(f"{format} {shape}", weight, row_counts, format.activations)

    def _foreign_weights(self) -> Iterator[Case]:
        n, k = 256, 512
        for order, bits, code_type, group in FOREIGN:
            values = self._random(n * k * bits // 8).mul_(40).clamp_(-127, 127)
            codes = values.to(torch.float8_e4m3fn if code_type == E4M3 else torch.int8)
            scale = self._random(k // (group or k), n).abs_().add_(1).div_(1000)
            layout = Layout(n, k, bits, code_type, 1, group, order=order)
            tensors = Tensors(codes.view(torch.uint8), scale, -8 * scale if group else None)
            weight = bitroof.Weight(layout.text, tensors, torch.float32)
            yield Case(f"{bits} bits in layout {order}", weight, (1, 16, 60))

    def _two_level_weight(self) -> Case:
        """As GGUF's Q4_K."""
        n, k = 200, 512
        plain = bitroof.quantize(self._random(n, k) / math.sqrt(k), "int4", group_size=32).tensors
        coarse = self._random(n, k // 256).abs_().add_(0.5)
        weight = bitroof.Weight.affine(
            *plain[:3],
            bits=4,
            shape=(n, k),
            group_size=32,
            coarse_scale=coarse,
            coarse_shift=coarse,
            coarse_block=(1, 256),
        )
        return Case("int4 with two levels of scales", weight, (1, 16, 60))

    def _test(
        self, case: Case, stored: Tensor, m: int, dtype: torch.dtype, input_act: str | None
    ) -> None:
        (n, k), weight, mode = stored.shape, case.weight, case.activations
        call = f"{case.name}, M={m}, {dtype}" + (f", {input_act}" if input_act else "")
        x = self._random(m, 2 * k if input_act == "swiglu" else k, dtype=dtype)
        bias = self._random(n, dtype=dtype) / 8
        steps = weight.tensors.gather, weight.tensors.column_scale
        rows = activate(x.float(), INPUT_ACTS[input_act])
        rows = portable.transform(rows, *steps, weight.layout.rotation, weight.layout.block)
        if mode != "float":
            quantized = bitroof.quantize_activations(x, weight, mode, input_act=input_act)
            error = check.quantizer_error(quantized.codes, quantized.scale, rows, mode)
            self.tallies[QUANTIZERS].record(call, error / check.quantizer_tolerance(mode))
            rows = quantized.codes.float() * quantized.scale

        allowed = check.tolerance(dtype, check.OWN_ROUNDINGS) + check.sum_error(mode, weight)
        for kernel in self.kernels:
            y = x.new_full((m, n), math.nan)
            try:
                with testing.force_kernel(kernel):
                    bitroof.linear(x, weight, bias, activations=mode, input_act=input_act, out=y)
                error = check.worst_error(y.float() - bias, rows, stored)
                self.tallies[kernel].record(call, error / allowed)
            except NotImplementedError:
                continue  # it serves other calls, or other hardware
            except RuntimeError as failure:
                self.tallies[kernel].record(call, math.inf, first_line(failure))
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)  # ends the run if the GPU is lost


def _print_tallies(tallies: dict[str, Tally]) -> None:
    console = make_console()
    rows = [
        [name, str(tally.calls), f"{tally.worst:.0%}", "FAILED" if tally.failures else "ok"]
        for name, tally in tallies.items()
        if tally.calls
    ]
    console.print(plain_table(["kernel", "calls", "worst error, of that allowed", ""], rows))
    if idle := [name for name, tally in tallies.items() if not tally.calls]:
        console.print(f"Not run on this device: {', '.join(idle)}")
    for name, tally in tallies.items():
        for failure in tally.failures[:MOST_FAILURES_SHOWN]:
            console.print(f"FAILED {name}: {failure}")
        if len(tally.failures) > MOST_FAILURES_SHOWN:
            console.print(f"FAILED {name}: {len(tally.failures) - MOST_FAILURES_SHOWN} more calls")


def run_selftest(devices: Sequence[str], plan_as: str | None) -> bool:
    """Prints a report to paste into a bug, and says whether every kernel was right."""
    console, started, passed = make_console(), time.monotonic(), True
    with testing.plan_as(plan_as) if plan_as else nullcontext(), torch.no_grad():
        print_environment()
        for device in devices:
            console.print(f"\nTesting {device}" + (f", planned as {plan_as}" if plan_as else ""))
            tester = Tester(torch.device(device))
            try:
                tester.run()
            finally:
                _print_tallies(tester.tallies)
            tallies = [tester.tallies[name] for name in tester.kernels]
            passed &= any(tally.calls for tally in tallies)
            passed &= not any(tally.failures for tally in tester.tallies.values())
    verdict = "Passed" if passed else "FAILED: please paste this report into a bug. It ran"
    console.print(f"\n{verdict} in {time.monotonic() - started:.0f} s.")
    return passed
