"""The tables for quantized activations and many rows: speed-ups, errors and the call's parts."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from rich.console import RenderableType

from bitroof.bench.results import Report, Result
from bitroof.bench.settings import (
    BITROOF,
    DENSE,
    DTYPE_BYTES,
    LORA,
    PEERS,
    PRODUCT,
    QUANTIZER,
    Shape,
)
from bitroof.bench.timing import GRAPH_MOST_ROWS
from bitroof.terminal import plain_table

Times = dict[str, float]
"""Of each contender that has one, on one layer at one M."""


def _times(results: list[Result]) -> dict[tuple[str, Shape, int], Times]:
    times: dict[tuple[str, Shape, int], Times] = defaultdict(dict)
    for result in results:
        if result.us:
            times[result.format, result.shape, result.m][result.contender] = result.us
    return times


def speedups(report: Report) -> RenderableType | None:
    """Against the dense layer, and against each peer that does the same work on every layer."""
    comparable = [r for r in report.results if r.m > GRAPH_MOST_ROWS and not r.caveat]
    layers: dict[str, list[Times]] = defaultdict(list)
    for (format, _, _), times in _times(comparable).items():
        if BITROOF in times and DENSE in times:
            layers[format].append(times)
    peers = [name for name in PEERS if any(name in t for own in layers.values() for t in own)]

    def mean(own: list[Times], name: str) -> str:
        if not all(name in times for times in own):
            return "-"
        return f"{geometric_mean(times[name] / times[BITROOF] for times in own):.2f}x"

    rows = [
        [format, mean(own, DENSE), f"{min(t[DENSE] / t[BITROOF] for t in own):.2f}x"]
        + [mean(own, name) for name in peers]
        for format, own in layers.items()
    ]
    return plain_table(["format", DENSE, "least", *peers], rows) if rows else None


def parts(report: Report) -> RenderableType | None:
    order = report.settings["formats"]
    element_bytes = DTYPE_BYTES[report.settings["dtype"]] + 1
    rows = []
    for (format, shape, m), times in sorted(
        _times(report.results).items(), key=lambda item: order.index(item[0][0])
    ):
        whole, quantizer, product, lora = map(times.get, (BITROOF, QUANTIZER, PRODUCT, LORA))
        if whole and (quantizer or product or lora):
            rows.append(
                [
                    format,
                    str(shape),
                    str(m),
                    f"{whole:.1f}",
                    f"{quantizer:.1f}" if quantizer else "-",
                    f"{m * shape.k * element_bytes / quantizer / 1e3:.4g}" if quantizer else "-",
                    f"{product:.1f}" if product else "-",
                    f"{2 * m * shape.n * shape.k / product / 1e6:.4g}" if product else "-",
                    f"{lora / whole - 1:+.0%}" if lora else "-",
                ]
            )
    headers = ["format", "layer", "M", "whole", QUANTIZER, "GB/s", PRODUCT, "TOP/s", LORA]
    return plain_table(headers, rows) if rows else None


def errors(report: Report) -> RenderableType | None:
    rows = [
        [own.format]
        + [
            "-" if error is None else f"{100 * error:.3g}%"
            for error in (own.normal, own.outliers, own.normal_total, own.outliers_total)
        ]
        for own in report.accuracy
    ]
    headers = ["format", "normal x", "outliers", "total: normal x", "outliers"]
    return plain_table(headers, rows) if rows else None


def render_summaries(report: Report) -> Iterator[RenderableType]:
    titles = {
        speedups: f"Speed-up above M={GRAPH_MOST_ROWS}: geometric means over the layers",
        parts: "Parts of a call, us; and the time that adapters add",
        errors: "RMS error against float64 with the same weight; total: with the original weight",
    }
    for make, title in titles.items():
        if (table := make(report)) is not None:
            yield "\n" + title
            yield table
