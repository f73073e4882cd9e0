"""Files that other libraries write here and now load in bitroof, and they read bitroof's.

Too slow for every run, so only `make check-libraries` collects this file. It installs all the
libraries but llama.cpp.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import bitroof
from checkpoint_files import finish_gguf, json_tensor, linears, read, write_folder, write_gguf
from reference import relative_error
from tiny_models import flux, llama, quantized_layers, run, word_tokenizer

SIZES = {"hidden_size": 128, "intermediate_size": 256}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def loaded_llama(path, dtype=torch.float32):
    with torch.device("meta"):
        model = llama(**SIZES).to(dtype)
    bitroof.load(model, path)
    assert len(quantized_layers(model)) == 14
    return model


def assert_weights(model, expected, **tolerance):
    for name, layer in quantized_layers(model).items():
        ours = layer.weight.dequantize(torch.float32)
        assert_close(ours, expected(name).float(), **tolerance or {"atol": 1e-7, "rtol": 1e-5})


@pytest.mark.parametrize("kind", ["qint2", "qint4", "qint8", "qfloat8_e4m3fnuz", "qfloat8_e5m2"])
def test_quanto(kind, tmp_path):
    quanto = pytest.importorskip("optimum.quanto")
    theirs = llama(**SIZES)
    quanto.quantize(theirs, weights=getattr(quanto, kind), exclude="lm_head")
    quanto.freeze(theirs)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "quantization_map.json").write_text(json.dumps(quanto.quantization_map(theirs)))
    assert_weights(loaded_llama(tmp_path), lambda n: theirs.get_submodule(n).weight.dequantize())


@pytest.mark.parametrize(("kind", "double"), [("nf4", False), ("nf4", True), ("fp4", False)])
def test_bitsandbytes(kind, double, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    import transformers

    llama(**SIZES).save_pretrained(tmp_path / "dense")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    theirs = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "saved", max_shard_size="60KB")

    def expected(name):
        weight = theirs.get_submodule(name).weight
        return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)

    assert_weights(loaded_llama(tmp_path / "saved"), expected)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK"])
def test_compressed_tensors(scheme, tmp_path):
    ct = pytest.importorskip("compressed_tensors")
    quantization = ct.quantization
    theirs = llama(**SIZES)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(theirs, config)
    expected = {}
    for name, layer in theirs.named_modules():
        if hasattr(layer, "weight_scale"):  # where a calibration would put its results
            arguments = layer.quantization_scheme.weights
            step = 0.06 / (448 if arguments.type == "float" else 2 ** (arguments.num_bits - 1))
            layer.weight_scale.data.uniform_(step, 2 * step)
            zeros = getattr(layer, "weight_zero_point", None)
            if not arguments.symmetric:
                zeros.data.random_(-2, 3)
            expected[name] = quantization.fake_quantize(
                layer.weight, layer.weight_scale, zeros, arguments
            )
    compressor = ct.ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_weights(loaded_llama(tmp_path), expected.get)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_orbitquant(bits, tmp_path):
    orbitquant = pytest.importorskip("orbitquant")
    from orbitquant.artifacts import save_orbitquant_artifact

    theirs = flux()
    config = orbitquant.OrbitQuantConfig(weight_bits=bits, runtime_mode="dequant_bf16")
    summary = orbitquant.quantize_model(theirs, config, quantization_device="cpu")
    source = {"source_model_id": "test", "source_revision": "0", "source_license": "none"}
    save_orbitquant_artifact(theirs, tmp_path, config=config, summary=summary, **source)
    ours = bitroof.load(flux(), tmp_path, activations="orbit4")
    modes = {layer.activations for layer in quantized_layers(ours).values()}
    assert modes == {"orbit4", "float"}  # the latter in AdaLN layers
    for name, layer in quantized_layers(ours).items():
        x = torch.randn(33, layer.in_features)
        # They multiply centroids where bitroof multiplies their int8 surrogates.
        assert relative_error(layer(x), theirs.get_submodule(name)(x)) < 0.02, name


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_gguf(kind, tmp_path):
    gguf = pytest.importorskip("gguf")
    code = gguf.GGMLQuantizationType[kind]
    blocks = gguf.quantize(torch.randn(24, 160).numpy(), code)
    path = write_gguf(tmp_path / "a.gguf", {"layer.weight": (torch.from_numpy(blocks), kind)})
    model = bitroof.load(linears(layer=(24, 160)), path)
    assert_close(model.layer.weight.dequantize(), torch.from_numpy(gguf.dequantize(blocks, code)))


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize("mix", ["Q4_K_M", "Q5_K_M"])
def test_llama_cpp(mix, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "dense.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}
    for name, shape in shapes.items():
        writer.add_tensor(f"blk.0.ffn_{name}.weight", torch.randn(shape).numpy())
    finish_gguf(writer)
    command = ["llama-quantize", tmp_path / "dense.gguf", tmp_path / "a.gguf", mix, "1"]
    subprocess.run(command, check=True, capture_output=True)
    model = linears(**{f"{name}_proj": shape for name, shape in shapes.items()})
    bitroof.load(model, tmp_path / "a.gguf")
    tensors = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {mix[:4], "Q6_K"}
    for tensor in tensors:
        ours = model[tensor.name.split(".")[2].removeprefix("ffn_") + "_proj"].weight
        expected = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert_close(ours.dequantize(), expected)


@pytest.mark.parametrize(
    ("export", "bits", "symmetric"),
    [
        ("auto_awq", 4, False),
        ("auto_gptq", 4, True),
        ("auto_gptq", 3, True),
        ("auto_gptq", 8, True),
    ],
)
def test_awq_and_gptq_from_auto_round(export, bits, symmetric, tmp_path):
    auto_round = pytest.importorskip("auto_round")
    theirs = llama(**SIZES).half()
    theirs.save_pretrained(tmp_path / "dense")
    word_tokenizer(["?"]).save_pretrained(tmp_path / "dense")
    scheme = {"bits": bits, "group_size": 32, "sym": symmetric}
    job = auto_round.AutoRound(
        str(tmp_path / "dense"), **scheme, iters=0, disable_opt_rtn=True, device_map="cpu"
    )
    job.quantize_and_save(str(tmp_path / "saved"), format=export)
    model = loaded_llama(next((tmp_path / "saved").rglob("config.json")).parent, torch.float16)
    for name, layer in quantized_layers(model).items():
        # Rounding to the nearest level, with one end of a symmetric range a level short.
        error = layer.weight.dequantize(torch.float32) - theirs.get_submodule(name).weight
        step = layer.scale.abs().repeat_interleave(32, 1)
        assert (error.abs() <= 1.05 * step).all()
        assert (error / step).square().mean() < 0.1


@pytest.mark.parametrize(
    ("layout", "options", "arguments"),
    [
        ("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, {}),
        (
            "TensorWiseINT8Layout",
            {"format": "int8_tensorwise", "convrot": True},
            {"per_channel": True, "convrot": True},
        ),
        ("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}, {}),
        ("TensorCoreNVFP4Layout", {"format": "nvfp4"}, {}),
        ("TensorCoreMXFP8Layout", {"format": "mxfp8"}, {}),
        ("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4"}, {}),
    ],
)
def test_comfy_kitchens_tensors_load(layout, options, arguments, tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    theirs = kitchen.QuantizedTensor.from_float(torch.randn(64, 512), layout, **arguments)
    tensors = theirs.state_dict("layer.weight") | {"layer.comfy_quant": json_tensor(options)}
    model = bitroof.load(linears(layer=(64, 512)), write_folder(tmp_path, tensors))
    assert_close(model.layer.weight.dequantize(), theirs.dequantize(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("format", ["int8", "int8-convrot", "fp8-tensor"])
def test_comfy_kitchen_reads_a_saved_file(format, device, tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    model = bitroof.quantize_model(nn.Sequential(nn.Linear(512, 64, bias=False)), format)
    bitroof.save(model, tmp_path / "a.safetensors")
    stored = {name: t.to(device) for name, t in read(tmp_path / "a.safetensors")[0].items()}
    options = json.loads(bytes(stored["0.comfy_quant"].tolist()))
    layout = "TensorWiseINT8Layout" if "int8" in options["format"] else "TensorCoreFP8Layout"
    parameters = kitchen.get_layout_class(layout).Params(
        scale=stored["0.weight_scale"],
        orig_dtype=torch.bfloat16,
        orig_shape=(64, 512),
        **{key: value for key, value in options.items() if key.startswith("convrot")},
    )
    theirs = kitchen.QuantizedTensor(stored["0.weight"], layout, parameters)
    dense = model[0].weight.dequantize().to(device)
    assert_close(theirs.dequantize().float(), dense, atol=5e-4, rtol=0)
    x = torch.randn(40, 512, dtype=torch.bfloat16, device=device)
    assert relative_error(F.linear(x, theirs), x.float() @ dense.T) < 0.02


# In a process of its own, since importing mmgp replaces functions of safetensors.
WITH_MMGP = """
from mmgp import offload, safetensors2
import torch, bitroof
from safetensors.torch import safe_open

def make():
    return torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([torch.nn.Linear(64, 9)])}).bfloat16()

bitroof.save(bitroof.quantize_model(make(), "int8-convrot"), "a.safetensors")
with safetensors2.safe_open("a.safetensors", "pt") as theirs, safe_open("a.safetensors", "pt") as f:
    assert all(torch.equal(theirs.get_tensor(name), f.get_tensor(name)) for name in f.keys())

model = make()
offload.save_model(model, "b.safetensors", do_quantize=True)
w = bitroof.load(make(), "b.safetensors").blocks[0].weight
assert torch.equal(w.dequantize(), model.blocks[0].weight.dequantize())
"""


@pytest.mark.skipif(not importlib.util.find_spec("mmgp"), reason="needs mmgp")
def test_wangps_offloader_reads_and_writes(tmp_path):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", WITH_MMGP], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("format", ["int8", "int8-convrot", "fp8", "fp8-tensor"])
def test_diffusers_comfy_loader_reads_a_saved_file(format, tmp_path):
    pytest.importorskip("comfy_kitchen")
    model = flux()
    model.save_config(tmp_path)
    model.single_transformer_blocks[0].proj_mlp.weight.data[3] = 0
    bitroof.quantize_model(model, format, skip=["*embed*", "proj_out", "norm_out"])
    bitroof.save(model, tmp_path / "a.safetensors")
    settings = pytest.importorskip("diffusers").ComfyQuantizationConfig(compute_dtype=torch.float16)
    theirs = type(model).from_single_file(
        str(tmp_path / "a.safetensors"), config=str(tmp_path), quantization_config=settings
    )
    assert relative_error(run(theirs), run(model)) < 0.02
