"""Output of the command line. Text stays text: no markup, and no control characters."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table

from bitroof.text import escape_controls

PIPED_WIDTH = 100
GAP = 2


def make_console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    width = None if stream.isatty() else PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Spells out control characters, and whatever the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return printable(lines[0]) if lines else type(error).__name__


def plain_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A column of names, then columns of figures. Cells fold rather than lose digits."""
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, GAP))
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
