"""Whole quantized models under torch's own tools, offloaders and PEFT."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import bitroof
from reference import relative_error
from tiny_models import flux, gpt2, inputs, llama, quantized_layers, run, with_rounded_weights

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def quantized(make, format="int4", **options):
    return bitroof.quantize_model(make(), format, **options)


@pytest.mark.parametrize(
    ("make", "format", "activations"), [(llama, "int4", "float"), (flux, "int8-convrot", "int8")]
)
def test_one_graph_serves_every_length(make, format, activations, device):
    model = quantized(make, format, activations=activations).to(device)
    graphs = []

    def record(graph, example):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=record, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for length in (7, 11, 19):
            call = inputs(model, device, length)
            assert_close(compiled(**call)[0], model(**call)[0], **CLOSE)
    assert len(graphs) == 1


@pytest.mark.parametrize("make", [llama, flux])
def test_autocast(make, device):
    model = quantized(make).to(device)
    expected = run(model, device)
    with torch.autocast(device, torch.bfloat16):
        y = run(model, device)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, expected) < 0.03


def test_copies_are_independent(device):
    model = quantized(gpt2, "orbit4").to(device)
    expected = run(model, device)
    by_state = quantized(gpt2, "orbit4", seed=5).to(device)
    by_state.load_state_dict(model.state_dict())
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), by_state
    for layer in quantized_layers(model).values():
        layer.codes.zero_()
    assert all(torch.equal(run(other, device), expected) for other in copies)
    assert not torch.equal(run(model, device), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["int4", "fp8", "orbit3"])
def test_pinned_memory(format):
    w = bitroof.quantize(torch.randn(48, 200), format)
    x = torch.randn(3, 200, device="cuda", dtype=torch.bfloat16)
    expected = bitroof.linear(x, w.to("cuda"))
    pinned = w.pin_memory()
    assert pinned.is_pinned()
    assert not w.is_pinned()
    assert torch.equal(bitroof.linear(x, pinned.to("cuda", non_blocking=True)), expected)
    layer = bitroof.Linear(w)._apply(torch.Tensor.pin_memory)
    assert layer.weight.is_pinned()
    assert torch.equal(layer.to("cuda", non_blocking=True)(x), expected)


@pytest.mark.parametrize("format", ["int8-convrot", "orbit3"])
@pytest.mark.parametrize("mode", ["cpu", "disk", "hook"])
def test_accelerate_offloads(mode, format, device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantized(llama, format)
    expected = run(copy.deepcopy(model).to(device), device)
    if mode == "cpu":
        accelerate.cpu_offload(model, device, offload_buffers=True)
    elif mode == "disk":
        accelerate.disk_offload(model, tmp_path, device, offload_buffers=True)
    else:
        hook = accelerate.cpu_offload_with_hook(model, device)[1]
    for _ in range(2):
        assert torch.equal(run(model, device), expected)
        if mode == "hook":
            hook.offload()
        places = {layer.weight.device.type for layer in quantized_layers(model).values()}
        assert places == {"cpu" if mode == "hook" else "meta"}


@pytest.mark.filterwarnings("ignore:.*offloaded modules")
def test_an_offloaded_model_is_saved_whole(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantized(llama)
    expected, places = run(model), {"model": "cpu", "lm_head": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path, offload_buffers=True)
    assert model.lm_head.weight.is_meta
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(run(bitroof.load(llama(), tmp_path / "saved")), expected)


def places_in_blocks(model):
    layers = quantized_layers(model).items()
    return {layer.codes.device.type for name, layer in layers if "blocks" in name}


def test_swapping_one_layers_data_leaves_a_shared_rotation_alone():
    first, second = (bitroof.quantize(torch.randn(8, 64), "orbit4") for _ in range(2))
    moved, other, x = bitroof.Linear(first), bitroof.Linear(second), torch.randn(3, 64)
    expected = other(x)
    for buffer in moved.buffers():
        buffer.data = torch.zeros_like(buffer)
    assert torch.equal(other(x), expected)
    assert torch.equal(bitroof.linear(x, second), expected)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("way", ["plain", "stream", "disk"])
@pytest.mark.parametrize("format", ["fp8", "orbit4"])
def test_diffusers_offloads_groups(level, way, format, device, tmp_path):
    if way == "stream" and device == "cpu":
        pytest.skip("streams need a GPU")
    model = quantized(flux, format)
    expected = run(copy.deepcopy(model).to(device), device)
    model.enable_group_offload(
        torch.device(device),
        offload_type=level,
        num_blocks_per_group=1,
        use_stream=way == "stream",
        offload_to_disk_path=str(tmp_path) if way == "disk" else None,
    )
    for _ in range(3):
        assert torch.equal(run(model, device), expected)
    assert places_in_blocks(model) == {"cpu"}


@pytest.mark.parametrize("mode", ["model", "sequential"])
def test_a_diffusers_pipeline_offloads(mode, device):
    class Pipeline(pytest.importorskip("diffusers").DiffusionPipeline):
        model_cpu_offload_seq = "transformer"

        def __init__(self, transformer):
            self.register_modules(transformer=transformer)

    model = quantized(flux)
    expected = run(copy.deepcopy(model).to(device), device)
    pipeline = Pipeline(model)
    getattr(pipeline, f"enable_{mode}_cpu_offload")(device=device)
    # The pipeline names the CPU "cpu:0", with which accelerate fails on any model's parameters.
    if (mode, device) != ("sequential", "cpu"):
        assert torch.equal(run(model, device), expected)
    pipeline.maybe_free_model_hooks()
    assert places_in_blocks(model) == {"cpu" if mode == "model" else "meta"}


def with_adapter(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


@pytest.mark.parametrize("format", ["int4", "int8-convrot"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_peft_gradients_equal_those_on_the_rounded_weights(format, checkpointing, device):
    base = quantized(llama, format)
    dense = with_rounded_weights(llama(), quantized_layers(base), format)
    gradients = []
    for model in (base, dense):
        if checkpointing:
            model.gradient_checkpointing_enable()
        adapted = with_adapter(model).to(device).train()
        tokens = inputs(model, device)["input_ids"]
        adapted(tokens, labels=tokens).loss.backward()
        gradients.append({n: p.grad for n, p in adapted.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 28
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("make", [llama, gpt2])
def test_an_adapter_from_a_dense_model_loads_and_merges(make, tmp_path):
    peft = pytest.importorskip("peft")
    base = quantized(make, "int8")
    plain = run(base)
    dense = with_adapter(with_rounded_weights(make(), quantized_layers(base), "int8"))
    dense.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_close(run(model), run(dense), **CLOSE)
    with model.disable_adapter():
        assert torch.equal(run(model), plain)
    with pytest.raises(AttributeError, match="needs a dense tensor"):
        copy.deepcopy(model).merge_adapter()
    assert_close(run(bitroof.dequantize_model(model).merge_and_unload()), run(dense), **CLOSE)


def test_diffusers_loads_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    model = quantized(flux, "int8-convrot")
    dense = with_rounded_weights(flux(), quantized_layers(model), "int8-convrot")
    targets = ["to_q", "proj_mlp"]
    dense.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    dense.save_lora_adapter(tmp_path)
    plain = run(model)
    model.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert_close(run(model), run(dense), **CLOSE)
    assert relative_error(run(model), plain) > 1e-3
    model.unload_lora()
    assert torch.equal(run(model), plain)
