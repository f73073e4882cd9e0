"""The search for integer formats, and the scales of 8-bit ones."""

import pytest
import torch

import bitroof
from bitroof import quantizers
from bitroof.codebooks import lloyd_max
from bitroof.packing import pack, unpack
from reference import BF16, F16, F32


def group_errors(restored, dense, size):
    return (restored - dense.float()).unflatten(1, (-1, size)).square().sum(-1)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("bits", "size"), [(2, 16), (3, 7), (4, 32), (4, 5000), (7, 128)])
def test_the_native_search_agrees_with_the_portable_one(dtype, bits, size):
    dense = (torch.randn(24, 5 * size) + torch.linspace(-4, 4, 24)[:, None]).to(dtype)
    groups = dense.float().unflatten(1, (-1, size))
    codes, scale, shift = quantizers._fit_affine(groups, (1 << bits) - 1, dtype)
    portable = group_errors((codes * scale + shift).flatten(1), dense, size)
    w = bitroof.quantize(dense, f"int{bits}", group_size=size)
    native = group_errors(w.dequantize(F32), dense, size)
    assert float(native.sum()) == pytest.approx(float(portable.sum()), rel=0.005)
    assert (w.tensors.scale == scale[..., 0]).float().mean() > 0.6


@pytest.mark.parametrize(("bits", "most"), [(2, 0.75), (3, 0.95), (4, 1)])
def test_the_search_beats_the_plain_range(device, bits, most):
    dense = torch.randn(64, 1024, device=device)
    groups = dense.unflatten(1, (-1, 32))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / ((1 << bits) - 1)
    plain = (((groups - low) / step).round() * step + low).flatten(1)
    searched = bitroof.quantize(dense, f"int{bits}", group_size=32).dequantize()
    assert group_errors(searched, dense, 32).sum() < most * group_errors(plain, dense, 32).sum()


@pytest.mark.parametrize("format", ["int8", "fp8", "fp8-tensor"])
def test_scales_of_zeros_are_positive(device, format):
    w = bitroof.quantize(torch.zeros(3, 16, device=device), format)
    assert (w.tensors.scale > 0).all()
    assert (w.dequantize() == 0).all()


def test_fp8_tensor_has_one_scale(device):
    dense = torch.randn(600, 512, device=device)
    dense[555, 7] = -896
    w = bitroof.quantize(dense, "fp8-tensor")
    assert w.tensors.scale.tolist() == [[2.0]]
    assert torch.equal(w.dequantize(), (dense / 2).to(torch.float8_e4m3fn).float() * 2)
    with pytest.raises(ValueError, match="group_size must be None for fp8-tensor, got 32"):
        bitroof.quantize(dense, "fp8-tensor", group_size=32)


@pytest.mark.parametrize("format", ["int4", "fp8-tensor", "orbit4"])
def test_a_matrix_may_have_no_rows(device, format):
    assert bitroof.quantize(torch.empty(0, 64, device=device), format).shape == (0, 64)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_the_native_encoder_agrees_with_a_search_beside_each_boundary(bits):
    k = 1001
    boundaries = lloyd_max(k, bits)[1]
    beside = [boundaries.nextafter(torch.tensor(end)) + end * 1e-25 for end in (-2.0, 2.0)]
    values = torch.cat([boundaries, *beside, torch.randn(2 * k) / k**0.5])[: 2 * k]
    codes = quantizers._native_encoder(k, bits)(values)
    assert torch.equal(codes.long(), torch.bucketize(values, boundaries))


@pytest.mark.parametrize("bits", range(1, 9))
def test_packing_takes_any_view(bits, device):
    codes = torch.randint(1 << bits, (16, 27), dtype=torch.uint8, device=device)
    for view in (codes, codes[:1, :16], codes[:0, :16], codes[:, 3:19], codes.T, codes[:, :5]):
        packed = pack(view, bits)
        assert packed.shape == (len(view), (view.shape[1] * bits + 7) // 8)
        for row, data in zip(view.tolist(), packed.tolist(), strict=True):
            stream = sum(code << index * bits for index, code in enumerate(row))
            assert int.from_bytes(bytes(data), "little") == stream
        assert torch.equal(unpack(packed, bits, view.shape[1]), view)
