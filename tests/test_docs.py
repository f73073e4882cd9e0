"""The manual's examples run as written.

The blocks of a page run in order, in one namespace and an empty folder. A block that follows the
line `<!-- not run: REASON -->` is only compiled. Of the shell's commands, those on checkpoints run.
The others take minutes or a GPU, so bitroof's are only parsed, and programs must exist.
"""

import re
import shlex
from pathlib import Path

import pytest

from bitroof import cli
from tiny_models import llama

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(python|sh)\n(.*?)^```", re.M | re.S)
PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def run_shell(block, page):
    for name, value in re.findall(r'^(\w+)="(.*)"$', page, re.M):
        block = block.replace(f"${name}", value)
    for line in block.replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["bitroof", "inspect" | "quantize" as command, *arguments]:
                assert cli.main([command, *arguments]) == 0, line
            case ["bitroof", *arguments]:
                cli.make_parser().parse_args(arguments)
            case ["python", program, *_] if program.endswith(".py"):
                assert (ROOT / program).is_file(), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()  # for plots
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    text, namespace = page.read_text(encoding="utf-8"), {}
    if f'"{HUB_MODEL}"' in text:
        llama().save_pretrained(HUB_MODEL)  # a folder of that name comes before the hub
    for block in BLOCK.finditer(text):
        excuse, language, source = block.groups()
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(3))  # for tracebacks
            code = compile(lines_above + source, str(page), "exec")
            if not excuse:
                exec(code, namespace)
        elif not excuse:
            run_shell(source, text)
