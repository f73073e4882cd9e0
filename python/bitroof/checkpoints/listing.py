"""How the commands list a checkpoint's tensors."""

import re
from collections.abc import Sequence

from bitroof.checkpoints.source import Entry
from bitroof.terminal import GAP, PIPED_WIDTH, printable


def size_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.1f} {'kMG'[power - 1]}B" if power else f"{count} B"


def cell(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def natural_order(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(12), name)


def shape_text(entry: Entry) -> str:
    return "x".join(map(str, entry.shape)) or "scalar"


def print_rows(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A line for each, however long. rich's tables take seconds for thousands, and fold names."""
    columns = zip(headers, *rows, strict=True)
    first, *others = (min(max(map(len, column)), PIPED_WIDTH) for column in columns)
    for name, *figures in (headers, *rows):
        cells = name.ljust(first), *map(str.rjust, figures, others)
        print((" " * GAP).join(cells))
