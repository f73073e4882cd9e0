"""On the CPU, ten times the size takes no more temporary memory. test_cuda.py covers the GPU."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import bitroof
from checkpoint_files import linears, write_folder


def temporary_bytes(action):
    """The most that torch held during the action, beyond what its result still holds."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        result = action()
    del result
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = list(itertools.accumulate(event.nbytes() for event in events))
    return max(held) - held[-1]


@pytest.mark.parametrize("format", ["int8-convrot", "fp8-tensor", "int3", "orbit4"])
def test_quantize(format):
    dense = torch.randn(256, 2048, dtype=torch.bfloat16).repeat(10, 1)
    small = temporary_bytes(lambda: bitroof.quantize(dense[:256], format))
    assert temporary_bytes(lambda: bitroof.quantize(dense, format)) < small + dense.numel() // 8


@pytest.mark.parametrize(
    ("format", "activations"),
    [("int4", "float"), ("orbit3", "float"), ("int8-convrot", "int8"), ("fp8", "fp8")],
)
def test_linear(format, activations):
    w, x = bitroof.quantize(torch.randn(16, 1024), format), torch.ones(4000, 1024)
    options = {"activations": activations, "input_act": "gelu_tanh", "scratch_limit": 1 << 20}
    lora = [(torch.ones(4, 1024), torch.ones(16, 4), 0.5)]
    assert temporary_bytes(lambda: bitroof.linear(x, w, **options)) <= 1 << 20
    assert temporary_bytes(lambda: bitroof.linear(x, w, **options, lora=lora)) <= 1.1 * 2**20


def test_load_holds_no_dense_copy(tmp_path):
    n, k = 10240, 2048
    words = {"qweight": (k // 8, n), "qzeros": (k // 128, n // 8)}
    tensors = {f"layer.{part}": torch.ones(shape).int() for part, shape in words.items()}
    tensors["layer.scales"] = torch.ones(k // 128, n).half()
    write_folder(tmp_path, tensors, {"quant_method": "gptq"})
    mapped = (tmp_path / "model.safetensors").stat().st_size  # which torch counts
    peak = temporary_bytes(lambda: bitroof.load(linears(layer=(n, k)), tmp_path))
    assert peak < mapped + n * k // 8
