"""Bytes and results from the projects that define the formats."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import bitroof
from bitroof import ops
from bitroof.codebooks import lloyd_max, surrogates
from bitroof.layout import CONVROT, HADAMARD
from reference import BF16, F16, F32, relative_error

TOLERANCE = {BF16: 1e-2, F16: 2e-3, F32: 1e-5}


def load(name, device="cpu"):
    with safe_open(Path(__file__).parent / "golden" / f"{name}.safetensors", "pt") as file:
        keys = file.keys()
        tensors = {key.removeprefix("layer."): file.get_tensor(key).to(device) for key in keys}
        numbers = {key: int(text) for key, text in file.metadata().items() if text.isdigit()}
    return tensors, numbers


def check(backend, w, vectors):
    x, reference = vectors["x"], vectors["w_ref"]
    for kernel, y in backend.results(x, w, vectors.get("bias")).items():
        assert relative_error(y, vectors["y_ref"]) <= TOLERANCE[x.dtype], kernel
    exactness = 0 if w.transform is None else 1e-6
    torch.testing.assert_close(w.dequantize(reference.dtype), reference, rtol=0, atol=exactness)


@pytest.mark.parametrize("group", [0, 16, 64, 256])
def test_int8_and_convrot(backend, group):
    vectors, _ = load(f"int8_convrot_g{group}", backend.device)
    rotation = bitroof.ConvRot(group) if group else None
    w = bitroof.Weight.int8(vectors["weight"], vectors["weight_scale"], transform=rotation)
    check(backend, w, vectors)
    if group:
        rotated = ops.transform(vectors["x"], None, None, CONVROT, group)
        torch.testing.assert_close(rotated, vectors["x_rot"])


def test_int8_with_one_scale(backend):
    vectors, _ = load("comfy_int8_scalar", backend.device)
    check(backend, bitroof.Weight.int8(vectors["weight"], vectors["weight_scale"]), vectors)


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2"])
@pytest.mark.parametrize("scale", ["scalar", "row"])
def test_scaled_fp8(backend, format, scale):
    vectors, _ = load(f"scaled_fp8_{format}_{scale}", backend.device)
    check(backend, bitroof.Weight.fp8(vectors["weight"], vectors["scale_weight"]), vectors)


def test_block_fp8(backend):
    vectors, _ = load("fp8_block128", backend.device)
    w = bitroof.Weight.fp8(vectors["weight"], vectors["weight_scale_inv"], block=(128, 128))
    check(backend, w, vectors)


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2"])
def test_fp8_tables(backend, format):
    vectors, _ = load("fp8_tables", backend.device)
    w = bitroof.Weight.fp8(vectors["bytes"][None], torch.ones(1, device=backend.device), format)
    torch.testing.assert_close(w.dequantize()[0], vectors[format], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", range(1, 9))
def test_orbit_weights(backend, bits):
    vectors, info = load(f"orbit_weight_b{bits}", backend.device)
    parts = (vectors[key] for key in ("packed_weight_indices", "row_norms", "centroids"))
    w = bitroof.Weight.codebook(*parts, bits=bits, shape=(info["N"], info["K"]))
    check(backend, w, vectors)


@pytest.mark.parametrize("bits", range(1, 7))  # the files of 7 and 8 bits use version 1 codebooks
def test_orbit_quantizer(device, bits):
    vectors, info = load(f"orbit_weight_b{bits}", device)
    held = bitroof.quantize(vectors["w_src"], f"orbit{bits}", seed=info["rotation_seed"]).tensors
    assert torch.equal(held.gather, vectors["permutation"].int())
    assert torch.equal(held.column_scale, vectors["signs"])
    assert torch.equal(held.table, vectors["centroids"])
    assert torch.equal(held.scale[:, 0], vectors["row_norms"])
    assert torch.equal(held.codes, vectors["packed_weight_indices"])


@pytest.mark.parametrize(("k", "seed", "block"), [(64, 0, 64), (512, 1, 128), (3072, 0, 1024)])
def test_orbit_rotations(backend, k, seed, block):
    vectors, _ = load("orbit_rotations", backend.device)
    permutation, signs, x, rotated = (
        vectors[f"dim{k}_seed{seed}_block{block}.{key}"]
        for key in ("permutation", "signs", "x", "rotated")
    )
    drawn = bitroof.OrbitRotation.from_seed(k, seed, block=block, device=backend.device)
    assert torch.equal(drawn.gather, permutation.int())
    assert torch.equal(drawn.column_scale, signs)
    z = ops.transform(x, drawn.gather, drawn.column_scale, HADAMARD, block)
    torch.testing.assert_close(z, rotated, rtol=0, atol=2e-6)

    identity = torch.eye(k, dtype=torch.int8, device=backend.device)
    rotation = bitroof.OrbitRotation(permutation, signs, block)
    w = bitroof.Weight.int8(identity, torch.ones(1, device=backend.device), transform=rotation)
    torch.testing.assert_close(bitroof.linear(x, w), rotated, rtol=0, atol=2e-6)


def test_orbit_codebooks():
    vectors, _ = load("orbit_codebooks")
    names = {key.split(".")[0] for key in vectors if key.startswith("v2_")}
    assert len(names) == 13
    for name in names:
        _, dim, bits = name.split("_")
        centroids, boundaries = lloyd_max(int(dim[3:]), int(bits[4:]))
        assert torch.equal(centroids, vectors[f"{name}.centroids"]), name
        # One pair of boundaries, at 6 bits, differs in the last bit.
        torch.testing.assert_close(boundaries, vectors[f"{name}.boundaries"], rtol=1.2e-7, atol=0)


@pytest.mark.parametrize("name", ["a", "b"])
def test_orbit_adaln(backend, name):
    vectors, info = load(f"orbit_adaln_{name}", backend.device)
    rows = vectors["packed_weight"].view(info["N"], -1)  # padded to whole groups
    shape = (info["N"], info["K"])
    w = bitroof.Weight.affine(
        rows, vectors["scales"], shape=shape, group_size=info["group"], zero_point=8
    )
    check(backend, w, vectors)


def test_signed_int4_with_convrot(backend):
    vectors, info = load("comfy_convrot_w4a4", backend.device)
    w = bitroof.Weight.affine(
        vectors["weight"],
        vectors["weight_scale"],
        shape=(info["N"], info["K"]),
        group_size=None,
        signed=True,
        transform=bitroof.ConvRot(256),
    )
    check(backend, w, vectors)


@pytest.mark.parametrize("name", ["b3_asym", "b4_sym", "b8_channel"])
def test_compressed_tensors(backend, name):
    vectors, info = load(f"ct_pack_{name}", backend.device)
    bits, n = info["bits"], info["N"]
    zero_point = 1 << (bits - 1)
    if "weight_zero_point" in vectors:  # each column is a bit stream
        streams = [
            sum((word & 0xFFFFFFFF) << 32 * index for index, word in enumerate(column))
            for column in vectors["weight_zero_point"].T.tolist()
        ]
        points = [
            [stream >> bits * row & (1 << bits) - 1 for stream in streams] for row in range(n)
        ]
        zero_point = torch.tensor(points, dtype=torch.uint8, device=backend.device)
    w = bitroof.Weight.affine(
        vectors["weight_packed"],
        vectors["weight_scale"],
        bits=bits,
        shape=(n, info["K"]),
        group_size=info.get("group"),
        zero_point=zero_point,
    )
    check(backend, w, vectors)


@pytest.mark.parametrize("group", [0, 16, 64, 256])
def test_w8a8(backend, group):
    vectors, _ = load(f"int8_convrot_g{group}", backend.device)
    x, bias = vectors["x"], vectors.get("bias")
    plain = bitroof.Weight.int8(vectors["weight"], vectors["weight_scale"])
    # comfy-kitchen's portable path rounds the rotated row, and its quotients, to x's dtype.
    xq = bitroof.quantize_activations(vectors.get("x_rot_comfy", x), plain, "int8")
    torch.testing.assert_close(xq.scale, vectors["x_scale"])
    assert (xq.codes.int() - vectors["x_q"]).abs().max() <= 1
    given = replace(xq, codes=vectors["x_q"], scale=vectors["x_scale"])
    for kernel, y in backend.results(given, plain, bias).items():
        assert relative_error(y, vectors["y_w8a8"]) <= TOLERANCE[x.dtype], kernel

    rotation = bitroof.ConvRot(group) if group else None
    w = bitroof.Weight.int8(vectors["weight"], vectors["weight_scale"], transform=rotation)
    for kernel, y in backend.results(x, w, bias, activations="int8").items():
        assert relative_error(y, vectors["y_ref"]) <= 5e-2, kernel


def test_block_fp8_with_fp8_activations(backend):
    vectors, _ = load("fp8_block128", backend.device)
    w = bitroof.Weight.fp8(vectors["weight"], vectors["weight_scale_inv"], block=(128, 128))
    for kernel, y in backend.results(vectors["x"], w, activations="fp8").items():
        assert relative_error(y, vectors["y_ref"]) <= 5e-2, kernel
    # DeepGEMM gives each 128 columns a scale, as rows of 128 get here.
    narrow = bitroof.Weight.fp8(vectors["weight"][:, :128], vectors["weight_scale_inv"][0, 0])
    xq = bitroof.quantize_activations(vectors["x"].unflatten(1, (-1, 128)), narrow, "fp8")
    torch.testing.assert_close(xq.scale[..., 0], vectors["x_scale"])
    steps = xq.codes.view(torch.uint8).flatten(1).int() - vectors["x_q"].view(torch.uint8)
    assert steps.abs().max() <= 1
    assert steps.count_nonzero() <= 0.01 * steps.numel()  # ties, which a reciprocal may break


def test_orbit_surrogates():
    vectors, _ = load("orbit_codebooks")
    names = [key.removesuffix(".codes") for key in vectors if key.endswith(".codes")]
    assert len(names) == 10
    for name in names:
        levels, scale = surrogates(vectors[f"{name}.centroids"])
        assert torch.equal(levels, vectors[f"{name}.codes"]), name
        assert scale == pytest.approx(vectors[f"{name}.scale"].item(), rel=1e-7), name


@pytest.mark.parametrize("name", ["k192_b6", "k384_b3", "k512_b4", "k12288_b4"])
def test_orbit_activations(backend, name):
    vectors, info = load(f"orbit_act_{name}", backend.device)
    x, boundaries, indices = vectors["x"], vectors["boundaries"], vectors["indices"].long()
    clear = (vectors["rotated_unit"][..., None] - boundaries).abs().amin(-1) > 1e-6
    clear |= (x == 0).all(1, keepdim=True)
    numbers = torch.arange(len(boundaries) + 1, dtype=torch.int8, device=backend.device)
    steps = vectors["permutation"], vectors["signs"], HADAMARD, info["block_size"]
    found, norms = ops.quantize_with_levels(x, *steps, boundaries, numbers, 1e-10)
    assert ((found - indices).abs() <= ~clear).all()
    torch.testing.assert_close(norms, x.double().norm(dim=1, keepdim=True).float())

    w = bitroof.quantize(torch.ones(1, info["K"], device=backend.device), "orbit4")
    xq = bitroof.quantize_activations(x, w, f"orbit{info['bits']}")
    levels, scale = surrogates(vectors["centroids"])
    assert torch.equal(xq.codes[clear], levels.to(backend.device)[indices][clear])
    torch.testing.assert_close(xq.scale, norms * scale)


def test_a_tie_between_orbit_levels_goes_down(backend):
    x = torch.tensor([[-1.0, 0, 1, 1, 1]], device=backend.device)  # the norm is 2
    boundaries = torch.tensor([-0.5, 0, 0.5], device=backend.device)
    levels = torch.tensor([-7, -2, 3, 9], dtype=torch.int8, device=backend.device)
    codes, norms = ops.quantize_with_levels(x, None, None, 0, 0, boundaries, levels, 0.0)
    assert (codes.tolist(), norms.tolist()) == ([[-7, -2, 3, 3, 3]], [[2]])
    codes, norms = ops.quantize_with_levels(x, None, None, 0, 0, boundaries, levels, 2.0)
    assert (codes.tolist(), norms.tolist()) == ([[-2, -2, 3, 3, 3]], [[2]])


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_w4a4(backend, dtype):
    vectors, info = load(f"orbit_w4a4_{dtype}", backend.device)
    x, packed, norms = vectors["x"], vectors["packed_weight_indices"], vectors["row_norms"]
    rotation = bitroof.OrbitRotation(vectors["permutation"], vectors["signs"])
    options = {"bits": 4, "shape": (info["N"], info["K"]), "transform": rotation}
    scale = norms.float() * vectors["weight_scale"].float()
    theirs = bitroof.Weight.codebook(packed, scale, vectors["weight_codes"], **options)
    for kernel, y in backend.results(x, theirs, vectors["bias"], activations="orbit4").items():
        assert relative_error(y, vectors["y_upstream"]) <= TOLERANCE[x.dtype], kernel
    w = bitroof.Weight.codebook(packed, norms, vectors["centroids"], **options)
    for kernel, y in backend.results(x, w, vectors["bias"], activations="orbit4").items():
        assert relative_error(y, vectors["y_layer"]) <= 2e-2, kernel
