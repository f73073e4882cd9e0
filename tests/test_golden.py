"""Bytes and results from the projects that define the formats."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import bitroof
from bitroof import ops
from bitroof.codebooks import lloyd_max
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
