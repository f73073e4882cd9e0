"""Writing a file so that a failure leaves the old one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".bitroof-") as folder:
        draft = Path(folder, path.name)
        yield draft
        os.replace(draft, path)
