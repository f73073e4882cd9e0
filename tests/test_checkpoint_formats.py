"""Every reader against its library's own dequantized weights."""

import dataclasses
import json
import shutil

import pytest
import torch

import bitroof
from bitroof.checkpoints import relayout
from bitroof.layout import NO_ROTATION
from checkpoint_files import (
    GOLDEN,
    VECTORS,
    Vector,
    as_bytes,
    json_tensor,
    linears,
    read,
    write_folder,
    write_gguf,
)


def assert_dequantizes_as_upstream(w, expected):
    """Bit for bit, which pins every code, unless the order of f32 operations differs."""
    w, layout = w.to("cpu"), w.layout
    if w.transform is not None and w.transform.rotation == "hadamard":  # w_ref is rotated
        unrotated = dataclasses.replace(layout, rotation=NO_ROTATION, block=0)
        tensors = w.tensors._replace(gather=None, column_scale=None)
        w = bitroof.Weight(unrotated.text, tensors, w.dtype)
    if w.tensors.shift is not None and not layout.shift_is_zero_point and expected.itemsize == 2:
        # quanto rounds the product before it adds the shift.
        product = bitroof.Weight(layout.text, w.tensors._replace(shift=None), expected.dtype)
        actual = product.dequantize() + w.tensors.shift.repeat_interleave(layout.group_cols, 1)
    else:
        actual = w.dequantize(expected.dtype)
    if layout.rotation != NO_ROTATION or w.tensors.scale.dtype == torch.float8_e4m3fn:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6 * expected.abs().max())
    else:
        assert torch.equal(actual, expected)


@pytest.fixture(autouse=True)
def short_slabs(monkeypatch):
    """So that these small layers cross the edges of slabs."""
    monkeypatch.setattr(relayout, "slab_rows", lambda k: 8)


@pytest.mark.parametrize("name", VECTORS)
def test_a_golden_layer_loads_exactly_and_saves_back(name, device, tmp_path):
    vector = Vector(name)
    model = bitroof.load(vector.model(), vector.write(tmp_path), device=device)
    w = model.layer.weight
    assert_dequantizes_as_upstream(w, vector.all["w_ref"])
    assert w.dtype == vector.dtype

    if not name.startswith("orbit_weight"):  # whose x is already rotated
        y, expected = model.layer(vector.all["x"].to(device)).cpu().double(), vector.all["y_ref"]
        limit = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}[vector.dtype]
        assert (y - expected).norm() <= limit * expected.norm()

    # Tables and rotations do not grow with N, and would dwarf these few rows.
    stored = sum(t.nbytes for t in vector.tensors.values()) or vector.all["blocks"].nbytes
    held = w.tensors._replace(table=None, gather=None, column_scale=None)
    assert sum(t.nbytes for t in held if t is not None) <= 1.15 * stored
    assert all(t is None or t.is_contiguous() for t in w.tensors)

    bitroof.save(model, tmp_path / "saved.safetensors")
    again = bitroof.load(vector.model(), tmp_path / "saved.safetensors").layer.weight
    assert torch.equal(again.dequantize(torch.float32), w.to("cpu").dequantize(torch.float32))
    for first, second in zip(w.tensors, again.tensors, strict=True):
        assert first is second is None or torch.equal(as_bytes(first), as_bytes(second))


@pytest.mark.parametrize("name", sorted(path.name for path in (GOLDEN / "checkpoints").iterdir()))
def test_a_golden_checkpoint_loads(name):
    if name == "gguf":
        pytest.importorskip("gguf")
    folder = GOLDEN / "checkpoints" / name
    expected, info = read(folder / "expected.safetensors")
    first, second, third = json.loads(info["features"])
    extra = {"mod": (third, first, True)} if name == "orbitquant" else {}
    x = expected["x"]
    model = linears(x.dtype, fc1=(second, first, True), fc2=(third, second), **extra)
    bitroof.load(model, folder / {"orbitquant": "artifact", "gguf": "model.gguf"}.get(name, ""))
    for key, layer in model.items():
        assert_dequantizes_as_upstream(layer.weight, expected[f"{key}.w_ref"])
    if name == "orbitquant":  # upstream's output is from 4-bit activations
        y, reference, limit = model.fc1(x), expected["fc1.y"], 0.2
    else:
        y, reference, limit = model.fc2(model.fc1(x).relu()), expected["y_ref"], 2e-2
    assert (y.double() - reference).norm() <= limit * reference.norm()


def load_changed(name, folder, change, config=None):
    vector = Vector(name)
    vector.tensors |= change(vector.tensors)
    vector.config = vector.config and vector.config | (config or {})
    return bitroof.load(vector.model(), vector.write(folder)).layer.weight, vector.all["w_ref"]


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("int8_convrot_g64", "weight_scale", torch.flatten),
        ("comfy_int8_scalar", "weight_scale", lambda t: t.reshape(1)),
        ("comfy_int8_scalar", "weight_scale", lambda t: t.expand(32, 1)),
        ("comfy_convrot_w4a4", "weight_scale", lambda t: t[:, None]),
        ("comfy_nvfp4", "weight_scale", lambda t: t.view(torch.uint8)),
        ("comfy_nvfp4", "weight_scale_2", lambda t: t.reshape(1)),
        ("comfy_mxfp8", "weight_scale", lambda t: t.view(torch.uint8)),
        ("comfy_fp8_e5m2", "weight", lambda t: t.view(torch.uint8)),
        ("scaled_fp8_e4m3fn_row", "scale_weight", torch.flatten),
        ("quanto_qint8", "weight._scale", torch.flatten),
        ("quanto_qint4", "weight._shift", torch.flatten),
        ("ct_pack_b8_channel", "weight_scale", torch.flatten),
        ("gptq_b4_actorder", "g_idx", lambda t: t.long()),
        (
            "int8_convrot_g64",
            "comfy_quant",
            lambda _: json_tensor(
                {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
            ),
        ),
    ],
)
def test_other_spellings_give_the_same_weight(name, part, change, tmp_path):
    key = f"layer.{part}"
    assert_dequantizes_as_upstream(*load_changed(name, tmp_path, lambda t: {key: change(t[key])}))


def test_pre_quant_scale_multiplies_columns(tmp_path):
    columns = 2.0 ** (torch.arange(128) % 5 - 2)
    w, plain = load_changed(
        "comfy_fp8_e4m3fn", tmp_path, lambda _: {"layer.pre_quant_scale": columns}
    )
    assert torch.equal(w.dequantize(torch.float32), plain * columns)


def words(values, bits):
    """Each row as a little-endian bit stream in int32, by Python's integers."""
    count = -(-values.shape[1] * bits // 32)
    rows = [sum(v << bits * i for i, v in enumerate(row)) for row in values.tolist()]
    data = b"".join((row % (1 << 32 * count)).to_bytes(4 * count, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), count)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_with_zero_points_of_0_act_order_and_a_short_group(bits, version, tmp_path):
    torch.manual_seed(bits)
    n, k, size = 32, 160, 64
    codes, zeros = torch.randint(1 << bits, (n, k)), torch.randint(1 << bits, (3, n))
    zeros[:, ::5] = 0
    scales, groups = torch.rand(3, n).half(), (torch.randperm(k) // size).int()
    stored = words(zeros, bits)
    if version == "gptq" and bits == 3:
        stored = words((zeros - 1) % 8, bits)
    elif version == "gptq":
        stored = stored - words(torch.ones_like(zeros), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales, "g_idx": groups}
    tensors["bias"] = torch.zeros(n)  # for a layer that has none
    write_folder(tmp_path, {f"layer.{part}": t for part, t in tensors.items()})
    config = {"bits": bits, "group_size": size, "checkpoint_format": version}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    w = bitroof.load(linears(layer=(n, k)), tmp_path).layer.weight
    assert torch.equal(w.dequantize(), (codes - zeros[groups].T) * scales[groups].T.float())


@pytest.mark.parametrize(("n", "k", "bits"), [(7, 96, 4), (21, 256, 2), (2, 64, 2), (2, 64, 4)])
def test_quanto_planes_that_split_unevenly(n, k, bits, tmp_path):
    torch.manual_seed(0)
    size, fields = min(k, 128), 8 // bits
    codes = torch.randint(1 << bits, (n * k // size, size))
    padded = torch.cat([codes, codes.new_zeros(-len(codes) % fields, size)])
    planes = sum(plane << bits * i for i, plane in enumerate(padded.chunk(fields)))
    ones = torch.ones(len(codes), 1)
    parts = {"_data._data": planes.byte(), "_scale": ones, "_shift": ones * 0}
    write_folder(tmp_path, {f"layer.weight.{part}": t for part, t in parts.items()})
    if n == 2:
        with pytest.raises(ValueError, match=r"layer\.weight may be qint2 or qint4"):
            bitroof.load(linears(layer=(n, k)), tmp_path)
        (tmp_path / "model_map.json").write_text(json.dumps({"layer": {"weights": f"qint{bits}"}}))
    w = bitroof.load(linears(layer=(n, k)), tmp_path).layer.weight
    assert torch.equal(w.dequantize(), codes.view(n, k).float())


@pytest.mark.parametrize(("n", "k"), [(64, 96), (2048, 3)])
def test_bitsandbytes_blocks_that_cross_rows(n, k, tmp_path):
    vector = Vector("bnb_nf4")
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}
    vector.tensors["layer.weight.quant_state.bitsandbytes__nf4"] = json_tensor(state)
    w = bitroof.load(linears(layer=(n, k)), vector.write(tmp_path)).layer.weight
    assert torch.equal(w.dequantize(torch.bfloat16), vector.all["w_ref"].view(n, k))


@pytest.mark.parametrize("name", ["comfy_nvfp4", "comfy_mxfp8"])
def test_comfy_padding_is_dropped(name, tmp_path):
    vector = Vector(name)
    del vector.tensors["layer.bias"]
    n, k = vector.n - 3, vector.k - 6
    w = bitroof.load(linears(layer=(n, k)), vector.write(tmp_path)).layer.weight
    assert_dequantizes_as_upstream(w, vector.all["w_ref"][:n, :k])


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_fp8_blocks_with_partial_edges(method, tmp_path):
    torch.manual_seed(0)
    codes, scale = torch.randn(40, 80).to(torch.float8_e4m3fn), torch.rand(2, 2)
    config = {
        "quant_method": method,
        "weight_block_size": [32, 64],
        "config_groups": {"group_0": {"weights": {"block_structure": [32, 64]}}},
    }
    part = "weight_scale_inv" if method == "fp8" else "weight_scale"
    write_folder(tmp_path, {"layer.weight": codes, f"layer.{part}": scale}, config)
    w = bitroof.load(linears(layer=(40, 80)), tmp_path).layer.weight
    assert torch.equal(w.dequantize(), codes.float() * scale.kron(torch.ones(32, 64))[:40, :80])


def test_fp8_without_a_scale_stays_fp8(tmp_path):
    codes = torch.randn(8, 32).to(torch.float8_e5m2)
    model = bitroof.load(linears(layer=(8, 32)), write_folder(tmp_path, {"layer.weight": codes}))
    assert torch.equal(model.layer.weight.dequantize(), codes.float())


@pytest.mark.parametrize("manifest", [True, False])
def test_orbit_layers_of_mixed_widths_share_a_rotation(manifest, tmp_path):
    weights = {
        n: bitroof.quantize(torch.randn(8, 64), f"orbit{n[1]}", seed=3) for n in ("w2", "w3")
    }
    tensors = {f"{name}.packed_weight_indices": w.tensors.codes for name, w in weights.items()}
    tensors |= {f"{name}.row_norms": w.tensors.scale.flatten() for name, w in weights.items()}
    config = {"quant_method": "orbitquant", "weight_bits": 2, "rotation_seed": 3}
    write_folder(tmp_path, tensors, config | {"codebook_version": 2})
    if manifest:
        text = json.dumps({"weight_bits": 2, "module_bits": {"w3": 3}})
        (tmp_path / "orbitquant_manifest.json").write_text(text)
    model = bitroof.load(linears(w2=(8, 64), w3=(8, 64)), tmp_path)
    assert all(
        torch.equal(model[n].weight.dequantize(), w.dequantize()) for n, w in weights.items()
    )
    assert torch.equal(model.w2.gather, model.w3.gather)


def test_orbit_prefers_a_stored_rotation(tmp_path):
    shutil.copytree(GOLDEN / "checkpoints/orbitquant/artifact", tmp_path, dirs_exist_ok=True)
    rotations, _ = read(tmp_path / "orbitquant_rotations.safetensors")
    signs = rotations["dim64_seed0_block64.signs"].neg_()
    written = write_folder(tmp_path / "new", rotations) / "model.safetensors"
    written.replace(tmp_path / "orbitquant_rotations.safetensors")
    model = linears(fc1=(64, 256, True), fc2=(24, 64), mod=(24, 256, True))
    assert torch.equal(bitroof.load(model, tmp_path).fc2.column_scale, signs)


def test_a_llama_gguf_gets_the_names_and_row_order_of_transformers(tmp_path):
    vector = Vector("gguf_q4_k")
    blocks, expected = vector.all["blocks"], vector.all["w_ref"]
    tensors = {f"blk.0.attn_{letter}.weight": (blocks, "Q4_K") for letter in "qkv"}
    path = write_gguf(tmp_path / "model.gguf", tensors, "llama", head_count=4, head_count_kv=2)
    attention = linears(q_proj=(16, 512), k_proj=(16, 512), v_proj=(16, 512))
    bitroof.load(attention, path, prefix="model.layers.0.self_attn")
    for name, width in (("q_proj", 4), ("k_proj", 8), ("v_proj", 1)):
        rows = [row for head in expected.split(width) for row in (*head[0::2], *head[1::2])]
        assert torch.equal(attention[name].weight.dequantize(), torch.stack(rows))
