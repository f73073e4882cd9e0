"""bitroof.load: finding files and names, filling models, and refusing bad input."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import bitroof
from bitroof.checkpoints import locate
from bitroof.checkpoints.source import Source
from checkpoint_files import (
    GOLDEN,
    Vector,
    finish_gguf,
    json_tensor,
    linears,
    read,
    write_folder,
    write_gguf,
)

INT8 = {"format": "int8_tensorwise"}


def int8_layer(name, n, k):
    return {
        f"{name}.weight": torch.randint(-127, 128, (n, k), dtype=torch.int8),
        f"{name}.weight_scale": torch.rand(n, 1),
        f"{name}.comfy_quant": json_tensor(INT8),
    }


def dense(tensors, name):
    return tensors[f"{name}.weight"] * tensors[f"{name}.weight_scale"]


def assert_refused(model, path, *words, error=ValueError, **options):
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    values = {name: t.clone() for name, t in model.state_dict().items() if not t.is_meta}
    with pytest.raises(error) as caught:
        bitroof.load(model, path, **options)
    for word in words:
        assert word in str(caught.value)
    after = [*model.modules(), *model.parameters(), *model.buffers()]
    assert all(first is second for first, second in zip(before, after, strict=True))
    assert all(torch.equal(model.state_dict()[name], t) for name, t in values.items())


def test_codes_that_fit_are_not_copied(tmp_path, monkeypatch):
    source = Source.open(write_folder(tmp_path, int8_layer("layer", 8, 32)))
    monkeypatch.setattr(Source, "open", lambda *_: source)
    model = bitroof.load(linears(layer=(8, 32)), tmp_path)
    assert model.layer.codes.data_ptr() == source.entries["layer.weight"].read().data_ptr()


def test_tensors_that_start_on_odd_bytes(tmp_path):
    tensors = int8_layer("layer", 3, 32)
    path = write_folder(tmp_path, tensors) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    model = bitroof.load(linears(layer=(3, 32)), path)
    assert torch.equal(model.layer.weight.dequantize(), dense(tensors, "layer"))


def test_awkward_rows_are_padded(tmp_path):
    tensors = int8_layer("layer", 8, 200)
    model = bitroof.load(linears(layer=(8, 200)), write_folder(tmp_path, tensors))
    assert model.layer.codes.shape == (8, 208)
    assert torch.equal(model.layer.weight.dequantize(), dense(tensors, "layer"))


@pytest.mark.parametrize("header_prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("key_prefix", ["", "model.diffusion_model."])
def test_prefixes_are_found(key_prefix, header_prefix, tmp_path):
    tensors = int8_layer("layer", 8, 32)
    del tensors["layer.comfy_quant"]
    stored = {key_prefix + name: t for name, t in tensors.items()}
    if key_prefix:
        stored["vae.decoder.weight"] = torch.ones(3)
    metadata = {"_quantization_metadata": json.dumps({"layers": {header_prefix + "layer": INT8}})}
    write_folder(tmp_path, stored, metadata=metadata)
    for model in (linears(layer=(8, 32)), nn.ModuleDict({"inner": linears(layer=(8, 32))})):
        if "inner" in model and key_prefix:
            model = model.inner
        *_, layer = bitroof.load(model, tmp_path).modules()
        assert torch.equal(layer.weight.dequantize(), dense(tensors, "layer"))


def test_two_fitting_prefixes_need_a_choice(tmp_path):
    tensors = int8_layer("model.layer", 8, 32) | int8_layer("ema.layer", 8, 32)
    model = linears(layer=(8, 32))
    assert_refused(model, write_folder(tmp_path, tensors), "'model.'", "'ema.'")
    bitroof.load(model, tmp_path, prefix="ema")
    assert torch.equal(model.layer.weight.dequantize(), dense(tensors, "ema.layer"))


def write_shards(folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_layer_across_shards_with_a_config_from_notepad(encoding, tmp_path):
    vector = Vector("gptq_b4_actorder")
    write_shards(tmp_path, vector.tensors)
    text = json.dumps({"quantization_config": vector.config}, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    model = bitroof.load(vector.model(), tmp_path)
    assert torch.equal(model.layer.weight.dequantize(), vector.all["w_ref"])
    assert torch.equal(model.layer.bias, vector.tensors["layer.bias"])


@pytest.mark.parametrize("inner", ["", "transformer", "transformer/other.safetensors"])
def test_a_hub_name_fetches_only_what_is_read(inner, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    remote, cache, tensors = tmp_path / "remote", tmp_path / "cache", int8_layer("layer", 8, 32)
    for folder in (remote, remote / "transformer"):
        write_shards(folder, tensors)
        save_file(tensors, folder / "other.safetensors")
        (folder / "pytorch_model.bin").touch()

    def snapshot_download(repository, revision, **patterns):
        assert (repository, revision) == ("owner/name", "v2")
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
        for name in hub.utils.filter_repo_objects(names, **patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, cache / name)
        return str(cache)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    model = bitroof.load(linears(layer=(8, 32)), f"owner/name/{inner}", revision="v2")
    assert torch.equal(model.layer.weight.dequantize(), dense(tensors, "layer"))
    fetched = [path for path in cache.rglob("*.*") if path.suffix != ".json"]
    assert len(fetched) == (1 if inner.endswith(".safetensors") else 2)
    assert_refused(model, "models/typo.safetensors", "typo", error=FileNotFoundError)


def test_optional_packages_are_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "bitroof.checkpoints.gguf_file", raising=False)
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    model, path = linears(layer=(8, 32)), GOLDEN / "checkpoints/gguf/model.gguf"
    assert_refused(model, path, "pip install gguf", error=ImportError)
    assert_refused(model, "owner/name", "pip install huggingface_hub", error=ImportError)


def test_a_transformers_model_on_the_meta_device_runs(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    original = bitroof.quantize_model(transformers.LlamaForCausalLM(config).eval(), "int4")
    bitroof.save(original, tmp_path / "model.safetensors")
    assert "lm_head.weight" not in read(tmp_path / "model.safetensors")[0]
    with torch.device("meta"):
        model = bitroof.load(transformers.LlamaForCausalLM(config).eval(), tmp_path, device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(module.training for module in model.modules())
    tokens = torch.arange(9, device=device)[None]
    assert torch.equal(model(tokens).logits, original.to(device)(tokens).logits)


def test_gpt2s_transposed_layers_are_replaced(tmp_path):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    vector = Vector("gptq_b4_sym")
    model = nn.ModuleDict({"layer": conv1d(vector.n, vector.k).half()})
    bitroof.load(model, vector.write(tmp_path))
    assert torch.equal(model.layer.weight.dequantize(), vector.all["w_ref"])


def test_a_conv1d_stored_as_it_lies_is_not_taken_for_its_transpose(tmp_path):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model = bitroof.quantize_model(nn.ModuleDict({"layer": conv1d(32, 32)}), "int8")
    path = write_folder(tmp_path, int8_layer("layer", 32, 32) | {"layer.bias": torch.zeros(32)})
    with pytest.raises(ValueError, match="load into a dense model"):
        bitroof.load(model, path)


def test_a_mode_goes_to_the_layers_that_it_suits(tmp_path):
    shapes = dict.fromkeys(("a", "b", "c", "d"), (8, 64))
    weights = [bitroof.quantize(torch.randn(8, 64), f) for f in ("int4", "fp8", "orbit4")]
    codes, norms, _, table = weights[2].tensors[:4]
    weights.append(bitroof.Weight.codebook(codes, norms, table, bits=4, shape=(8, 64)))
    path = tmp_path / "a.safetensors"
    bitroof.save(nn.ModuleDict(zip(shapes, map(bitroof.Linear, weights), strict=True)), path)

    def chosen(activations):
        model = bitroof.load(linears(**shapes), path, activations=activations)
        return [layer.activations for layer in model.values()]

    for mode, names in (("int8", "acd"), ("fp8", "b"), ("orbit4", "c")):
        with pytest.warns(UserWarning, match=f"left with float activations, as '{mode}'"):
            assert chosen(mode) == [mode if name in names else "float" for name in shapes]
    assert chosen({"b": "fp8", "[ac]": "int8"}) == ["int8", "fp8", "int8", "float"]
    with pytest.raises(ValueError, match="must suit some layer, got 'fp8' for weights such as a"):
        chosen({"a": "fp8"})


def test_what_cannot_be_replaced_is_dequantized_with_a_warning(tmp_path):
    tensors = int8_layer("table", 8, 32) | int8_layer("hooked", 8, 32) | int8_layer("conv", 8, 18)
    expected = {name: dense(tensors, name) for name in ("table", "hooked", "conv")}
    tensors["conv.weight"] = tensors["conv.weight"].view(8, 2, 3, 3)
    model = linears(head=(8, 32), hooked=(8, 32))
    model.update({"table": nn.Embedding(8, 32), "conv": nn.Conv2d(2, 8, 3, bias=False)})
    model.head.weight = model.table.weight
    model.hooked.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="dequantized.* and 2 more"):
        bitroof.load(model, write_folder(tmp_path, tensors))
    assert all(torch.equal(model[name].weight.flatten(1), w) for name, w in expected.items())
    assert model.head.weight is model.table.weight


def test_a_tie_ends_only_where_the_file_disagrees(tmp_path):
    values = {"a.weight": torch.ones(2, 2), "b.weight": torch.ones(2, 2), "c.weight": torch.eye(2)}
    model = linears(a=(2, 2), b=(2, 2), c=(2, 2))
    model.c.weight = model.b.weight = model.a.weight
    bitroof.load(model, write_folder(tmp_path, values))
    assert model.a.weight is model.b.weight
    assert all(torch.equal(model.get_parameter(name), value) for name, value in values.items())


def test_leftovers_on_either_side_give_warnings(tmp_path):
    model = linears(layer=(8, 32))
    model.register_buffer("angles", torch.empty(4, device="meta"), persistent=False)
    write_folder(tmp_path, int8_layer("layer", 8, 32) | {"extra.inv_freq": torch.ones(2)})
    with pytest.warns(UserWarning, match="not loaded|meta device") as caught:
        bitroof.load(model, tmp_path)
    assert "'extra.inv_freq'" in str(caught[0].message)
    assert "'angles'" in str(caught[1].message)


def test_dense_tensors_with_the_names_of_quantized_ones(tmp_path):
    tensors = {"layer.weight": torch.eye(2), "layer.scale_weight": torch.ones(())}
    model = linears(layer=(2, 2))
    model.layer.W_q = nn.Parameter(torch.zeros(2))
    bitroof.load(model, write_folder(tmp_path / "a", tensors | {"layer.W_q": torch.ones(2)}))
    assert torch.equal(model.layer.weight, torch.eye(2))
    tensors["layer.scale_weight"] = torch.tensor(2.0)
    assert_refused(linears(layer=(2, 2)), write_folder(tmp_path / "b", tensors), "scale_weight")


FAMILIES = [
    *("int8_convrot_g64", "comfy_nvfp4", "comfy_mxfp8", "comfy_fp8_e4m3fn", "comfy_convrot_w4a4"),
    *("quanto_qint4", "quanto_qint8", "orbit_weight_b3", "orbit_adaln_a", "fp8_block128"),
    *("ct_pack_b3_asym", "autoawq_gemm_g32", "gptq_b4_actorder", "bnb_nf4_double"),
]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tensor_that_is_missing_or_cut_is_named(name, tmp_path):
    vector = Vector(name)
    whole, model = vector.tensors, vector.model("cpu")
    optional = ("input_scale", "output_scale", "g_idx", "weight_shape", "comfy_quant")
    for index, (key, tensor) in enumerate(whole.items()):
        if not key.endswith(optional):
            vector.tensors = {other: t for other, t in whole.items() if other != key}
            assert_refused(model, vector.write(tmp_path / f"missing{index}"), "layer.")
        if tensor.ndim:
            vector.tensors = whole | {key: tensor[:-1] if len(tensor) > 2 else tensor[..., :-1]}
            assert_refused(model, vector.write(tmp_path / f"cut{index}"), "layer.")
    vector.tensors = whole
    path = vector.write(tmp_path / "whole")
    for n, k in ((vector.n * 2, vector.k), (vector.n, vector.k * 2)):
        assert_refused(linears(layer=(n, k, "layer.bias" in whole)), path, "layer.")


@pytest.mark.parametrize(
    ("name", "tensors", "config", "words"),
    [
        ("comfy_w4a8_uniform", {}, {}, ["layer.weight", "asym_w4a8_int8", "not supported"]),
        ("autoawq_gemm_g32", {}, {"version": "gemv"}, ["AWQ gemv", "not supported"]),
        ("gptq_b8", {}, {"checkpoint_format": "marlin"}, ["GPTQ marlin", "not supported"]),
        ("gptq_b8", {}, {"quant_method": "aqlm"}, ["'aqlm'", "not supported"]),
        ("gptq_b8", {}, {"group_size": "96"}, ["group_size", "'96'"]),
        ("gptq_b8", {}, None, ["layer.qweight", "config.json"]),
        ("gptq_b2", {"g_idx": torch.zeros(128).int()}, {}, ["layer.g_idx", "32 columns"]),
        ("ct_pack_b4_sym", {}, {"format": "marlin-24"}, ["marlin-24", "not supported"]),
        ("ct_pack_b4_sym", {}, {"transform_config": {"a": 1}}, ["transform_config"]),
        ("ct_pack_b4_sym", {"weight_global_scale": torch.ones(1)}, {}, ["nvfp4-pack-quantized"]),
        ("orbit_weight_b4", {}, {"codebook_version": 1}, ["codebook_version 1", "dim192_bits4"]),
        ("comfy_int8_scalar", {"weight_zero": torch.ones(1)}, {}, ["layer.weight_zero"]),
        ("comfy_int8_scalar", {"weight_scale": torch.tensor(torch.nan)}, {}, ["layer.", "finite"]),
        ("comfy_int8_scalar", {"weight_scale": torch.tensor(3).byte()}, {}, ["scale", "uint8"]),
        ("comfy_int8_scalar", {"comfy_quant": json_tensor(" " * 2**16)}, {}, ["at most 65536"]),
        ("comfy_int8_scalar", {"comfy_quant": json_tensor([])}, {}, ["comfy_quant", "object"]),
        (
            "comfy_int8_scalar",
            {"comfy_quant": json_tensor(INT8 | {"convrot": "false"})},
            {},
            ["convrot", "'false'"],
        ),
    ],
)
def test_unknown_formats_and_bad_values_are_refused(name, tensors, config, words, tmp_path):
    vector = Vector(name)
    vector.tensors |= {f"layer.{part}": t for part, t in tensors.items()}
    vector.config = None if config is None else (vector.config or {}) | config
    assert_refused(vector.model("cpu"), vector.write(tmp_path), *words)


def test_a_model_that_disagrees_is_left_as_it_was(tmp_path):
    tensors = int8_layer("a", 8, 32) | int8_layer("b", 8, 32) | {"a.bias": torch.ones(8)}
    write_folder(tmp_path, tensors)
    a, b = (8, 32, True), (8, 32)
    assert_refused(linears(device="cpu", a=a), tmp_path, "no b.weight")
    assert_refused(linears(device="cpu", a=b, b=b), tmp_path, "no a.bias")
    assert_refused(linears(device="cpu", a=a, b=b, c=b), tmp_path, "lacks 'c.weight'")
    assert_refused(linears(device="cpu", a=a, b=(32, 8)), tmp_path, "b.weight", "[32, 8]")
    assert_refused(linears(a=a, b=b), tmp_path, "activations", activations="int4")
    int8 = {"a.weight": tensors["a.weight"], "a.SCB": torch.ones(8)}
    assert_refused(linears(a=b), write_folder(tmp_path / "bnb", int8), "a.weight", "LLM.int8")


def test_bad_files_are_explained(tmp_path, monkeypatch):
    model, path = linears(fc1=(64, 256, True), fc2=(24, 64)), tmp_path / "model.safetensors"
    assert_refused(model, tmp_path, "no safetensors", error=FileNotFoundError)
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert_refused(model, tmp_path, "pytorch_model.bin", error=FileNotFoundError)
    assert_refused(model, tmp_path / "pytorch_model.bin", "pickle")

    whole = (GOLDEN / "checkpoints/quanto/model.safetensors").read_bytes()
    for data, words in (
        (whole[:-1], ["truncated", "fc1.weight._data._data"]),
        (whole[:50], ["truncated", "header"]),
        (b"", ["not safetensors"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
        ((1 << 40).to_bytes(8, "little") + b"{}", ["at most 100000000"]),
    ):
        path.write_bytes(data)
        assert_refused(model, path, *words)

    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"fc1.bias": "../elsewhere.safetensors"}}))
    assert_refused(model, index, "fc1.bias", "beside it")
    index.write_text(json.dumps({"weight_map": {"fc1.bias": "absent.safetensors"}}))
    assert_refused(model, index, "absent.safetensors", error=FileNotFoundError)
    monkeypatch.setattr(locate, "MAX_JSON_BYTES", 10)
    assert_refused(model, index, "at most 10 bytes")


def test_a_name_of_a_million_dots_is_refused(tmp_path):
    name, model = "." * 10**6, linears(layer=(8, 32))
    assert_refused(model, write_folder(tmp_path, {name: torch.ones(1)}), "at most 1024 characters")
    metadata = {"_quantization_metadata": json.dumps({"layers": {name: INT8}})}
    write_folder(tmp_path, int8_layer("layer", 8, 32), metadata=metadata)
    assert_refused(model, tmp_path, "at most 1024 characters")


def test_a_gguf_vocabulary_is_passed_over(tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf")
    path, model, weight = tmp_path / "a.gguf", linears(layer=(4, 8)), torch.randn(4, 8)
    writer = gguf.GGUFWriter(path, "toy")
    writer.add_token_list([f"token é{index}" for index in range(1000)])
    writer.add_token_scores([0.5] * 1000)
    writer.add_tensor("layer.weight", weight.numpy())
    finish_gguf(writer)
    monkeypatch.setattr("bitroof.checkpoints.gguf_file.MAX_READS", 100)
    assert torch.equal(bitroof.load(model, path).layer.weight, weight)

    whole, count = path.read_bytes(), (1000).to_bytes(8, "little")
    for index, data in enumerate(
        (whole[:5000], whole[:-3000], whole.replace(count, bytes([255] * 8)))
    ):
        (tmp_path / f"{index}.gguf").write_bytes(data)
        assert_refused(model, tmp_path / f"{index}.gguf", "truncated")
    monkeypatch.setattr("bitroof.checkpoints.gguf_file.MAX_READS", 10)
    assert_refused(model, path, "10 fields")


@pytest.mark.parametrize("index", [-1, 1, 2**31 - 1])
def test_a_saved_gather_that_is_no_permutation_is_refused(index, tmp_path):
    tensors, metadata = read(GOLDEN / "saved/orbit3.safetensors")
    gather = tensors["layer.weight_gather"]
    gather[gather == 0] = index
    model = linears(layer=(len(tensors["layer.weight_scale"]), len(gather)))
    assert_refused(model, write_folder(tmp_path, tensors, metadata=metadata), "layer.", "without 0")


def test_bad_gguf_files_are_explained(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"layer.weight": (torch.zeros(4, 84).byte(), "Q2_K")})
    model = linears(layer=(4, 256))
    assert_refused(model, path, "layer.weight", "GGUF Q2_K", "not supported")
    for end, word in ((-40, "truncated at layer.weight"), (30, "truncated")):
        (tmp_path / f"{end}.gguf").write_bytes(path.read_bytes()[:end])
        assert_refused(model, tmp_path / f"{end}.gguf", word)
