"""`bitroof quantize`."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor

from bitroof.checkpoints.detect import detect
from bitroof.checkpoints.listing import cell, natural_order, print_rows, shape_text, size_text
from bitroof.checkpoints.saving import stored_as
from bitroof.checkpoints.source import DENSE_DTYPES, DTYPES, Entry, Source
from bitroof.checkpoints.writer import header_room, write
from bitroof.layout import row_slabs
from bitroof.quantizers import check_format, quantize
from bitroof.terminal import make_console
from bitroof.weight import Weight

# A file does not say which matrices are nn.Linear. These are lookup tables, or heads and routers.
USUALLY_DENSE = ("*embed*", "*_emb", "wte", "wpe", "shared", "lm_head", "*_bias", "gate", "router")

_SPARE_HEADER_BYTES = 16  # for each tensor, whose dtype and shape may depend on the values


@dataclasses.dataclass(frozen=True)
class Job:
    input: str
    output: Path
    format: str
    group_size: int | None
    seed: int
    skip: Sequence[str]
    device: str
    force: bool


def _matches(name: str, pattern: str) -> bool:
    """As quantize_model's skip: the module, or one that contains it, by any dotted ending."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _choose(source: Source, skip: Sequence[str]) -> set[str]:
    if layer := next(iter(detect(source).layers.values()), None):
        raise ValueError(f"IN must be unquantized, got {layer.name} in {layer.label}")
    for pattern in skip:
        if not any(_matches(name, pattern) for name in source.entries):
            raise ValueError(f"each pattern of --skip must match a name, got {pattern!r}")
    chosen = {
        name
        for name, entry in source.entries.items()
        if name.endswith(".weight")
        and entry.dtype in DENSE_DTYPES
        and len(entry.shape) == 2
        and entry.nbytes
        and not any(_matches(name, pattern) for pattern in skip)
        and not any(fnmatch.fnmatchcase(name.split(".")[-2], usual) for usual in USUALLY_DENSE)
    }
    if not chosen:
        raise ValueError("IN must have a matrix named *.weight that is not skipped, got none")
    return chosen


def _relative_error(dense: Tensor, w: Weight) -> float:
    error = total = 0.0
    for rows, layout, tensors in row_slabs(w.layout, w.tensors, 1 << 19):
        exact = dense[rows].float()
        difference = Weight(layout.text, tensors, torch.float32).dequantize().sub_(exact)
        error += float(torch.linalg.vector_norm(difference, dim=1).double().square().sum())
        total += float(torch.linalg.vector_norm(exact, dim=1).double().square().sum())
    return math.sqrt(error / total) if total else 0.0


def _room(source: Source, chosen: set[str], job: Job) -> int:
    """The header's size, from a dry run on the meta device."""
    blanks: dict[tuple[object, ...], Weight] = {}
    tensors = []
    for name, entry in source.entries.items():
        blank = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")
        kind = entry.dtype, entry.shape
        if name in chosen and kind not in blanks:
            blanks[kind] = quantize(blank, job.format, group_size=job.group_size, seed=job.seed)
        tensors += stored_as(name, blanks[kind] if name in chosen else blank)
    return header_room(tensors) + _SPARE_HEADER_BYTES * len(tensors)


def run_quantize(job: Job) -> None:
    check_format(job.format, job.group_size)
    source = Source.open(job.input, stream=True)
    if job.output.exists():
        if any(job.output.samefile(file) for file in source.files):
            raise ValueError(f"OUT must not be the input, got {str(job.output)!r}")
        if not job.force:
            raise ValueError(f"OUT exists, and only --force replaces it: {str(job.output)!r}")
    chosen = _choose(source, job.skip)
    errors = make_console(sys.stderr)
    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    task = progress.add_task("", total=sum(entry.nbytes for entry in source.entries.values()))
    rows = []

    def convert(name: str, entry: Entry) -> Weight:
        dense = entry.read().to(job.device)
        try:
            w = quantize(dense, job.format, group_size=job.group_size, seed=job.seed)
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None
        figures = size_text(entry.nbytes), size_text(w.nbytes), f"{_relative_error(dense, w):.2%}"
        rows.append((cell(name.removesuffix(".weight")), shape_text(entry), *figures))
        return w

    def tensors() -> Iterator[tuple[str, Tensor | Entry]]:
        for name, entry in sorted(source.entries.items(), key=lambda pair: natural_order(pair[0])):
            yield from stored_as(name, convert(name, entry)) if name in chosen else [(name, entry)]
            progress.advance(task, entry.nbytes)

    with progress:
        write(job.output, tensors(), source.metadata, _room(source, chosen, job))

    print_rows(("layer", "shape", "before", "after", "RMS error"), rows)
    console = make_console()
    console.print()
    kept = [n for n, e in source.entries.items() if len(e.shape) == 2 and n not in chosen]
    if kept:
        console.print(cell(f"Matrices left dense: {', '.join(kept)}"))
    before, after = sum(file.stat().st_size for file in source.files), job.output.stat().st_size
    console.print(
        f"Wrote {cell(str(job.output))}: {len(rows)} quantized to {job.format}, "
        f"{size_text(before)} to {size_text(after)}",
        soft_wrap=True,
    )
