"""BitroofConfig in from_pretrained and save_pretrained of transformers and diffusers."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import bitroof
from checkpoint_files import GOLDEN, as_bytes, read, write_folder
from tiny_models import flux, gpt2, llama, quantized_layers, run, with_rounded_weights

transformers = pytest.importorskip("transformers")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def quantized_copy(dense, folder, *args, loading=None, **options):
    dense.save_pretrained(folder / "dense")
    config = bitroof.BitroofConfig(*args, **options)
    return type(dense).from_pretrained(
        folder / "dense", quantization_config=config, **loading or {}
    )


def assert_same_weights(first, second):
    assert quantized_layers(first).keys() == quantized_layers(second).keys()
    for name, layer in quantized_layers(first).items():
        other = second.get_submodule(name)
        assert layer.weight.shape == other.weight.shape
        for ours, theirs in zip(layer.weight.tensors, other.weight.tensors, strict=True):
            assert ours is theirs is None or torch.equal(as_bytes(ours), as_bytes(theirs)), name


@pytest.mark.parametrize(
    ("make", "format", "count"),
    [
        (llama, "int4", 14),
        (llama, "int8-convrot", 14),
        (llama, "orbit3", 14),
        (gpt2, "int8", 8),
        (flux, "fp8", 20),
        (flux, "orbit4", 20),
    ],
)
def test_quantizing_saving_and_loading(make, format, count, device, tmp_path):
    dense = make()
    loading = {"device_map": device, "output_loading_info": True}
    model, info = quantized_copy(dense, tmp_path, format, loading=loading)
    assert not any(info.values()), info
    assert len(quantized_layers(model)) == count
    expected = run(model, device)
    rounded = with_rounded_weights(dense.to(device), quantized_layers(model), format)
    assert_close(expected, run(rounded, device), atol=3e-3, rtol=0)

    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 2
    again, info = type(dense).from_pretrained(tmp_path / "saved", **loading)
    assert not any(info.values()), info
    assert_same_weights(model, again)
    assert torch.equal(run(again, device), expected)
    assert again.state_dict().keys() == model.state_dict().keys() >= dense.state_dict().keys()
    # The files are in bitroof's own format.
    assert torch.equal(run(bitroof.load(dense, tmp_path / "saved"), device), expected)


@pytest.mark.parametrize("make", [llama, flux])
def test_float32_scales_survive_a_16_bit_model(make, tmp_path):
    model = quantized_copy(make(), tmp_path, "int8", loading={"dtype": torch.bfloat16})
    model.save_pretrained(tmp_path / "saved")
    again = type(model).from_pretrained(tmp_path / "saved", dtype=torch.float16)
    assert_same_weights(model, again)
    layers = quantized_layers(again).values()
    assert {(m.scale.dtype, m.weight.dtype) for m in layers} == {(torch.float32, torch.float16)}
    assert_close(run(again).float(), run(model).float(), atol=0.05, rtol=0)


def test_skips_and_includes(tmp_path):
    model = quantized_copy(llama(), tmp_path, skip=["mlp", "layers.1"], include="lm_head")
    expected = {f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"} | {"lm_head"}
    assert quantized_layers(model).keys() == expected
    model.save_pretrained(tmp_path / "saved")
    base = transformers.AutoModel.from_pretrained(tmp_path / "saved")
    assert_same_weights(model.model, base)

    tied = quantized_copy(llama(tie_word_embeddings=True), tmp_path, include="lm_head")
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    with pytest.raises(ValueError, match="skip must match a module's name, got 'mpl'"):
        quantized_copy(llama(), tmp_path, skip="mpl")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_t5_keeps_in_float32_stays_dense(dtype, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=1)
    model = quantized_copy(transformers.T5EncoderModel(config), tmp_path, loading={"dtype": dtype})
    feed = model.encoder.block[0].layer[1].DenseReluDense
    assert isinstance(feed.wi, bitroof.Linear)
    assert isinstance(feed.wo, bitroof.Linear) == (dtype == torch.bfloat16)
    assert run(model).isfinite().all()


def test_a_model_whose_checkpoint_is_renamed_and_fused_on_loading(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    dense = transformers.MixtralForCausalLM(config).eval()
    model = quantized_copy(dense, tmp_path, "int8")
    assert any("block_sparse_moe" in key for key in read(tmp_path / "dense/model.safetensors")[0])
    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    rounded = with_rounded_weights(dense, quantized_layers(again), "int8")
    assert len(quantized_layers(again)) == 4
    assert_close(run(again), run(rounded), **CLOSE)


def test_activations_are_saved_in_their_order(tmp_path):
    modes = {"o_proj": "float", "layers.0": "int8"}
    quantized_copy(llama(), tmp_path, activations=modes).save_pretrained(tmp_path / "saved")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for name, layer in quantized_layers(model).items():
        assert (layer.activations == "int8") == (".0." in name and "o_proj" not in name)


def test_modulation_layers_keep_float_activations(tmp_path):
    layers = quantized_layers(quantized_copy(flux(), tmp_path, activations="int8"))
    assert {name for name, layer in layers.items() if layer.activations == "float"} == {
        "transformer_blocks.0.norm1.linear",
        "transformer_blocks.0.norm1_context.linear",
        "single_transformer_blocks.0.norm.linear",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int9"}, "format must be one of"),
        ({"format": "int4", "activations": "fp8"}, "need FP8 weights"),
        ({"group_size": 0}, "group_size must be"),
    ],
)
def test_bad_settings_are_refused_before_any_download(options, message):
    with pytest.raises(ValueError, match=message):
        bitroof.BitroofConfig(**options)


@pytest.mark.parametrize(
    ("make", "part", "format"),
    [
        (gpt2, "", "orbit3"),
        (llama, "", "fp8"),
        (llama, "model.layers.0", "int8"),
        (flux, "", "int4"),
        (flux, "transformer_blocks.0", "int8"),
    ],
)
def test_a_folder_without_a_config_is_read_by_load_alone(make, part, format, tmp_path):
    model = make()
    bitroof.quantize_model(model.get_submodule(part), format)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(bitroof.load(make(), tmp_path)), run(model))
    with pytest.raises((RuntimeError, ValueError), match="mismatched_sizes"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("make", [llama, flux])
def test_a_model_that_load_filled_keeps_its_config(make, tmp_path):
    model = quantized_copy(make(), tmp_path, "orbit3", loading={"dtype": torch.bfloat16})
    model.save_pretrained(tmp_path / "first")
    bitroof.load(make(), tmp_path / "first").save_pretrained(tmp_path / "second")
    shutil.copy(tmp_path / "first/config.json", tmp_path / "second")
    again = type(model).from_pretrained(tmp_path / "second", dtype=torch.bfloat16)
    assert_same_weights(model, again)
    assert torch.equal(run(again), run(model))


def test_from_pretrained_draws_no_random_weights_for_a_file_of_save(tmp_path):
    model = bitroof.quantize_model(llama(), "int4")
    model.config.save_pretrained(tmp_path)
    bitroof.save(model, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("make", [llama, flux])
def test_folders_of_earlier_releases_still_open(make):
    folders, kind = GOLDEN / "saved/pretrained", type(make())
    expected, _ = read(folders / "expected.safetensors")
    assert bitroof.BitroofConfig  # whose import registers it
    name = f"{make.__name__}-config"
    model, info = kind.from_pretrained(folders / name, output_loading_info=True)
    assert not any(info.values()), info
    assert_close(run(model, length=2), expected[name], **CLOSE)

    name = f"{make.__name__}-in-memory"
    bitroof.load(bitroof.dequantize_model(model), folders / name)
    assert_close(run(model, length=2), expected[name], **CLOSE)


def test_a_state_dict_of_an_earlier_release_still_loads():
    folders, name = GOLDEN / "saved/pretrained", "flux-in-memory"
    kind = type(flux())
    model = bitroof.quantize_model(kind.from_config(kind.load_config(folders / name)), "orbit3")
    model.load_state_dict(read(folders / name / "diffusion_pytorch_model.safetensors")[0])
    assert_close(run(model, length=2), read(folders / "expected.safetensors")[0][name], **CLOSE)


@pytest.mark.parametrize("make", [gpt2, flux])
@pytest.mark.parametrize("method", [False, True])
def test_a_dequantized_model_is_saved_as_a_dense_one(make, method, tmp_path):
    model = quantized_copy(make(), tmp_path, "int4")
    expected = run(copy.deepcopy(model))
    (type(model).dequantize if method else bitroof.dequantize_model)(model)
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    again = type(model).from_pretrained(tmp_path / "saved")
    assert not quantized_layers(again)
    assert_close(run(again), expected, **CLOSE)


def test_an_adapter_loads_onto_a_saved_model(tmp_path):
    peft = pytest.importorskip("peft")
    quantized_copy(llama(), tmp_path, "int4").save_pretrained(tmp_path / "saved")
    model, other = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved") for _ in "ab"
    )
    plain = run(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    other.load_adapter(tmp_path / "adapter")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert not torch.equal(run(model), plain)
    assert torch.equal(run(other), run(model))
    assert torch.equal(run(whole), run(model))


WITHOUT_BITROOF = """
import diffusers, pytest, transformers

for name in ("llama-int8", "llama-int4", "gpt2-fp8"):
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(name)
with pytest.raises(ValueError, match="Unknown quantization type, got bitroof"):
    diffusers.FluxTransformer2DModel.from_pretrained("flux-int8")
"""


def test_a_saved_folder_does_not_load_without_bitroof(tmp_path):
    for make, format in (llama, "int8"), (llama, "int4"), (gpt2, "fp8"), (flux, "int8"):
        model = quantized_copy(make(), tmp_path / make.__name__, format)
        model.save_pretrained(tmp_path / f"{make.__name__}-{format}")
    subprocess.run([sys.executable, "-c", WITHOUT_BITROOF], cwd=tmp_path, check=True)


def test_a_damaged_layer_is_named(tmp_path):
    quantized_copy(llama(), tmp_path, "int4").save_pretrained(tmp_path)
    tensors, metadata = read(tmp_path / "model.safetensors")
    assert metadata["bitroof_format_version"] == "1"
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["format"]) == ("bitroof", "int4")
    del tensors["model.layers.1.mlp.up_proj.weight_shift"]
    write_folder(tmp_path, tensors, metadata=metadata)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_a_device_map_offloads_the_codes(saved, offload_buffers, device, tmp_path):
    pytest.importorskip("accelerate")
    whole = quantized_copy(llama(), tmp_path, "int4", loading={"device_map": device})
    whole.save_pretrained(tmp_path / "saved")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], device)
    places |= {"lm_head": device, "model.layers.0": "cpu", "model.layers.1": "disk"}
    loading = {"device_map": places, "offload_folder": tmp_path, "offload_buffers": offload_buffers}
    if saved:
        model = type(whole).from_pretrained(tmp_path / "saved", **loading)
    else:
        model = quantized_copy(llama(), tmp_path, "int4", loading=loading)
    assert_close(run(model, device), run(whole, device), atol=3e-3, rtol=0)
    assert model.model.layers[1].mlp.up_proj.codes.is_meta
    with pytest.warns(UserWarning, match="offloaded modules"):
        model.save_pretrained(tmp_path / "again")
    again = type(whole).from_pretrained(tmp_path / "again", device_map=device)
    assert_close(run(again, device), run(model, device), **CLOSE)


def test_an_automatic_device_map_counts_the_quantized_size(tmp_path):
    pytest.importorskip("accelerate")
    dense = llama(num_hidden_layers=6)
    room = sum(p.nbytes for p in dense.parameters()) // 2
    loading = {"device_map": "auto", "max_memory": {"cpu": room}}
    model = quantized_copy(dense, tmp_path, "int4", loading=loading)
    assert {p.device.type for p in model.parameters()} == {"cpu"}
