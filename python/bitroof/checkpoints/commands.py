"""`bitroof inspect` and `bitroof quantize`."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor

from bitroof.checkpoints.detect import detect
from bitroof.checkpoints.saving import stored_as
from bitroof.checkpoints.source import DENSE_DTYPES, DTYPES, VERSION_KEY, Entry, Source
from bitroof.checkpoints.writer import header_room, write
from bitroof.layout import row_slabs
from bitroof.quantizers import check_format, quantize
from bitroof.terminal import make_console, plain_table, printable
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


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.1f} {'kMG'[power - 1]}B" if power else f"{count} B"


def _cell(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _natural(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(12), name)


def _shape(entry: Entry) -> str:
    return "x".join(map(str, entry.shape)) or "scalar"


def run_inspect(path: str, list_tensors: bool) -> None:
    source = Source.open(path, stream=True)
    contents = detect(source)
    items = [
        (name, layer.label, sum(source.entries[key].nbytes for key in layer.keys))
        for name, layer in contents.layers.items()
    ]
    items += [(name, f"unquantized {e.dtype}", e.nbytes) for name, e in contents.plain.items()]
    sizes = collections.defaultdict(list)
    for _, label, nbytes in items:
        sizes[label].append(nbytes)

    console = make_console()
    shards = f" and {len(source.files) - 1} more shards" if source.files[1:] else ""
    total = _size(sum(file.stat().st_size for file in source.files))
    version = source.metadata.get(VERSION_KEY)
    origin = f", bitroof format version {version}" if version else ""
    console.print(f"{_cell(str(source.files[0]))}{shards}: {total}{origin}\n", soft_wrap=True)
    if list_tensors:
        rows = [
            (
                _cell(name),
                _cell(label),
                _shape(e) if (e := contents.plain.get(name)) else "",
                _size(n),
            )
            for name, label, n in sorted(items, key=lambda item: _natural(item[0]))
        ]
        console.print(plain_table(("tensor", "format", "shape", "size"), rows), "")
    ranked = sorted(sizes.items(), key=lambda pair: -sum(pair[1]))
    summary = [(_cell(label), str(len(each)), _size(sum(each))) for label, each in ranked]
    console.print(plain_table(("format", "tensors", "size"), summary))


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
        figures = _size(entry.nbytes), _size(w.nbytes), f"{_relative_error(dense, w):.2%}"
        rows.append((_cell(name.removesuffix(".weight")), _shape(entry), *figures))
        return w

    def tensors() -> Iterator[tuple[str, Tensor | Entry]]:
        for name, entry in sorted(source.entries.items(), key=lambda pair: _natural(pair[0])):
            yield from stored_as(name, convert(name, entry)) if name in chosen else [(name, entry)]
            progress.advance(task, entry.nbytes)

    with progress:
        write(job.output, tensors(), source.metadata, _room(source, chosen, job))

    console = make_console()
    console.print(plain_table(("layer", "shape", "before", "after", "RMS error"), rows), "")
    kept = [n for n, e in source.entries.items() if len(e.shape) == 2 and n not in chosen]
    if kept:
        console.print(_cell(f"Matrices left dense: {', '.join(kept)}"))
    before, after = sum(file.stat().st_size for file in source.files), job.output.stat().st_size
    console.print(
        f"Wrote {_cell(str(job.output))}: {len(rows)} quantized to {job.format}, "
        f"{_size(before)} to {_size(after)}",
        soft_wrap=True,
    )
