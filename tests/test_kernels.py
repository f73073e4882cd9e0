"""Every kernel, on every format and on shapes that cross its tiles."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitroof
from backends import Backend, architecture, has_tuned_bf16
from problems import CODES, VIEWS, modes_for, seeded, size, sweep
from reference import (
    ALL_FORMATS,
    BF16,
    E4M3,
    E8M0,
    EPS32,
    F16,
    F32,
    FLOATS,
    FP8,
    INT4,
    INT8,
    MAIN_FORMATS,
    QUANTIZED_FORMATS,
    SCALE_DTYPES,
    Case,
    Format,
    assert_within,
)

BLOCKS = [*((1, g) for g in (16, 32, 64, 96, 128, 256, 0)), (0, 0), (128, 128), (16, 32), (0, 64)]
SHIFTS = (None, "shift", "zero_point")
TUNED = {"int4": INT4, "int8": INT8, "fp8": FP8}


@pytest.mark.parametrize(("code", "bits"), CODES)
def test_every_code_type(backend, code, bits):
    n, k = size(backend, (37, 400), (300, 2320))
    for block, shift in (((1, 128), "shift"), ((1, 0), None)):
        sweep(backend, Format(code, bits, block, shift=shift), n, k, (3, 33))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("name", TUNED)
def test_every_group_size(backend, name, block):
    n, k = size(backend, (133, 560), (300, 2320))
    sweep(backend, replace(TUNED[name], block=block), n, k, (1, 12, 40), (BF16, F16))


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
@pytest.mark.parametrize("shift", SHIFTS)
def test_every_scale_dtype(backend, scale_dtype, shift):
    n, k = size(backend, (35, 416), (139, 1184))
    for coarse in (None, (1, 8)):
        form = Format(block=(1, 32), scale_dtype=scale_dtype, shift=shift, coarse=coarse)
        sweep(backend, form, n, k, (2, 33), (F16, BF16))


@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_many_tiles_and_stages(backend, name):
    rows = size(backend, (1, 7, 17, 70), (1, 7, 8, 9, 16, 17, 33, 64, 100, 256, 300))
    for n, k in size(backend, [(150, 2336)], [(1216, 7392), (1024, 4096)]):
        sweep(backend, MAIN_FORMATS[name], n, k, rows, size(backend, FLOATS, (BF16, F16)))


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("code", ["int", "table"])
def test_every_decoder_at_every_tile_height(code, bits):
    """Enough outputs that tall tiles are worth it, and at the last M a block takes several."""
    if not has_tuned_bf16("cuda"):
        pytest.skip("this GPU has tuned kernels for only some of these cases")
    backend = Backend("cuda", tuple(set(Backend.native("cuda").kernels) - {"cuda_general"}))
    for group in (0, 128, 64, 32, 16):
        rows = (
            (1, 2, 8, 30, 60, 90, 125, 155, 190, 220, 250, 700)
            if group in (0, 128)
            else (1, 60, 250)
        )
        form = Format(code, bits, (1, group), shift="shift" if group and code == "int" else None)
        sweep(backend, form, 16390, 896, rows, (BF16, F16))


@pytest.mark.parametrize("name", TUNED)
def test_ragged_tails(backend, name):
    shapes = [(1, 1), (32, 12), (7, 576), (33, 3420), (3, 4304), (257, 130), (32, 10944)]
    for n, k in shapes + size(backend, [], [(5472, 576), (1217, 4112), (20011, 264)]):
        sweep(backend, TUNED[name], n, k, (1, 19), (BF16, F16))


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_very_long_row(backend, name):
    sweep(
        backend,
        ALL_FORMATS[name],
        size(backend, 3, 40),
        188160,
        size(backend, (2,), (2, 70)),
        (F16, F32),
    )


@pytest.mark.parametrize("bits", [1, 3, 5, 7])
def test_rows_that_do_not_start_on_a_byte(backend, bits):
    for code in ("table", "int"):
        sweep(backend, Format(code, bits, (1, 0), rows="flat"), 29, 203, (1, 20))


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_small_scratch_limit_is_kept(backend, name):
    case = Case(ALL_FORMATS[name], 40, 256, backend.device)
    x = case.draw(300, 256, dtype=BF16)
    for limit in (100_000, 1000 if case.steps or name in QUANTIZED_FORMATS else 0):
        case.verify(backend, x[: 300 if limit > 1000 else 5], scratch_limit=limit)
        least = 16 * (256 + 8 + 8 * 256) if backend.kernels == ("portable",) else 0
        assert bitroof.plan(x, case.w, **case.mode, scratch_limit=limit).scratch_bytes <= max(
            limit, least
        )


def every_table_row():
    yield from bitroof.testing.kernels("cpu")
    for name in set(bitroof.testing.kernels("cuda")) - {"portable"}:
        yield pytest.param(name, marks=pytest.mark.cuda)


CPU_FLAGS = {
    "avx2": ["avx2"],
    "avx_vnni": ["avx_vnni"],
    "avx512": ["avx512_bw"],
    "avx512_bf16": ["avx512_bf16"],
    "avx512_vnni": ["avx512_vnni", "avx512_vbmi"],
    "neon_dot": ["dot"],
}


def missing_hardware(kernel):
    if "wgmma" in kernel:
        return architecture() != 90
    name = kernel.partition("_rows_")[2] or kernel.rpartition("_")[2]
    capabilities = torch.cpu.get_capabilities()
    return not all(capabilities.get(flag) for flag in CPU_FLAGS.get(name, ()))


@pytest.mark.parametrize("kernel", sorted(every_table_row(), key=str))
def test_every_row_of_the_kernel_table_runs(kernel):
    """Other tests pass over a kernel that refuses their case; none may refuse them all."""
    if missing_hardware(kernel):
        pytest.skip(f"this machine cannot run {kernel}")
    backend = Backend(kernel.split("_")[0], (kernel,))
    served = 0
    half = BF16 if has_tuned_bf16(backend.device) else F16
    calls = [(form, half) for form in (*TUNED.values(), *QUANTIZED_FORMATS.values())]
    calls += [(replace(INT4, coarse=(1, 2)), half), (INT4, F32)]
    for (form, dtype), m in itertools.product(calls, (1, 64, 600)):
        case = Case(form, 256, 512, backend.device)
        x = case.draw(m, 512, dtype=dtype)
        if backend.accepting(x, case.w, **case.mode):
            served += len(case.verify(backend, x))
    assert served > 0


@st.composite
def formats(draw):
    code, bits = draw(st.sampled_from(CODES + 4 * [("uint", 4), ("int", 8), ("e4m3", 8)]))
    return Format(
        code,
        bits,
        draw(st.sampled_from(BLOCKS) | st.tuples(st.integers(1, 9), st.integers(1, 70))),
        draw(st.sampled_from(SCALE_DTYPES)),
        draw(st.sampled_from(SHIFTS)),
        draw(st.sampled_from([None, None, None, (1, 4), (3, 2), (1000, 1000)])),
        draw(st.sampled_from([None] * 4 + ["convrot", "orbit", "gather", "column_scale"])),
        draw(st.sampled_from(["aligned", "aligned", "tight", "flat", "offset"])),
    )


@seeded(200)
@given(form=formats(), random=st.randoms(use_true_random=True))
@pytest.mark.parametrize("quantized", [False, True], ids=["float", "quantized"])
def test_any_problem(backend, quantized, form, random):
    form = replace(
        form,
        activations=random.choice(modes_for(form)) if quantized else "float",
        input_act=random.choice([None] * 4 + ["gelu_tanh", "swiglu"]),
    )
    n = random.choice([random.randint(1, 70), random.randint(1, size(backend, 150, 700))])
    k = random.choice([random.randint(1, 300), 16 * random.randint(1, size(backend, 40, 200))])
    m = random.choice([1, random.randint(2, 17), random.randint(18, size(backend, 70, 300))])
    dtype = random.choice(FLOATS)
    case = Case(form, n, k, backend.device, seed=random.randrange(1 << 30))
    view = VIEWS[random.choice(["contiguous"] * 4 + list(VIEWS))]
    x = view(lambda *shape: case.draw(*shape, dtype=dtype), m, case.columns)
    bias = random.choice([None, case.draw(2 * n, dtype=random.choice(FLOATS))[::2]])
    case.verify(
        backend,
        x,
        bias,
        out_dtype=random.choice([None, None, *FLOATS]),
        out_offset=random.choice([0, 0, 1]),
        out_padding=random.choice([0, 0, 3, 8]),
    )


@seeded(60)
@given(form=formats(), n=st.integers(1, 40), k=st.integers(1, 300))
def test_dequantize(backend, form, n, k):
    case = Case(form, n, k, backend.device)
    bound = case.magnitude
    if case.steps:
        bound = 2 * bound.norm(dim=1, keepdim=True).expand(n, k)
    assert_within(case.w.dequantize(F32), case.dense, 4 * EPS32 * bound, str(form))


@pytest.mark.parametrize("scale_dtype", [F32, E4M3, E8M0], ids=str)
def test_slabs_that_cut_through_blocks(backend, scale_dtype):
    form = Format("int", 3, (5, 1000), scale_dtype, "zero_point", (3, 2), rows="flat")
    case = Case(form, 43, 70001, backend.device)
    assert_within(case.w.dequantize(F32), case.dense, 4 * EPS32 * case.magnitude)
    case.verify(backend, case.draw(2, 70001, dtype=F32))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_strides(backend, name, view):
    case = Case(ALL_FORMATS[name], 48, 256, backend.device)
    for m in (3, 20):
        x = VIEWS[view](lambda *shape: case.draw(*shape, dtype=F16), m, 256)
        results = case.verify(backend, x)
        y = bitroof.linear(x, case.w, **case.mode)
        assert y.is_contiguous()
        case.check({"the planner's choice": y}, x)
        assert bitroof.plan(x, case.w, **case.mode).kernel in (*results, "none")


@pytest.mark.parametrize("name", TUNED)
def test_transposed_scales_and_output(backend, name):
    case = Case(replace(TUNED[name], block=(1, 64)), 72, 512, backend.device)
    grids = {key: getattr(case.w.tensors, key) for key in ("scale", "shift")}
    columns = {key: grid.T.contiguous().T for key, grid in grids.items() if grid is not None}
    w = bitroof.Weight(case.w.layout.text, case.w.tensors._replace(**columns), BF16)
    for m in (4, 40):
        x = case.draw(m, 512, dtype=BF16)
        for kernel in backend.accepting(x, w):
            with bitroof.testing.force_kernel(kernel):
                y = bitroof.linear(x, w, out=x.new_full((72, m), torch.nan).T)
            case.check({kernel: y}, x)
