"""Tensor parallelism, in two gloo processes that each run this file as a program."""

import copy
import datetime
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import bitroof
from tiny_models import inputs, llama, quantized_layers

PLAN = {"0": "colwise", "2": "rowwise", "3": "colwise_gather_output"}


def mlp(format, hidden=512):
    torch.manual_seed(0)
    layers = nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, 64), nn.Linear(64, 10)
    model = nn.Sequential(*layers)
    return model if format is None else bitroof.quantize_model(model, format)


def held_bytes(model):
    return sum(tensor.untyped_storage().nbytes() for tensor in model.state_dict().values())


def check_outputs_and_gradients():
    for format in (None, "int4", "int3", "int8-convrot", "fp8"):
        whole = mlp(format)
        split = bitroof.parallelize(copy.deepcopy(whole), PLAN)
        assert held_bytes(split) < 0.52 * held_bytes(whole)
        x, direction = torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 10)
        results = []
        for model in (split, whole):
            y = model(x)
            results.append((y, *torch.autograd.grad(y, [x, model[2].bias], direction)))
        assert_close(*results)
    compiled = torch.compile(split, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(x), whole(x))


def check_llama_by_its_own_plan():
    for tied in (False, True):
        whole = bitroof.quantize_model(llama(tie_word_embeddings=tied), "int4", group_size=32)
        split = bitroof.parallelize(copy.deepcopy(whole))
        assert quantized_layers(split)["model.layers.1.mlp.down_proj.shard"].weight.shape == (
            64,
            64,
        )
        assert_close(split(**inputs(split)).logits, whole(**inputs(whole)).logits)
        greedy = {**inputs(whole), "max_new_tokens": 4, "do_sample": False}
        assert torch.equal(split.generate(**greedy), whole.generate(**greedy))


def check_refusals():
    for model, plan, message in (
        (mlp("int8-convrot", 768), PLAN, "cannot split 2 rowwise: .* rotation block of 256"),
        (mlp("orbit4"), PLAN, "cannot split 2 rowwise: .* rotation block"),
        (mlp("int8", 33), PLAN, "a multiple of 2 processes, got 33"),
        (mlp("int8"), {"0": "columns"}, "must be colwise or"),
        (mlp("int8"), {"7": "colwise"}, "must match a module's name"),
        (mlp("int8"), None, "plan must be given"),
        (llama(num_key_value_heads=1), None, "num_key_value_heads must be a multiple"),
    ):
        before = list(model.modules())
        with pytest.raises(ValueError, match=message):
            bitroof.parallelize(model, plan)
        assert list(model.modules()) == before


def test_two_processes(tmp_path):
    pytest.importorskip("transformers")
    if not dist.is_available() or not dist.is_gloo_available():
        pytest.skip("needs gloo")
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    logs = [tmp_path / f"{rank}.txt" for rank in range(2)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                processes.append(subprocess.Popen([*command, str(rank)], stdout=file, stderr=file))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    assert all("all checks passed" in log.read_text() for log in logs)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        bitroof.parallelize(mlp("int8"), PLAN)


if __name__ == "__main__":
    torch.set_num_threads(1)
    store, rank = sys.argv[1:]
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=int(rank))
    check_outputs_and_gradients()
    check_llama_by_its_own_plan()
    check_refusals()
    dist.destroy_process_group()
    print("all checks passed")
