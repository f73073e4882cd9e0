"""Kinds of fault that users of other low-bit libraries have met, on every kernel."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import bitroof
from backends import Backend
from reference import (
    ALL_FORMATS,
    BF16,
    E4M3,
    E5M2,
    EPS32,
    F16,
    F32,
    FLOATS,
    FP8,
    INT4,
    INT8,
    MAIN_FORMATS,
    QUANTIZED_FORMATS,
    Case,
    Format,
    assert_within,
)

every_format = pytest.mark.parametrize("form", ALL_FORMATS.values(), ids=ALL_FORMATS)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@every_format
def test_no_path_drops_the_bias(backend, form):
    case = Case(form, 200, 256, backend.device)
    for m, dtype in ((1, F16), (1, BF16), (65, F16), (65, F32)):
        x = torch.zeros(m, 256, dtype=dtype, device=backend.device)
        bias = torch.arange(1, 201, dtype=dtype, device=backend.device)
        for kernel, y in backend.results(x, case.w, bias, **case.mode).items():
            assert torch.equal(y, bias.expand(m, 200)), kernel


@every_format
def test_every_small_number_of_rows(backend, form):
    case = Case(form, 192, 64, backend.device)
    x = case.draw(17, 64, dtype=F16)
    for m in range(18):
        case.verify(backend, x[:m])


def test_no_output_features(backend):
    w = bitroof.quantize(torch.empty(0, 64, device=backend.device), "int4")
    assert bitroof.linear(torch.ones(3, 64, device=backend.device), w).shape == (3, 0)


@pytest.mark.parametrize("k", [64, 188160])
@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("table", [False, True], ids=["integers", "table"])
def test_integer_sums_are_exact(backend, k, m, table):
    """Every product is as large as can be, and at the greater K their sum passes 2^31."""
    codes = torch.tensor([[127], [-128]], dtype=torch.int8, device=backend.device).repeat(1, k)
    scale = torch.tensor(2.0**-10, device=backend.device)
    w = bitroof.Weight.int8(codes, scale)
    if table:
        levels = torch.arange(256, device=backend.device).to(torch.int8)
        w = bitroof.Weight.codebook(codes, scale, levels, bits=8, shape=(2, k))
    x = torch.tensor([[127], [-127]], dtype=BF16, device=backend.device).repeat(m // 2, k)
    expected = x.double() @ codes.double().T / 1024
    # The portable path sums in float32, where equal terms round the same way each time.
    roundings = k / 64 if backend.kernels == ("portable",) else 2
    for kernel, y in backend.results(x, w, activations="int8", out_dtype=F32).items():
        assert_within(y, expected, roundings * EPS32 * expected.abs(), kernel)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_table_of_int8(backend, bits, activations):
    case = Case(
        Format("table", bits, (1, 0), table_dtype=torch.int8, activations=activations),
        136,
        512,
        backend.device,
        size=1e-3,
    )
    for m, dtype in ((1, BF16), (12, F16), (200, BF16), (5, F32)):
        case.verify(backend, case.draw(m, 512, dtype=dtype))


@pytest.mark.parametrize("m", [2, 200])
def test_long_fp8_sums_are_promoted(backend, m):
    """With 13 bits, this sum would stop growing a third of the way."""
    k = 3 << 13
    codes = torch.ones(16, k, device=backend.device).to(E4M3)
    w = bitroof.Weight.fp8(codes, torch.ones((), device=backend.device))
    x = torch.full((m, k), 448, dtype=BF16, device=backend.device)
    for kernel, y in backend.results(x, w, activations="fp8", out_dtype=F32).items():
        assert (y == 448 * k).all(), kernel


@every_dtype
@pytest.mark.parametrize("k", [64, 188160])
def test_long_sums_neither_saturate_nor_wrap(backend, k, dtype):
    codes = torch.tensor([[127], [-128]], dtype=torch.int8, device=backend.device).repeat(1, k)
    w = bitroof.Weight.int8(codes, torch.tensor(2.0**-10, device=backend.device))
    x = torch.ones(2, k, dtype=dtype, device=backend.device)
    expected = codes.double().sum(1).expand(2, 2) / 1024
    for kernel, y in backend.results(x, w).items():
        assert_within(y, expected, (8 + k**0.5) * EPS32 * expected.abs(), kernel)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_the_sum_is_not_narrowed_before_its_scale(backend, m, activations):
    codes = torch.full((16, 128), 127, dtype=torch.int8, device=backend.device)
    w = bitroof.Weight.int8(codes, torch.tensor(2.0**-10, device=backend.device))
    x = torch.full((m, 128), 8, dtype=F16, device=backend.device)
    for kernel, y in backend.results(x, w, activations=activations).items():
        assert (y == 127).all(), kernel


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        ("int8", "int8"),
        ("int8-convrot", "int8"),
        ("fp8", "fp8"),
        ("int4", "int8"),
        ("orbit4", "orbit4"),
    ],
)
@pytest.mark.parametrize("quantized", [False, True], ids=["float", "quantized"])
@pytest.mark.parametrize("m", [6, 40])
def test_zero_rows_give_the_bias_and_nan_stays_in_its_row(backend, format, mode, quantized, m):
    dense = torch.randn(24, 320, dtype=BF16, device=backend.device)
    x = torch.randn(m, 320, dtype=BF16, device=backend.device)
    bias = torch.randn(24, dtype=BF16, device=backend.device)
    dense[5], x[0], x[3], x[2, 319], x[4, 7] = 0, 0, 0, torch.nan, -torch.inf
    others = [row for row in range(m) if row not in (2, 4)]
    w, activations = bitroof.quantize(dense, format), mode if quantized else "float"
    for kernel, y in backend.results(x, w, bias, activations=activations).items():
        assert torch.equal(y[[0, 3]], bias.expand(2, 24)), kernel
        assert (y[others, 5] == bias[5]).all(), kernel
        assert y[others].isfinite().all(), kernel
        assert y[2, :5].isnan().all(), kernel
        assert not y[4, :5].isfinite().any(), kernel


@every_format
@pytest.mark.parametrize("m", [4, 24])
def test_bf16_does_not_pass_through_f16(backend, form, m):
    case = Case(form, 24, 256, backend.device)
    x = 1 + case.draw(m, 256, dtype=BF16) / 8
    x[1, 77], x[2] = 66000, x[2] * 1e-12
    case.verify(backend, x)
    huge = Case(form, 24, 256, backend.device, size=1e7)
    huge.verify(backend, x)


@pytest.mark.parametrize("form", MAIN_FORMATS.values(), ids=MAIN_FORMATS)
@pytest.mark.parametrize("m", [1, 24])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_huge_inputs_do_not_overflow_before_their_scale_on_the_cpu(form, m, dtype):
    case = Case(form, 24, 256, "cpu", size=2.0**-20)
    x = case.draw(m, 256, dtype=dtype)
    x[-1] *= 2.0**120
    case.verify(Backend.native("cpu"), x)


@every_dtype
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("m", [1, 33])
@pytest.mark.parametrize("activations", ["float", "fp8"])
def test_all_fp8_codes(backend, fp8, m, dtype, activations):
    """Row n holds code n among zeros, so each output is one code's value."""
    every_code = torch.arange(256, device=backend.device)
    codes = torch.zeros(256, 128, dtype=torch.uint8, device=backend.device)
    codes[every_code, every_code % 128] = every_code.to(torch.uint8)
    expected = every_code.to(torch.uint8).view(fp8).float().expand(m, 256) * 448
    x = torch.full((m, 128), 448, dtype=dtype, device=backend.device)
    one = torch.ones((), device=backend.device)
    typed = bitroof.Weight.fp8(codes.view(fp8), one)
    untyped = bitroof.Weight.fp8(codes, one, "e4m3" if fp8 == E4M3 else "e5m2")
    assert typed.layout == untyped.layout
    for kernel, y in backend.results(x, untyped, activations=activations, out_dtype=F32).items():
        torch.testing.assert_close(
            y, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text, k=kernel: f"{k}: {text}"
        )


@pytest.mark.parametrize(
    "form",
    [
        INT8,
        FP8,
        replace(FP8, block=(128, 128)),
        replace(INT4, scale_dtype=F32),
        INT4,
        *QUANTIZED_FORMATS.values(),
    ],
    ids=["int8", "fp8", "block fp8", "int4 f32", "int4 bf16", *QUANTIZED_FORMATS],
)
@pytest.mark.parametrize("size", [4e-8, 1e6])
def test_scales_outside_the_range_of_f16(backend, form, size):
    case = Case(form, 136, 512, backend.device, size=size)
    for m in (1, 40):
        case.verify(backend, case.draw(m, 512, dtype=F16), out_dtype=F32)


@every_format
@every_dtype
def test_nothing_needs_alignment(backend, form, dtype):
    case = Case(replace(form, rows="offset"), 40, 256, backend.device)
    for m in (1, 20):
        x, bias = case.draw(m, 256, dtype=dtype), case.draw(40, dtype=dtype)
        assert x.data_ptr() % 16 != 0
        assert case.w.tensors.codes.data_ptr() % 2 != 0
        case.verify(backend, x, bias, out_offset=1)


def at_an_odd_address(tensor):
    data = bytearray(b"\0" + tensor.contiguous().view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("format", ["int4", "int8-convrot", "orbit3"])
def test_tensors_may_begin_inside_an_element(format):
    """As those that WanGP's offloader maps from its files do."""
    dense, x, bias = torch.randn(40, 256), torch.randn(3, 256).bfloat16(), torch.randn(40)
    w = bitroof.quantize(dense, format)
    expected = bitroof.linear(x, w, bias)
    parts = [None if part is None else at_an_odd_address(part) for part in w.tensors]
    odd = bitroof.Weight(w.layout.text, type(w.tensors)(*parts), w.dtype)
    assert odd.tensors.scale.data_ptr() % 2
    assert torch.equal(bitroof.linear(at_an_odd_address(x), odd, at_an_odd_address(bias)), expected)
    assert torch.equal(
        bitroof.linear(x, bitroof.quantize(at_an_odd_address(dense), format), bias), expected
    )
    with pytest.raises(ValueError, match="must be aligned"):
        bitroof.linear(x, w, out=at_an_odd_address(expected))


@every_format
def test_nothing_is_cached_by_address(backend, form):
    cases = [Case(form, 64, 256, backend.device, seed=seed) for seed in range(3)]
    w = cases[0].w.to(backend.device, copy=True)
    x = cases[0].draw(2, 256, dtype=BF16)
    for case in cases:
        for target, source in zip(w.tensors, case.w.tensors, strict=True):
            if target is not None:
                target.copy_(source)
        case.check(backend.results(x, w, **case.mode), x)


@every_format
def test_the_same_bits_on_every_run(backend, form):
    case = Case(form, 512 if backend.device == "cuda" else 64, 3584, backend.device)
    x = case.draw(16, 3584, dtype=F16)
    first = case.verify(backend, x, out_dtype=F32)
    for _ in range(12 if backend.device == "cuda" else 2):
        for kernel, y in backend.results(x, case.w, **case.mode, out_dtype=F32).items():
            assert torch.equal(y, first[kernel]), kernel


@every_format
def test_threads_and_their_streams_share_weights(device, form):
    """No other test has these K, so the threads also race to make their codebooks."""
    cases = [Case(form, 256, k, device) for k in (528, 784, 1040)]
    calls = [(case, case.draw(m, case.k, dtype=F16)) for case in cases for m in (1, 2, 17, 140)]
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(4)]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream) if stream else nullcontext():
            results = [bitroof.linear(x, case.w, **case.mode) for case, x in calls * 3]
            if stream:
                stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(work, streams)
    for (case, x), y in zip(calls, first, strict=False):
        case.check({"the planner's choice": y}, x)
    for results in others:
        assert all(map(torch.equal, results, first))


def test_a_shift_outside_the_range_of_f16_beside_an_f16_scale(backend):
    device = backend.device
    codes = torch.zeros(64, 128, dtype=torch.uint8, device=device)
    scale = torch.ones(64, 2, dtype=F16, device=device)
    shift = torch.full((64, 2), 2.0**17, device=device)
    w = bitroof.Weight.affine(codes, scale, shift, bits=4, shape=(64, 256))
    x = torch.full((20, 256), 2.0**-14, dtype=F16, device=device)
    for kernel, y in backend.results(x, w).items():
        assert (y == 2048).all(), kernel
