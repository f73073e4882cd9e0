"""`bitroof quantize` and `bitroof inspect`."""

import os

import pytest
import torch

import bitroof
from bitroof import cli
from bitroof.checkpoints import quantize_command
from checkpoint_files import GOLDEN, assert_same_bytes, awkward_model, read, write_folder


@pytest.fixture
def dense_file(tmp_path):
    torch.manual_seed(0)
    model = awkward_model()
    bitroof.save(model, tmp_path / "in.safetensors", metadata={"title": "kept"})
    return model, str(tmp_path / "in.safetensors"), str(tmp_path / "out.safetensors")


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "int3", "orbit4"])
def test_the_quantize_command_equals_quantize_model(format, dense_file, capsys):
    model, source, out = dense_file
    options = ["--format", format, "--skip", "b", "--seed", "5", "--device", "cpu"]
    assert cli.main(["quantize", source, out, *options]) == 0
    dense = model.a.weight.detach().float()
    bitroof.quantize_model(model, format, skip="b", seed=5)
    assert_same_bytes(model, bitroof.load(awkward_model(), out))
    assert read(out)[1]["title"] == "kept"
    error = (model.a.weight.dequantize(torch.float32) - dense).norm() / dense.norm()
    assert f"{error:.2%}" in capsys.readouterr().out


def test_the_quantize_command_harms_no_file(dense_file, tmp_path, capsys, monkeypatch):
    model, source, out = dense_file
    link, broken = str(tmp_path / "link.safetensors"), str(tmp_path / "broken.safetensors")
    os.link(source, link)
    model.b.weight.data[3, 4] = torch.inf
    bitroof.save(model, broken)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, words in (
        ([source, source, "--force"], "must not be the input"),
        ([source, link, "--force"], "must not be the input"),
        ([source, broken], "--force"),
        ([broken, out], "cannot quantize b.weight"),
        ([source, out, "--skip", "c"], "'c'"),
        ([source, out, "--skip", "a,b"], "not skipped"),
        ([source, out, "--format", "int9"], "'int9'"),
        ([str(GOLDEN / "saved/int4.safetensors"), out], "must be unquantized"),
    ):
        assert cli.main(["quantize", "--format", "int4", *arguments]) == 1
        assert words in capsys.readouterr().err

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(quantize_command, "_relative_error", interrupt)
    assert cli.main(["quantize", source, broken, "--format", "int4", "--force"]) == cli.INTERRUPTED
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_inspect_shows_formats_and_keeps_names_as_text(tmp_path, capsys):
    tensors, _ = read(GOLDEN / "checkpoints/quanto/model.safetensors")
    write_folder(tmp_path, tensors | {"[red]\x1b[2J": torch.ones(2, 3)})
    assert cli.main(["inspect", str(tmp_path), "--tensors"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["fc1.weight", "quanto", "qint4", "8.7", "kB"] in rows
    assert ["quanto", "qint8", "1", "1.6", "kB"] in rows
    assert ["[red]\\x1b[2J", "unquantized", "F32", "2x3", "24", "B"] in rows
