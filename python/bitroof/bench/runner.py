"""A run: for each layer and format, builds the contenders once, then races them at each M."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor

import bitroof
import bitroof.testing
from bitroof.bench import check, own, timing
from bitroof.bench.accuracy import measure_accuracy
from bitroof.bench.ceilings import measure_ceilings
from bitroof.bench.host import measure_host
from bitroof.bench.layer import Layer, UnsupportedError, require
from bitroof.bench.peers import PEERS
from bitroof.bench.results import Report, Result
from bitroof.bench.sample import Sample, make_sample, quantize_as
from bitroof.bench.settings import BITROOF, DENSE, DTYPES, LORA, PRODUCT, Settings
from bitroof.functional import check_options
from bitroof.info import describe_environment
from bitroof.terminal import first_line

# Bounds the size of a graph. Only layers of a few kilobytes reach it.
MOST_COPIES = 4096
BETWEEN_ELEMENTS = 1 << 14
# Enough that the cost of launching their graph is not subtracted from every layer.
BETWEEN_CALLS = 256


class DeviceLostError(RuntimeError):
    """A kernel faulted, after which CUDA runs nothing more in this process."""


def _dense_layer(sample: Sample) -> Layer:
    def multiply(weight: Tensor, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight)

    weight = sample.stored.to(sample.dtype)
    return Layer(multiply, weight, weight.nbytes, sample.stored)


@dataclass(frozen=True)
class Entrant:
    """A contender that is ready to run, or, without a layer, the reason why it is not."""

    template: Result
    layer: Layer | None = None
    copies: tuple[timing.Call, ...] = ()


class Runner:
    """Fills `report` as it goes, so that an interrupted run keeps what it has measured."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = torch.device(settings.device)
        self.dtype: torch.dtype = getattr(torch, DTYPES[settings.dtype])
        self.footprint = settings.footprint_bytes or timing.cache_defeating_bytes(self.device)
        self._reject_bad_settings()

        absences = {name: PEERS[name].absence(self.device) for name in settings.peers}
        peers = {name: PEERS[name] for name, absence in absences.items() if absence is None}
        self.adapters: dict[str, Callable[[Sample], Layer]] = {DENSE: _dense_layer}
        self.adapters |= {name: peer.enter for name, peer in peers.items()}

        self.generator = torch.Generator(self.device).manual_seed(0)
        self.between: Callable[[], object] | None = None
        with timing.working_on(self.device):
            self.ceilings = measure_ceilings(self.device, self.dtype)
            if settings.between:
                self.between = torch.zeros(BETWEEN_ELEMENTS, device=self.device).neg_
            timing.synchronize(self.device)

        environment = describe_environment(self.device)
        environment["peers"] = {peer.distribution: peer.version() for peer in peers.values()}
        self.report = Report(
            environment,
            asdict(settings)
            | {
                "workload": {str(shape): rows for shape, rows in settings.workload.items()},
                "formats": [str(format) for format in settings.formats],
                "footprint_bytes": self.footprint,
            },
            asdict(self.ceilings),
            {name: absence for name, absence in absences.items() if absence},
        )

    def _reject_bad_settings(self) -> None:
        for format in self.settings.formats:
            check_options(quantize_as(torch.ones(2, 256), format), format.activations)
        with self._planned_as():
            pass  # which refuses a bad name
        kernel, kernels = self.settings.kernel, bitroof.testing.kernels(self.device)
        if kernel is not None and kernel not in kernels:
            raise ValueError(f"--kernel must be one of {', '.join(kernels)}; got {kernel!r}")

    def run(self, announce: Callable[[str], object] = lambda _: None) -> None:
        """Calls `announce` with the name of each part before starting it."""
        with torch.no_grad(), timing.working_on(self.device), self._planned_as():
            for shape, row_counts in self.settings.workload.items():
                original = (self._random(*shape) / math.sqrt(shape.k)).to(self.dtype)
                for format in self.settings.formats:
                    announce(f"{format} {shape}")
                    self._sweep(make_sample(original, format, row_counts))
            if not self.report.bitroof_is_faulty():
                announce("errors")
                first = next(iter(self.settings.workload))
                for format in self.settings.formats:
                    self.report.accuracy.append(
                        measure_accuracy(format, first, self.device, self.dtype)
                    )
            if self.settings.host and not self.report.bitroof_is_faulty():
                announce("host time")
                for format in self.settings.formats:
                    for bias in (False, True):
                        self.report.host.append(measure_host(format, bias, self.device, self.dtype))
        self.report.complete = True

    def _random(self, rows: int, columns: int) -> Tensor:
        options = {"device": self.device, "dtype": self.dtype, "generator": self.generator}
        return torch.randn(rows, columns, **options)  # type: ignore[call-overload,no-any-return]

    def _sweep(self, sample: Sample) -> None:
        adapters = own.contenders(sample.format, self.settings.lora) | self.adapters
        entrants = [self._enter(name, adapter, sample) for name, adapter in adapters.items()]
        for m in sample.row_counts:
            self._race(entrants, self._random(m, sample.shape.k), sample.format.activations)
            if m <= timing.GRAPH_MOST_ROWS:  # a graph's memory stays reserved after it has gone
                torch.cuda.empty_cache()

    def _enter(self, contender: str, adapter: Callable[[Sample], Layer], sample: Sample) -> Entrant:
        template = Result(str(sample.format), *sample.shape, m=0, contender=contender)
        try:
            layer = adapter(sample)
            count = math.ceil(self.footprint / layer.nbytes) if layer.nbytes else 1
            copies = layer.copies(min(count, MOST_COPIES))
            timing.synchronize(self.device)
        except Exception as error:
            self._record_failure(template, error)
            return Entrant(template)
        template.caveat = layer.caveat or None
        template.weight_bytes, template.copies = layer.nbytes, len(copies)
        template.tolerance = check.tolerance(self.dtype, layer.roundings) + layer.extra_error
        return Entrant(template, layer, tuple(copies))

    def _race(self, entrants: list[Entrant], x: Tensor, activations: str) -> None:
        results = [replace(entrant.template, m=len(x)) for entrant in entrants]
        with self._forced_kernel():
            qualified = [
                (result, trial)
                for entrant, result in zip(entrants, results, strict=True)
                if (trial := self._qualify(entrant, x, activations, result))
            ]
            trials = [trial for _, trial in qualified]
            if self.between:
                no_layers: list[timing.Call] = [lambda x: x] * BETWEEN_CALLS
                trials.append(timing.make_trial(no_layers, x[:1, :0], 0, self.between))
            seconds = timing.race(trials, self.device)

        between_us = 1e6 * seconds.pop() if self.between else None
        for (result, trial), each in zip(qualified, seconds, strict=True):
            result.us = max(1e6 * each - (between_us or 0), 1e-3)
            result.between_us, result.method = between_us, trial.method
            m, n, k = result.m, result.n, result.k
            moved = (result.weight_bytes or 0) + m * (n + k) * self.dtype.itemsize
            # Products of bytes count as twice as fast as those of 16 bits.
            operations = (
                m * n * k * (2 if activations == "float" or result.contender == DENSE else 1)
            )
            result.roofline_us = 1e6 * self.ceilings.seconds(moved, operations)
        self.report.results += results

    def _forced_kernel(self) -> AbstractContextManager[object]:
        kernel = self.settings.kernel
        return nullcontext() if kernel is None else bitroof.testing.force_kernel(kernel)

    def _planned_as(self) -> AbstractContextManager[object]:
        name = self.settings.plan_as
        return nullcontext() if name is None else bitroof.testing.plan_as(name)

    def _qualify(
        self, entrant: Entrant, x: Tensor, activations: str, result: Result
    ) -> timing.Trial | None:
        """A trial, if the contender gets x right. Otherwise `result` says what happened."""
        layer = entrant.layer
        if layer is None:
            return None
        try:
            require(len(x) <= (layer.most_rows or len(x)), f"not run above M={layer.most_rows}")
            if result.contender in (BITROOF, PRODUCT, LORA):
                result.kernel = self._plan(x, layer.state, activations)
            given = layer.convert_input(x) if layer.convert_input else x
            is_right = partial(_judge, result, given if isinstance(given, Tensor) else x, layer)
            if not is_right(entrant.copies[-1](given)):
                return None
            trial = timing.make_trial(entrant.copies, given, self.settings.seconds, self.between)
            return trial if trial.replayed is None or is_right(trial.replayed) else None
        except Exception as error:
            self._record_failure(result, error)
            return None

    def _plan(self, x: Tensor, weight: bitroof.Weight, activations: str) -> str:
        try:
            return bitroof.plan(x, weight, activations=activations).kernel
        except NotImplementedError as error:
            if self.settings.kernel is None:
                raise
            raise UnsupportedError(first_line(error)) from error

    def _record_failure(self, result: Result, error: Exception) -> None:
        if isinstance(error, UnsupportedError):
            result.status, result.reason = "unsupported", str(error)
            return
        result.status, result.reason = "failed", f"{type(error).__name__}: {first_line(error)}"
        try:
            timing.synchronize(self.device)
        except RuntimeError as fault:
            where = f"{result.contender} on {result.format} {result.shape}"
            raise DeviceLostError(f"{where} left the GPU unusable: {first_line(fault)}") from error


def _judge(result: Result, x: Tensor, layer: Layer, y: Tensor) -> bool:
    if layer.worst_error:
        error = layer.worst_error(y, x)
    else:
        error = check.worst_error(y, x, layer.reference, layer.rotate, result.tolerance or 0)
    result.error = max(error, result.error or 0) if math.isfinite(error) else None
    if error > (result.tolerance or 0):
        result.status, result.reason = "wrong", f"error {error:.2g}, {result.tolerance:.2g} allowed"
    return result.status == "ok"
