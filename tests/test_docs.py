"""The manual's Python examples run as written.

The blocks of a page run in order, in one namespace and an empty folder. A block that follows the
line `<!-- not run: REASON -->` is only compiled.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(2))  # for tracebacks
        code = compile(lines_above + block[2], str(page), "exec")
        if not block[1]:
            exec(code, namespace)
