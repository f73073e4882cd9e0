"""Time against M, summed over the layers: one panel for each format."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, StrMethodFormatter

from bitroof.bench.results import Report
from bitroof.bench.settings import BITROOF, DENSE, PEERS
from bitroof.bench.tables import by_case, heading, total_us
from bitroof.files import replacing

PANELS_PER_ROW = 3
ROOFLINE = "roofline"
COLORS = {BITROOF: "C0", DENSE: "0.55", ROOFLINE: "black"}
COLORS |= {name: f"C{index}" for index, name in enumerate(PEERS, start=1)}

Curves = dict[str, list[tuple[int, float]]]


def curves_by_format(report: Report) -> dict[str, Curves]:
    """A * after a name marks a contender that does other work than bitroof."""
    panels: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    for case, layers in by_case(report).items():
        curves = panels[case.format]
        for name in next(iter(layers.values())):
            results = [contenders[name] for contenders in layers.values()]
            if (us := total_us(results)) is None or name not in COLORS:
                continue
            curves[name + ("*" if results[0].caveat else "")].append((case.m, us))
            if name == BITROOF:
                curves[ROOFLINE].append((case.m, sum(r.roofline_us or 0 for r in results)))
    return panels


def write_plot(report: Report, path: Path) -> None:
    panels = curves_by_format(report)
    columns = min(len(panels), PANELS_PER_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(1.5 + 4 * columns, 0.8 + 3.4 * rows), layout="constrained")
    figure.suptitle(heading(report), fontsize="medium")
    for index, (format, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        for label, points in curves.items():
            axes.plot(
                *zip(*points, strict=True),
                label=label,
                color=COLORS[label.rstrip("*")],
                linestyle=":" if label == ROOFLINE else "--" if label.endswith("*") else "-",
                linewidth=2.5 if label == BITROOF else 1.2,
                marker="." if len(points) <= 32 else None,
            )
        axes.set(title=format, xlabel="rows (M)", ylabel="µs, all layers", yscale="log")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(which="both", alpha=0.25)
        if curves:
            axes.legend(fontsize="small")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
