"""The package as installed."""

import os
import shutil
import subprocess
import sys

import torch

import bitroof


def test_it_runs_from_another_folder_without_a_compiler(tmp_path):
    for folder in bitroof.__path__:
        shutil.copytree(folder, tmp_path / "bitroof", dirs_exist_ok=True)
    before = sorted(tmp_path.rglob("*"))
    script = """
import sys, bitroof
assert "torch" not in sys.modules and bitroof.__file__.startswith(sys.argv[1])
import torch
w = bitroof.quantize(torch.eye(4), "int8")
print(bitroof.linear(torch.arange(4.0), w).round().tolist(), "triton" in sys.modules)
"""
    folders = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {**os.environ, "PATH": str(tmp_path), "PYTHONPATH": folders}
    # Without -S, an editable install would lead the import back to the checkout.
    command = [sys.executable, "-B", "-S", "-c", script, tmp_path]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stdout.strip() == "[0.0, 1.0, 2.0, 3.0] False", run.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_forced_kernels_nest_and_are_restored():
    x, w = torch.ones(1, 128), bitroof.quantize(torch.ones(4, 128), "int8")
    chosen, first = bitroof.plan(x, w).kernel, bitroof.testing.kernels("cpu")[0]
    with bitroof.testing.force_kernel("portable"):
        with bitroof.testing.force_kernel(first):
            assert bitroof.plan(x, w).kernel == first
        assert bitroof.plan(x, w).kernel == "portable"
    assert bitroof.plan(x, w).kernel == chosen
    assert bitroof.testing.kernels("mps") == ("portable",)
