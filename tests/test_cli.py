import os
import subprocess
import sys

import pytest
import torch

import bitroof
import bitroof.testing
from bitroof import cli, devices
from bitroof.terminal import make_console, plain_table, printable


def run(*arguments):
    try:
        return cli.main(arguments)
    except SystemExit as stop:
        return stop.code


def test_info_names_the_version_the_build_and_every_kernel(capsys):
    assert run("info") == 0
    text = capsys.readouterr().out
    assert bitroof.__version__ in text
    assert (bitroof.cuda_architectures() or "CPU only") in text
    for kernel in bitroof.testing.kernels("cpu"):
        assert kernel in text


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "bitroof", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--shapes" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "bitroof.cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, ["COMMAND"]),
        ("bench --shapes 4096", 2, ["--shapes", "NxK", "'4096'"]),
        ("bench --shapes 0x16", 2, ["--shapes", "'0x16'"]),
        ("bench --shapes 8x8 --set decode", 2, ["--set", "--shapes"]),
        ("bench --rows 1,0", 2, ["--rows", "'0'"]),
        ("bench --rows 9-3", 2, ["--rows", "ascend", "'9-3'"]),
        ("bench --rows 1-99999999999", 2, ["--rows", "at most"]),
        ("bench --formats int4:64", 2, ["--format", "'int4:64'"]),
        ("bench --peers marlin", 2, ["--peers", "humming", "'marlin'"]),
        ("bench --seconds nan", 2, ["--seconds", "'nan'"]),
        ("bench --threads 0", 2, ["--threads", "'0'"]),
        ("bench --json missing/out.json", 2, ["--json", "folder"]),
        ("bench --json .", 2, ["--json", "regular file"]),
        ("bench --plot out.txt", 2, ["--plot", ".png", "'out.txt'"]),
        ("bench --formats int9", 1, ["'int9'", "int8-convrot"]),
        ("bench --formats orbit4:g64", 1, ["group_size", "64"]),
        ("bench --formats int4+fp8", 1, ["need FP8 weights"]),
        ("bench --set sdxl", 2, ["--set", "diffusion", "'sdxl'"]),
        ("bench --lora 32", 2, ["--lora", "COUNTxRANK"]),
        ("bench --plan-as turing", 1, ["sm_75", "'turing'"]),
        ("bench --kernel fastest", 1, ["--kernel", "'fastest'"]),
        ("bench --device tpu", 1, ["--device", "'tpu'"]),
        ("bench --device cuda:99", 1, ["--device", "'cuda:99'"]),
        ("demo --format int9", 1, ["'int9'"]),
        ("demo --tokens -1", 2, ["--tokens", "'-1'"]),
    ],
)
def test_bad_input_gets_one_line(arguments, status, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(*arguments.split()) == status
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("\n") == 1
    for word in words:
        assert word in output.err
    assert os.listdir(tmp_path) == []


def test_lists_take_commas_spaces_and_repeats():
    options = cli.make_parser().parse_args(["bench", "--rows", "1,2", "8-16:4", "--rows", "5"])
    assert [list(span) for span in options.rows] == [[1], [2], [8, 12, 16], [5]]


def test_a_gpu_that_bitroof_was_not_built_for_is_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(bitroof, "cuda_architectures", lambda: "")
    device, reason = devices.choose_device(None)
    assert device == "cpu"
    assert "built for the CPU only" in reason


@pytest.mark.parametrize(
    ("architectures", "runs_on"),
    [
        ("", []),
        ("80-real", [80, 86]),
        ("80-real,80-virtual", [80, 86, 90, 100, 103, 120]),
        ("75-real,90a-real", [75, 90]),
        ("90a", [90]),
        ("100f", [100, 103]),
        ("103", [103, 120]),
    ],
)
def test_which_gpus_a_build_runs_on(architectures, runs_on):
    gpus = [75, 80, 86, 90, 100, 103, 120]
    assert [gpu for gpu in gpus if devices.is_built_for(architectures, *divmod(gpu, 10))] == runs_on


def test_text_stays_text(capsys):
    hostile = "[bold]x[/nothing] :smile: \x1b[2J"
    console = make_console()
    console.print(printable(hostile))
    console.print(plain_table(["name"], [[printable(hostile)]]))
    assert capsys.readouterr().out.count("[bold]x[/nothing] :smile: \\x1b[2J") == 2
