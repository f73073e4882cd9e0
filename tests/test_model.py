"""bitroof.quantize_model, and a transformers model on its result."""

import copy

import pytest
import torch
from torch import nn

import bitroof
from backends import has_tuned_bf16
from reference import BF16, relative_error
from tiny_models import gpt2, llama, quantized_layers, run, with_rounded_weights


def quantized_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, bitroof.Linear)]


def blocks():
    def block():
        return nn.ModuleDict({"up": nn.Linear(16, 32), "down": nn.Linear(32, 16)})

    return nn.ModuleDict({"blocks": nn.ModuleList([block(), block()]), "head": nn.Linear(16, 4)})


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("blocks", ["head"]),
        (["down", "head"], ["blocks.0.up", "blocks.1.up"]),
        (["blocks.1", "h*d"], ["blocks.0.up", "blocks.0.down"]),
    ],
)
def test_skip(skip, expected):
    model = blocks()
    assert bitroof.quantize_model(model, "int8", skip=skip) is model
    assert quantized_names(model) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cannot quantize head: dense must be finite"),
        ({"skip": ["head", "haed"]}, "must match a module's name, got 'haed'"),
        ({"skip": "head", "format": "int1"}, "format must be one of"),
        ({"skip": "head", "activations": "int4"}, "activations must be"),
        ({"skip": "head", "activations": "fp8"}, "need FP8 weights"),
        ({"skip": "head", "activations": {"pu": "int8"}}, "in activations must match a module"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, message):
    model = blocks()
    model.head.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=message):
        bitroof.quantize_model(model, **{"format": "int4", **options})
    assert quantized_names(model) == []


def test_the_first_pattern_that_matches_gives_the_mode():
    modes = {"blocks.0.down": "float", "blocks": "int8"}
    model = bitroof.quantize_model(blocks(), "int8", activations=modes)
    layers = quantized_layers(model)
    chosen = [name for name, layer in layers.items() if layer.activations == "int8"]
    assert chosen == ["blocks.0.up", "blocks.1.up", "blocks.1.down"]
    layer, x = layers["blocks.1.up"], torch.randn(3, 16)
    assert torch.equal(layer(x), bitroof.linear(x, layer.weight, layer.bias, activations="int8"))
    assert not torch.equal(layer(x), bitroof.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_gpt2s_conv1d_layers_are_quantized_saved_and_loaded(format, tmp_path):
    model = bitroof.quantize_model(gpt2(), format)
    assert len(quantized_layers(model)) == 8  # of which two are square
    expected = run(with_rounded_weights(gpt2(), quantized_layers(model), format))
    torch.testing.assert_close(run(model), expected)
    bitroof.save(model, tmp_path / "a.safetensors")
    for target in (gpt2(), bitroof.quantize_model(gpt2(), "int2")):
        assert torch.equal(run(bitroof.load(target, tmp_path / "a.safetensors")), run(model))
    hooked = gpt2()
    hooked.transformer.h[0].attn.c_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="dequantized"):
        torch.testing.assert_close(run(bitroof.load(hooked, tmp_path / "a.safetensors")), expected)
    torch.testing.assert_close(run(bitroof.dequantize_model(model)), expected)
    assert not quantized_layers(model)


def test_quantizing_twice_warns():
    model = bitroof.quantize_model(blocks(), "int8")
    with pytest.warns(UserWarning, match="left to quantize"):
        bitroof.quantize_model(model, "int4")
    assert model.head.weight.layout.bits == 8


def test_a_bare_layer_cannot_be_replaced_in_place():
    with pytest.raises(ValueError, match=r"got a bare nn\.Linear"):
        bitroof.quantize_model(nn.Linear(4, 4), "int8")


def test_tied_weights_stay_dense_and_shared_modules_stay_shared():
    embedding, shared = nn.Embedding(8, 8), nn.Linear(8, 8)
    head, first, second = (nn.Linear(8, 8) for _ in range(3))
    head.weight, second.weight.data = embedding.weight, first.weight.data
    model = nn.Sequential(embedding, shared, nn.Sequential(shared), shared, head, first, second)
    bitroof.quantize_model(model.eval(), "int8")
    assert quantized_names(model) == ["1", "2.0", "3"]
    assert model[1] is model[2][0] is model[3]
    assert model[1].bias is shared.bias
    assert not model[1].training


def test_layers_with_behaviour_of_their_own_stay_dense():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class OnlyInitialized(nn.Linear):
        def reset_parameters(self):
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)

    hooked, patched = nn.Linear(8, 8), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda module, inputs, y: -y)
    patched.forward = lambda x: x
    normalized = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(Doubled(8, 8), hooked, patched, normalized, OnlyInitialized(8, 8))
    x = torch.randn(3, 8)
    expected = model(x)
    with pytest.warns(UserWarning, match="4 nn.Linear layers, such as '0', stay dense"):
        bitroof.quantize_model(model, "int8")
    assert quantized_names(model) == ["4"]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_transformer(device, training):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device).train(training)
    x = torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        bitroof.quantize_model(model, "int8")
        y = model(x, src_key_padding_mask=padding)
    assert quantized_names(model) == [f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)]
    assert relative_error(y[~padding], expected[~padding]) < 0.01


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "int8-convrot", "orbit4"])
def test_llama(backend, format):
    model = llama(hidden_size=256, intermediate_size=512, tie_word_embeddings=True)
    model.to(backend.device, BF16)
    reference = copy.deepcopy(model).float()
    names = quantized_names(bitroof.quantize_model(model, format))
    assert len(names) == 14
    planned = []

    def record(layer, inputs):
        planned.append((inputs[0].shape[1], bitroof.plan(inputs[0], layer.weight).kernel))

    for name in names:
        layer = model.get_submodule(name)
        reference.get_submodule(name).weight.data = layer.weight.dequantize(torch.float32)
        layer.register_forward_pre_hook(record)

    prompt = torch.randint(3, 96, (1, 40), device=backend.device)
    with torch.inference_mode():
        assert relative_error(model(prompt).logits, reference(prompt).logits) < 0.03
    assert model.generate(prompt, max_new_tokens=3, do_sample=False).shape == (1, 43)

    decoding = {kernel for rows, kernel in planned if rows == 1}
    assert decoding
    assert {kernel for _, kernel in planned} <= set(backend.kernels)
    if backend.kernels != ("portable",) and format != "orbit4" and has_tuned_bf16(backend.device):
        assert not any("general" in kernel for kernel in decoding), decoding
