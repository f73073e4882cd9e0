"""Constructors, and the quantizers."""

import math

import pytest
import torch

import bitroof
from bitroof.codebooks import lloyd_max, make_encoder
from reference import BF16, F16, F32, relative_error

# The RMS error of the best fixed quantizers of a normal variable (Max, 1960), by bits.
LLOYD_MAX_ERROR = dict(enumerate([0.603, 0.343, 0.186, 0.0975, 0.050, 0.0254, 0.0128, 0.0064], 1))


def expected_error(format):
    if format.startswith("fp8"):
        return 0.054 if format == "fp8-e5m2" else 0.027
    return 0.009 if format.startswith("int8") else LLOYD_MAX_ERROR[int(format[-1])] * 1.1


@pytest.mark.parametrize("format", bitroof.FORMATS)
def test_quantize_is_as_accurate_as_its_bits_allow(device, format):
    for n, k, dtype in ((150, 3420, BF16), (64, 576, F16), (300, 37, F32)):
        dense = torch.randn(k, n, device=device).to(dtype).T
        before = dense.clone()
        w = bitroof.quantize(dense, format)
        assert (w.shape, w.dtype, w.device) == (dense.shape, dtype, dense.device)
        assert relative_error(w.dequantize(F32), dense) < expected_error(format)
        assert torch.equal(dense, before)
        if k > 1000:
            assert w.nbytes * 8 / dense.numel() < w.layout.bits + 0.35


@pytest.mark.parametrize("format", ["int8", "int8-convrot", "fp8", "int2", "int7", "orbit3"])
@pytest.mark.parametrize("k", [1, 2, 3, 129])
def test_quantize_takes_any_k_and_keeps_zero_rows(device, format, k):
    dense = torch.randn(9, k, device=device)
    dense[4] = 0
    restored = bitroof.quantize(dense, format).dequantize()
    assert (restored[4] == 0).all()
    assert relative_error(restored, dense) < 1.5 * expected_error(format)


@pytest.mark.parametrize("format", ["int8", "fp8", "fp8-e5m2", "int2", "int4", "int7", "orbit4"])
@pytest.mark.parametrize(("dtype", "size"), [(F16, 2e-6), (F16, 6e4), (BF16, 1e-9), (F32, 1e12)])
def test_every_row_survives_extreme_magnitudes(device, format, dtype, size):
    dense = torch.rand(8, 256, device=device) * 2 - 1
    dense[::2] *= size
    dense = dense.to(dtype).double()
    restored = bitroof.quantize(dense.to(dtype), format).dequantize(F32)
    errors = (restored - dense).norm(dim=1) / dense.norm(dim=1)
    assert errors.max() < 1.4 * expected_error(format)


@pytest.mark.parametrize("format", ["int2", "int4", "int7"])
def test_zero_is_one_of_the_levels(device, format):
    dense = torch.randn(16, 256, device=device)
    dense[:, ::7] = 0
    assert bitroof.quantize(dense, format).dequantize()[:, ::7].abs().max() < 1e-6


def test_groups_are_independent_and_the_last_may_be_short(device):
    levels = torch.arange(200, device=device) % 16
    dense = torch.stack([levels * 0.25 + 100, torch.full_like(levels, 3) * 1.0])
    dense[:, 64:128] *= -4
    w = bitroof.quantize(dense, "int4", group_size=64)
    assert w.tensors.scale.shape == (2, 4)
    torch.testing.assert_close(w.dequantize()[:, :192], dense[:, :192])
    torch.testing.assert_close(w.dequantize()[:, 192:], dense[:, 192:], rtol=0, atol=0.06)


@pytest.mark.parametrize(("dtype", "stored"), [(F16, F16), (BF16, BF16), (F32, F32)])
def test_grouped_integers_suit_the_tuned_kernels(dtype, stored):
    w = bitroof.quantize(torch.randn(4, 3420).to(dtype), "int4")
    assert (w.tensors.scale.dtype, w.tensors.shift.dtype) == (stored, stored)
    assert w.layout.group_cols == 128


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "int3"])
def test_rows_stay_aligned_when_copied(format):
    w = bitroof.quantize(torch.randn(4, 3420), format).to("cpu", copy=True)
    assert w.tensors.codes.stride(0) % 16 == 0


@pytest.mark.parametrize(("k", "block"), [(512, 256), (576, 64), (80, 16), (12, 4), (6, None)])
def test_convrot_takes_the_largest_block_that_divides_k(k, block):
    transform = bitroof.quantize(torch.randn(2, k), "int8-convrot").transform
    assert (transform and transform.block) == block


@pytest.mark.parametrize("format", ["int3", "orbit8"])
def test_quantize_ignores_the_default_dtype(format):
    dense = torch.randn(64, 136)
    torch.set_default_dtype(torch.bfloat16)
    try:
        w = bitroof.quantize(dense, format)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(w.dequantize(), bitroof.quantize(dense, format).dequantize())


@pytest.mark.parametrize("k", [1, 2, 3, 576, 188160])
@pytest.mark.parametrize("bits", range(1, 9))
def test_the_encoder_agrees_with_a_search_on_both_sides_of_each_boundary(device, k, bits):
    boundaries = lloyd_max(k, bits)[1].to(device)
    beside = [boundaries.nextafter(torch.full_like(boundaries, end)) for end in (-2, 2)]
    spread = torch.randn(20000, device=device) * 2 / k**0.5
    values = torch.cat([boundaries, *beside, spread])
    codes = make_encoder(k, bits, values.device)(values)
    assert torch.equal(codes.long(), torch.bucketize(values, boundaries))


def test_orbit_weights_share_their_rotation(device):
    first, second, other = (
        bitroof.quantize(torch.randn(n, 96, device=device), "orbit4", seed=seed).tensors
        for n, seed in ((4, 0), (8, 0), (4, 1))
    )
    assert first.gather is second.gather
    assert first.column_scale is second.column_scale
    assert not torch.equal(first.gather, other.gather)


def test_the_hadamard_block_is_capped(device):
    dense = torch.randn(2, 1 << 17, device=device)
    w = bitroof.quantize(dense, "orbit8")
    assert w.transform.block == 1 << 16
    assert relative_error(bitroof.linear(dense, w), dense @ dense.T) < 0.01


@pytest.mark.parametrize("bits", [1, 7, 8])
@pytest.mark.parametrize("k", [2, 3, 256, 188160])
def test_each_centroid_is_the_mean_of_its_cell(k, bits):
    centroids, boundaries = (table.double() for table in lloyd_max(k, bits))
    last = torch.tensor([min(1, 10 / math.sqrt(k))], dtype=torch.float64)
    edges = torch.cat([-last, boundaries, last]).asin()
    angles = edges[:-1, None] + edges.diff()[:, None] * (torch.arange(4000) + 0.5) / 4000
    density = angles.cos() ** (k - 2)
    means = (density * angles.sin()).sum(1) / density.sum(1)
    torch.testing.assert_close(centroids, means, rtol=2e-6, atol=0)
    torch.testing.assert_close(boundaries, (centroids[1:] + centroids[:-1]) / 2, rtol=1e-6, atol=0)


@pytest.mark.parametrize("carrier", [torch.uint8, torch.int8, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(-1,), (6, -1)])
def test_constructors_do_not_copy(carrier, shape):
    packed = torch.zeros(6 * 32, dtype=torch.uint8).view(carrier).view(shape)
    scale, shift = torch.ones(6), torch.zeros(6, 1)
    w = bitroof.Weight.affine(packed, scale, shift, bits=4, shape=(6, 64))
    packed.view(torch.uint8).fill_(0x33)
    scale.fill_(2)
    shift.fill_(1)
    assert (w.dequantize() == 7).all()
    assert w.nbytes == 6 * (32 + 4 + 4)


def test_a_fused_weight_can_be_sliced(backend):
    codes = torch.randint(-128, 128, (24, 96), dtype=torch.int8, device=backend.device)
    scale = torch.rand(24, device=backend.device)
    w = bitroof.Weight.int8(codes[8:16, 32:], scale[8:16])
    assert torch.equal(w.dequantize(), (codes * scale[:, None])[8:16, 32:])


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "int4", "orbit3"])
def test_meta_tensors(format):
    dense = torch.randn(8, 192)
    w, real = (bitroof.quantize(source, format) for source in (dense.to("meta"), dense))
    assert (w.layout, w.nbytes, w.device.type) == (real.layout, real.nbytes, "meta")
    assert w.dequantize().shape == (8, 192)
    assert bitroof.linear(torch.empty(5, 192, device="meta"), w).shape == (5, 8)
    with pytest.raises(ValueError, match="x must have K = 192"):
        bitroof.linear(torch.empty(5, 191, device="meta"), w)
    with pytest.raises(ValueError, match="x must be on the weight's device, meta, got cpu"):
        bitroof.linear(dense, w)


@pytest.mark.parametrize("shape", [(32,), (32, 5), (2, 32, 5)])
def test_a_weight_multiplies_from_the_left(shape):
    w, x = bitroof.quantize(torch.randn(8, 32), "int4"), torch.randn(shape)
    torch.testing.assert_close(w @ x, w.dequantize() @ x, atol=1e-4, rtol=0)
