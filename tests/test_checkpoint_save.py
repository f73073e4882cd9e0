"""bitroof.save."""

import json
import os

import pytest
import torch

import bitroof
from bitroof.checkpoints import writer
from checkpoint_files import (
    GOLDEN,
    assert_same_bytes,
    awkward_model,
    json_tensor,
    linears,
    read,
    write_folder,
)

SAVED = GOLDEN / "saved"
EXPECTED, _ = read(SAVED / "expected.safetensors")


@pytest.mark.parametrize("name", EXPECTED)
def test_files_of_version_1_still_open(name):
    expected = EXPECTED[name]
    model = bitroof.load(linears(layer=expected.shape), SAVED / f"{name}.safetensors")
    torch.testing.assert_close(model.layer.weight.dequantize(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "group_size"), [*((name, None) for name in bitroof.FORMATS), ("int8", 32)]
)
def test_loading_gives_back_the_same_bytes(format, group_size, device, tmp_path):
    path = tmp_path / "model.safetensors"
    model = bitroof.quantize_model(awkward_model().to(device), format, group_size=group_size)
    bitroof.save(model, path, metadata={"title": "é"})
    assert os.listdir(tmp_path) == [path.name]
    loaded = bitroof.load(awkward_model(), path)
    assert_same_bytes(model, loaded)
    assert loaded.again is loaded.a
    assert loaded.lm_head.weight is loaded.embed.weight
    assert read(path)[1] == {"title": "é", "format": "pt", "bitroof_format_version": "1"}
    assert loaded.b.codes.data_ptr() % 16 == 0
    assert_same_bytes(model, bitroof.load(bitroof.quantize_model(awkward_model(), "int2"), path))


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("int8", torch.int8, {"format": "int8_tensorwise"}),
        (
            "int8-convrot",
            torch.int8,
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 4},
        ),
        (
            "fp8",
            torch.float8_e4m3fn,
            {"format": "float8_e4m3fn", "full_precision_matrix_mult": True},
        ),
    ],
)
def test_bytes_follow_comfyui(format, dtype, options, tmp_path):
    bitroof.save(bitroof.quantize_model(awkward_model(), format), tmp_path / "model.safetensors")
    tensors, _ = read(tmp_path / "model.safetensors")
    assert json.loads(bytes(tensors["a.comfy_quant"].tolist())) == options
    assert (tensors["a.weight"].dtype, tensors["a.weight"].shape) == (dtype, (5, 200))
    scale = tensors["a.weight_scale"]
    assert (scale.dtype, scale.shape) == (torch.float32, (5, 1))


def test_the_header_lists_tensors_in_the_order_of_their_bytes(tmp_path):
    model = bitroof.quantize_model(linears(device="cpu", a=(8, 64, True), b=(3, 64)), "int8")
    bitroof.save(model, tmp_path / "a.safetensors")
    data = (tmp_path / "a.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    del header["__metadata__"]
    offsets = [entry["data_offsets"] for entry in header.values()]
    assert offsets == sorted(offsets)


def test_newer_files_are_refused(tmp_path):
    tensors, metadata = read(SAVED / "int4.safetensors")
    model = linears(layer=EXPECTED["int4"].shape)
    write_folder(tmp_path / "a", tensors, metadata=metadata | {"bitroof_format_version": "2"})
    with pytest.raises(ValueError, match="bitroof_format_version 2, and this bitroof reads 1"):
        bitroof.load(model, tmp_path / "a")
    options = json.loads(bytes(tensors["layer.bitroof_quant"].tolist())) | {"sparsity": 2}
    write_folder(tmp_path / "b", tensors | {"layer.bitroof_quant": json_tensor(options)})
    with pytest.raises(ValueError, match="'sparsity' is not supported"):
        bitroof.load(model, tmp_path / "b")


def test_a_saved_layer_that_lacks_any_tensor_is_refused(tmp_path):
    for name, expected in EXPECTED.items():
        tensors, metadata = read(SAVED / f"{name}.safetensors")
        for key in tensors.keys() - {"layer.comfy_quant"}:
            rest = {other: t for other, t in tensors.items() if other != key}
            folder = write_folder(tmp_path / f"{name}.{key}", rest, metadata=metadata)
            with pytest.raises(ValueError, match=r"layer\."):
                bitroof.load(linears(layer=expected.shape), folder)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"a\.weight .* meta"):
        bitroof.save(linears(a=(2, 2)), path)
    with pytest.raises(ValueError, match="regular file"):
        bitroof.save(awkward_model(), tmp_path)
    with pytest.raises(TypeError, match="metadata"):
        bitroof.save(awkward_model(), path, metadata={"steps": 3})

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer.os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        bitroof.save(awkward_model(), path)
    assert os.listdir(tmp_path) == [path.name]
    assert path.read_bytes() == b"old"
