"""A report as text that fits 100 columns."""

import string
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType

from bitroof.bench.results import Report, Result
from bitroof.bench.settings import BITROOF, DENSE, PEERS, Shape
from bitroof.bench.summaries import render_summaries
from bitroof.terminal import GAP, PIPED_WIDTH, plain_table

LONGEST_REASON = 240
MARKS = {"wrong": "WRONG", "failed": "FAILED", "unsupported": "-"}


class Case(NamedTuple):
    format: str
    m: int


Layers = dict[Shape, dict[str, Result]]
"""The results of one case, by layer and contender."""


def by_case(report: Report) -> dict[Case, Layers]:
    cases: dict[Case, Layers] = defaultdict(lambda: defaultdict(dict))
    for result in report.results:
        cases[Case(result.format, result.m)][result.shape][result.contender] = result
    formats = report.settings["formats"]
    return {case: cases[case] for case in sorted(cases, key=lambda c: (formats.index(c[0]), c.m))}


def total_us(results: Iterable[Result | None]) -> float | None:
    """A sum, unless a layer is missing from it."""
    times = [result.us if result else None for result in results]
    return None if None in times else sum(time or 0 for time in times)


def best_peer(contenders: dict[str, Result]) -> Result | None:
    """The fastest peer that does the same work as bitroof."""
    comparable = [r for r in contenders.values() if r.contender in PEERS and r.us and not r.caveat]
    return min(comparable, key=lambda result: result.us or 0, default=None)


def _time(us: float | None) -> str:
    if us is None:
        return "-"
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def _sum(results: Sequence[Result]) -> str:
    for status, mark in MARKS.items():
        if any(result.status == status for result in results):
            return mark
    return _time(total_us(results)) + ("*" if any(r.caveat for r in results) else "")


def _roofline(results: Sequence[Result]) -> str:
    us = total_us(results)
    return f"{sum(result.roofline_us or 0 for result in results) / us:.0%}" if us else "-"


def _sums(cases: dict[Case, Layers], results: Sequence[Result]) -> RenderableType:
    present = {result.contender for result in results if result.status != "unsupported"}
    others = [DENSE, *(name for name in PEERS if name in present)]
    rows = []
    for case, layers in cases.items():
        own = [contenders[BITROOF] for contenders in layers.values()]
        own_us, best_us = total_us(own), total_us(map(best_peer, layers.values()))
        rows.append(
            [case.format, str(case.m), _sum(own), _roofline(own)]
            + [_sum([contenders[name] for contenders in layers.values()]) for name in others]
            + [_time(best_us), f"{best_us / own_us:.2f}x" if best_us and own_us else "-"]
        )
    return plain_table(["format", "M", BITROOF, "roof", *others, "best", "lead"], rows)


def _layer_cell(contenders: dict[str, Result], letters: dict[str, str]) -> str:
    own, peer = contenders[BITROOF], best_peer(contenders)
    letter = letters.get(own.kernel or "", " ")
    return f"{_sum([own])} {_roofline([own]):>4} {letter} {_time(peer.us if peer else None):>5}"


def _layers(cases: dict[Case, Layers], results: Sequence[Result]) -> Iterator[RenderableType]:
    kernels = dict.fromkeys(result.kernel for result in results if result.kernel)
    letters = dict(zip(kernels, string.ascii_letters, strict=False))
    shapes = list(dict.fromkeys(result.shape for result in results))
    cells = {
        (case.format, str(case.m)): {shape: _layer_cell(layers[shape], letters) for shape in layers}
        for case, layers in cases.items()
    }
    labels = max(len(format) for format, _ in cells) + GAP + max(len(m) for _, m in cells)
    widest = max(len(cell) for row in cells.values() for cell in row.values())
    columns = max((PIPED_WIDTH - max(labels, len("format  M"))) // (GAP + widest), 1)
    for first in range(0, len(shapes), columns):
        shown = shapes[first : first + columns]
        rows = [
            [*label, *(row.get(shape, "") for shape in shown)]
            for label, row in cells.items()
            if not row.keys().isdisjoint(shown)
        ]
        yield plain_table(["format", "M", *map(str, shown)], rows)
    if letters:
        yield "Kernels: " + ", ".join(f"{letter} = {name}" for name, letter in letters.items())


def _worst_against_dense(cases: dict[Case, Layers]) -> Iterator[str]:
    """Where to look for a cliff, which a sum or a long sweep would hide."""
    ratios = defaultdict(list)
    for case, layers in cases.items():
        for shape, contenders in layers.items():
            own, dense = contenders[BITROOF].us, contenders[DENSE].us
            if own and dense:
                ratios[case.format].append((own / dense, shape, case.m))
    for format, points in ratios.items():
        ratio, shape, m = max(points)
        yield f"{format} takes at most {ratio:.2f}x the dense layer's time, at {shape} M={m}"


def _host(report: Report) -> RenderableType:
    rows = [
        [host.format, "yes" if host.bias else "no", _time(host.nn_linear)]
        + [
            f"{_time(us)} {us / host.nn_linear:.2f}x"
            for us in (host.bitroof_module, host.bitroof_function)
        ]
        for host in report.host
    ]
    return plain_table(["format", "bias", "nn.Linear", "bitroof.Linear", "bitroof.linear"], rows)


def _some(names: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest


def _notes(report: Report) -> Iterator[str]:
    """One line for each contender and reason, however many results share it."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in report.results:
        if result.status == "wrong":
            groups[f"WRONG {result.contender}", ""].append(result)
        elif result.status != "ok":
            groups[f"{MARKS[result.status]} {result.contender}", result.reason or ""].append(result)
        elif result.caveat:
            groups[f"* {result.contender}", result.caveat].append(result)
    shapes = {result.shape for result in report.results}
    for (subject, reason), results in sorted(groups.items()):
        if results[0].status in ("wrong", "failed"):
            where = _some((f"{r.format} {r.shape} M={r.m}" for r in results), most=2)
        else:
            where = _some((result.format for result in results), most=4)
            if {result.shape for result in results} != shapes:
                where += " at " + _some((str(result.shape) for result in results), most=2)
        brief = textwrap.shorten(reason or results[0].reason or "", LONGEST_REASON)
        yield f"{subject}: {brief} ({where})"

    absent = defaultdict(list)
    for name, reason in report.absent_peers.items():
        absent[reason].append(name)
    yield from (f"- {', '.join(names)}: {reason}" for reason, names in absent.items())

    footprint = report.settings["footprint_bytes"]
    cached = [
        r
        for r in report.results
        if r.copies and r.weight_bytes and r.copies * r.weight_bytes < footprint
    ]
    if cached:
        yield f"Too small to leave the caches: {_some((str(r.shape) for r in cached), most=4)}"
    if not report.complete:
        yield "The run did not finish: the sums cover only the layers listed."


def heading(report: Report) -> str:
    environment, ceilings = report.environment, report.ceilings
    planned = f" planned as {name}" if (name := report.settings.get("plan_as")) else ""
    return (
        f"{environment['device']}{planned}, {report.settings['dtype']}, "
        f"torch {environment['torch']}\n"
        f"Measured ceilings: {ceilings['bytes_per_second'] / 1e9:.0f} GB/s, "
        f"{ceilings['flops'] / 1e12:.3g} TFLOP/s"
    )


def render(report: Report) -> Iterator[RenderableType]:
    yield heading(report)
    if between := [result.between_us for result in report.results if result.between_us]:
        span = f"{_time(min(between))} to {_time(max(between))}"
        yield f"An elementwise kernel ran before each layer; its own {span} us is subtracted."
    if cases := by_case(report):
        yield "\nEach layer (NxK): bitroof's us, share of the roofline and kernel; best peer's us"
        yield from _layers(cases, report.results)
        yield "\nSum over the layers, us. best: the fastest peer without a * on each layer"
        yield _sums(cases, report.results)
        yield from _worst_against_dense(cases)
    yield from render_summaries(report)
    if report.host:
        on_cpu = report.settings["device"] == "cpu"
        yield "\nHost time per call, us" + (", with a tiny layer's arithmetic" if on_cpu else "")
        yield _host(report)
    yield ""
    yield from _notes(report)
