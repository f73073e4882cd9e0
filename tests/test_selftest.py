import math

import pytest
import torch

import bitroof
from bitroof import cli, selftest
from bitroof.bench.settings import Shape


def test_every_kernel_that_the_planner_can_choose_is_run_and_passes(device, capsys):
    assert cli.main(["selftest", "--device", device]) == 0
    text = capsys.readouterr().out
    assert bitroof.__version__ in text
    passed = {line.split()[0] for line in text.splitlines() if line.rstrip().endswith(" ok")}
    assert f"any_layout_{device}" in passed
    for format, mode in (("int4", "float"), ("int8", "int8"), ("fp8", "fp8")):
        w = bitroof.quantize(torch.ones(4096, 1024, device=device), format)
        for m in (1, 16, 64, 4096):
            x = torch.empty(m, 1024, dtype=torch.float16, device=device)
            assert bitroof.plan(x, w, activations=mode).kernel in passed


def spoil_one_element(*arguments, right=bitroof.linear, **options):
    right(*arguments, **options)[-1, -1] += 1


def leave_one_element_out(*arguments, right=bitroof.linear, **options):
    right(*arguments, **options)[0, -1] = math.nan


def fail(*arguments, **options):
    raise RuntimeError("an illegal instruction")


def decline(*arguments, **options):
    raise NotImplementedError


def spoil_one_scale(*arguments, right=bitroof.quantize_activations, **options):
    quantized = right(*arguments, **options)
    quantized.scale[-1] *= 1.01
    return quantized


@pytest.mark.parametrize(
    ("name", "replacement", "words"),
    [
        ("linear", spoil_one_element, "FAILED cpu_general_portable: int8+int8 8x64, M=2"),
        ("linear", leave_one_element_out, "inf times the error allowed"),
        ("linear", fail, "an illegal instruction"),
        ("linear", decline, "Not run on this device: cpu_general_portable"),
        ("quantize_activations", spoil_one_scale, "FAILED activation quantizers"),
    ],
)
def test_a_fault_is_reported(monkeypatch, capsys, name, replacement, words):
    monkeypatch.setattr(selftest, "FORMATS", "int8+int8")
    monkeypatch.setattr(selftest, "LAYERS", {"cpu": {Shape(8, 64): (2,)}})
    monkeypatch.setattr(selftest, "FOREIGN", ())
    monkeypatch.setattr(bitroof, name, replacement)
    assert cli.main(["selftest", "--device", "cpu"]) == 1
    text = capsys.readouterr().out
    assert words in text
    assert "paste this report" in text
