"""Faults that only a GPU can have: races, streams, graphs, and sizes beyond 32 bits."""

import hashlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import bitroof
from backends import Backend, embed, planned_as, take_guarded
from reference import (
    ALL_FORMATS,
    BF16,
    CONVROT,
    F16,
    F32,
    FP8_FP8,
    INT4,
    INT8,
    ORBIT3,
    QUANTIZED_FORMATS,
    W4A4,
    W8A8,
    Case,
    Format,
    assert_within,
)

pytestmark = pytest.mark.cuda
every_format = pytest.mark.parametrize("form", ALL_FORMATS.values(), ids=ALL_FORMATS)


def each_kernel(x, case):
    """A list of (name, context manager)."""
    names = Backend.native("cuda").accepting(x, case.w, **case.mode)
    assert names
    return [(name, bitroof.testing.force_kernel(name)) for name in names]


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.parametrize("m", [1, 16, 48, 64, 256])
@pytest.mark.parametrize(
    "form",
    [replace(INT4, scale_dtype=F16), *QUANTIZED_FORMATS.values()],
    ids=["int4", *QUANTIZED_FORMATS],
)
def test_asynchronous_copies_do_not_race(form, m):
    case = Case(form, 2048, 4096, "cuda")
    x = case.draw(m, 4096, dtype=F16)
    for kernel, forced in each_kernel(x, case):
        with forced:
            runs = torch.stack([bitroof.linear(x, case.w, **case.mode) for _ in range(100)])
        case.check({kernel: runs[0]}, x)
        assert (runs == runs[0]).all(), kernel


LARGE = {
    "y": (INT8, 32769, 65536, 16),
    "y of w8a8": (W8A8, 32769, 65536, 64),
    "y of fp8": (FP8_FP8, 32769, 65536, 64),
    "x": (INT8, 131073, 16, 16384),
    "rotated x": (CONVROT, 131073, 16, 16384),
    "quantized x": (W8A8, 131073, 16, 16384),
    "2^16 rows": (INT4, 65536, 16, 256),
    "convrot rows": (CONVROT, 262141, 16, 256),
    "orbit rows": (ORBIT3, 262141, 16, 256),
    **{f"{name} rows": (form, 262141, 16, 256) for name, form in QUANTIZED_FORMATS.items()},
    "2^16 tiles": (INT4, 1100001, 16, 256),
}


@pytest.mark.parametrize(("form", "m", "n", "k"), LARGE.values(), ids=LARGE)
def test_offsets_and_row_counts_do_not_overflow(form, m, n, k):
    require_memory(20)
    case = Case(form, n, k, "cuda")
    period = 61  # shares no factor with a tile or a wrapped offset
    pattern = case.draw(period, k, dtype=F16)
    x = pattern.repeat(m // period + 1, 1)[:m]
    for kernel, forced in each_kernel(x, case):
        out = embed(x.new_full((1, 1), torch.nan).expand(m, n))
        with forced:
            bitroof.linear(x, case.w, **case.mode, out=out)
        y = take_guarded(out)
        # Each element lies between the least and the greatest of those with the same inputs.
        whole = y[: m // period * period].unflatten(0, (-1, period))
        case.check({kernel: whole.amin(0), f"{kernel} ": whole.amax(0)}, pattern)
        case.check({kernel: y[-period:]}, x[-period:])
        del out, y, whole


@pytest.mark.parametrize("form", QUANTIZED_FORMATS.values(), ids=QUANTIZED_FORMATS)
def test_quantized_activations_beyond_2_to_the_31(form):
    require_memory(12)
    case, period = Case(form, 16, 16384, "cuda"), 61
    pattern = case.draw(period, 16384, dtype=BF16)
    xq = bitroof.quantize_activations(pattern.repeat(2150, 1), case.w, form.activations)
    case.quantized_rows(pattern).check(xq.codes[-period:], xq.scale[-period:])
    for part in (xq.codes.view(torch.int64), xq.scale):
        assert (part.unflatten(0, (-1, period)) == part[-period:]).all()
    for kernel, y in Backend.native("cuda").results(xq, case.w).items():
        repeats = y.unflatten(0, (-1, period))
        case.check({kernel: repeats.amin(0), f"{kernel} ": repeats.amax(0)}, pattern)


Q4_K = Format("uint", 4, (1, 32), torch.uint8, "shift", coarse=(1, 8))
REWRITTEN = {
    "q4_k": Q4_K,
    "q6_k": Format("uint", 6, (1, 16), torch.int8, "zero_point", coarse=(1, 16)),
    "blocks": Format("table", 4, (3, 64), F16, coarse=(5, 2)),
    "rotated": replace(Q4_K, transform="convrot"),
    "int8 activations": replace(Q4_K, activations="int8"),
    "rows": replace(W8A8, coarse=(7, 1)),
}


@pytest.mark.parametrize("form", REWRITTEN.values(), ids=REWRITTEN)
@pytest.mark.parametrize("limit", [None, 500_000])
def test_two_levels_of_scales_in_one_slab_or_many(form, limit):
    case = Case(form, 2333, 1280, "cuda")
    bias = case.draw(2333, dtype=F16)
    for m in (1, 16, 50, 300):
        x = case.draw(m, 1280, dtype=F16)
        assert "cuda_folded" in case.verify(Backend.native("cuda"), x, bias, scratch_limit=limit)


@pytest.mark.parametrize("form", [INT4, CONVROT, ORBIT3], ids=["int4", "convrot", "orbit3"])
@pytest.mark.parametrize("n", [0, 300, 9000], ids=["empty", "one slab", "two slabs"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_gradients_are_as_exact_as_a_dense_layers(form, n, dtype):
    case = Case(form, n, 4096, "cuda")
    x = torch.zeros(2, 19, 4096, dtype=dtype, device="cuda", requires_grad=True)
    dy = torch.randn(2, 19, n, dtype=dtype, device="cuda")
    bitroof.linear(x, case.w).backward(dy)
    typical = (dy.double().square() @ case.dense.square()).sqrt()
    assert_within(x.grad, dy.double() @ case.dense, 3 * torch.finfo(dtype).eps * typical)


def test_two_levels_of_scales_with_one_zero_point():
    case = Case(replace(REWRITTEN["q6_k"], shift=None), 2333, 1280, "cuda")
    codes, scale = case.w.tensors[:2]
    options = {"bits": 6, "shape": (2333, 1280), "group_size": 16, "coarse_block": (1, 256)}
    coarse = case.w.tensors.coarse_scale
    case.w = bitroof.Weight.affine(codes, scale, zero_point=32, coarse_scale=coarse, **options)
    shift = -32 * scale.double().repeat_interleave(16, 1) * coarse.repeat_interleave(256, 1)
    case.stored, case.magnitude = case.stored + shift, case.magnitude + shift.abs()
    for m in (1, 300):
        x = case.draw(m, 1280, dtype=F16)
        assert "cuda_folded" in case.verify(Backend.native("cuda"), x, scratch_limit=300_000)


def test_a_weight_beyond_four_gibibytes():
    require_memory(12)
    case = Case(INT8, 61, 65536, "cuda")
    codes, scale = (tensor.repeat(1075, 1) for tensor in case.w.tensors[:2])
    w = bitroof.Weight.int8(codes.view(torch.int8), scale)
    x = case.draw(40, 65536, dtype=BF16)
    for kernel, y in Backend.native("cuda").results(x, w).items():
        repeats = y.unflatten(1, (-1, 61))
        case.check({kernel: repeats.amin(1), f"{kernel} ": repeats.amax(1)}, x)


@every_format
@pytest.mark.parametrize("m", [1, 100])
def test_graph_capture_on_a_side_stream(form, m):
    case = Case(form, 384, 1024, "cuda")
    x, bias = case.draw(m, 1024, dtype=BF16), case.draw(384, dtype=BF16)
    for kernel, forced in each_kernel(x, case):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with forced, torch.cuda.stream(stream):
            graph.capture_begin()  # torch.cuda.graph would also collect garbage, slowly
            y = bitroof.linear(x, case.w, bias, **case.mode)
            graph.capture_end()
        x.copy_(case.draw(m, 1024, dtype=BF16))
        graph.replay()
        case.check({kernel: y}, x, bias)


def digest_of_captured_calls():
    """Also runs in a new process, where the capture holds the library's first call."""
    generator = torch.Generator().manual_seed(0)
    dense, inputs = (torch.randn(rows, 3584, generator=generator).half() for rows in (512, 200))
    weights = [bitroof.quantize(dense, format).to("cuda") for format in ("int4", "orbit4")]
    x = torch.zeros_like(inputs, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [bitroof.linear(x[:m], w, out_dtype=F32) for w in weights for m in (16, 200)]
        results.append(bitroof.linear(x, weights[1], activations="orbit4", out_dtype=F32))
    x.copy_(inputs)
    graph.replay()
    y = torch.cat(results).cpu()
    assert (y[:16] - inputs[:16].float() @ dense.float().T).norm() < 0.2 * y[:16].norm()
    return hashlib.sha256(y.numpy().tobytes()).hexdigest()


def test_a_new_process_can_capture_its_first_call_and_gets_the_same_bits():
    paths = [str(Path(__file__).parent), *sys.path]
    script = f"import sys; sys.path[:] = {paths!r}; import test_cuda as t; "
    script += f"t.torch.ops.bitroof.plan_as({planned_as[0]}); " if planned_as else ""
    script += "print(t.digest_of_captured_calls())"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split()[-1] == digest_of_captured_calls()


@every_format
@pytest.mark.parametrize("writer", ["a kernel just before", "another stream"])
def test_weights_are_not_read_early(form, writer):
    """Three weights cycle through two buffers with no pause, as under an offloader."""
    cases = [Case(form, 1024, 2048, "cuda", seed=seed) for seed in range(3)]
    slots = [case.w.to("cuda", copy=True) for case in cases[:2]]
    x = cases[0].draw(4, 2048, dtype=BF16)
    main = torch.cuda.current_stream()
    copier = torch.cuda.Stream() if writer == "another stream" else main
    for kernel, forced in each_kernel(x, cases[0]):
        results = []
        with forced:
            for step in range(30):
                slot, case = slots[step % 2], cases[step % 3]
                copier.wait_stream(main)
                with torch.cuda.stream(copier):
                    for target, source in zip(
                        slot.tensors[::-1], case.w.tensors[::-1], strict=True
                    ):
                        if target is not None:
                            torch.add(source, 0, out=target)
                if copier is not main:
                    main.wait_stream(copier)
                results.append(bitroof.linear(x, slot, **case.mode))
        for index, case in enumerate(cases):
            case.check({kernel: results[index]}, x)
            assert (torch.stack(results[index::3]) == results[index]).all(), kernel


@pytest.mark.parametrize(
    "form", [INT4, CONVROT, W8A8, W4A4], ids=["int4", "convrot", "w8a8", "w4a4"]
)
@pytest.mark.parametrize("m", [1, 64, 1000])
def test_a_chain_of_layers_waits_for_each_input(form, m):
    """Overlapped launches must neither read x early nor overwrite memory that is being reused."""
    case = Case(form, 2048, 2048, "cuda", size=0.013)
    x = case.draw(m, 2048, dtype=BF16)

    def chain(pause):
        y = x
        for _ in range(8):
            y = bitroof.linear(y, case.w, **case.mode)
            pause()
        return y

    for kernel, forced in each_kernel(x, case):
        with forced:
            expected = chain(torch.cuda.synchronize)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                y = chain(lambda: None)
                graph.capture_end()
        assert expected.isfinite().all()
        for _ in range(10):
            graph.replay()
            assert torch.equal(y, expected), kernel


def test_two_streams_share_a_layer():
    case = Case(INT4, 256, 1024, "cuda")
    layer = bitroof.Linear(case.w)
    inputs = [case.draw(m, 1024, dtype=F16) for m in (1, 4096)]
    streams = [torch.cuda.Stream() for _ in inputs]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()
    samples = []
    for round in range(10_000):
        for x, stream, reference in zip(inputs, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                y = layer(x)
                if round % 100 == 99:
                    samples.append((y == reference).all())
    torch.cuda.synchronize()
    assert torch.stack(samples).all()
    for x, y in zip(inputs, expected, strict=True):
        case.check({"the planner's choice": y}, x)


def test_the_tensors_device_is_used_and_the_current_one_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = Case(CONVROT, 64, 256, "cuda:1")
    x = case.draw(3, 256, dtype=F16)
    with torch.cuda.device(0):
        case.verify(Backend.native("cuda:1"), x)
        assert torch.cuda.current_device() == 0


def test_mixed_devices_are_refused():
    w = Case(INT4, 8, 128, "cuda").w
    x = torch.ones(2, 128)
    with pytest.raises(ValueError, match="x must be on the weight's device, cuda:0, got cpu"):
        bitroof.linear(x, w)
    with pytest.raises(ValueError, match="x must be on the weight's device, cpu, got cuda:0"):
        bitroof.linear(x.cuda(), w.to("cpu"))
    with pytest.raises(ValueError, match="bias must be on the weight's device"):
        bitroof.linear(x.cuda(), w, torch.ones(8))
    assert bitroof.linear(x.cuda(), w).isfinite().all()


def peak_beyond_result(function):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    result = function()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), result


@pytest.mark.parametrize(
    ("form", "limit"),
    [(CONVROT, None), (ORBIT3, 8 << 20), (W8A8, None), (W4A4, None), (FP8_FP8, 8 << 20)],
    ids=["convrot", "orbit3", "w8a8", "w4a4", "fp8"],
)
def test_scratch_stays_within_its_limit(form, limit):
    require_memory(12)
    case = Case(form, 13824, 5120, "cuda")
    x = torch.randn(75600, 5120, dtype=BF16, device="cuda")
    peak, y = peak_beyond_result(
        lambda: bitroof.linear(x, case.w, **case.mode, scratch_limit=limit)
    )
    assert peak <= (limit or 64 << 20) + (2 << 20)  # torch rounds allocations up
    case.check({"the planner's choice": y[209::210]}, x[209::210])  # some rows of every slab


def test_lora_stays_within_the_scratch_limit():
    require_memory(8)
    case = Case(replace(W8A8, input_act="swiglu"), 512, 5120, "cuda")
    x = torch.randn(75600, 10240, dtype=BF16, device="cuda")
    lora = [(x[:32, :5120] / 64, x[:512, :32] / 8, strength) for strength in (1, 0.5)]
    bitroof.linear(x[:64], case.w, **case.mode, lora=lora)  # cuBLAS keeps a workspace
    peak, y = peak_beyond_result(lambda: bitroof.linear(x, case.w, **case.mode, lora=lora))
    assert peak <= 68 << 20
    expected = bitroof.linear(x[209::210], case.w, **case.mode, lora=lora).float()
    assert ((y[209::210] - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


def test_no_mode_synchronizes_or_escapes_a_capture():
    """Nor does comparing transforms, which the moves have put in separate tensors."""
    q, k, other = (
        bitroof.quantize(torch.randn(64, 256), "orbit4", seed=seed).to("cuda") for seed in (0, 0, 1)
    )
    x = torch.zeros(40, 256, dtype=F16, device="cuda")
    lora = [(torch.randn(4, 256).cuda(), torch.randn(64, 4).cuda(), s) for s in (0.5, 0.25)]

    def run():
        xq = bitroof.quantize_activations(x, q, "orbit4", input_act="gelu_tanh")
        with pytest.raises(ValueError, match="must have the transform"):
            bitroof.linear(xq, other)
        return torch.cat([bitroof.linear(xq, q), bitroof.linear(xq, k, lora=lora)])

    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()  # cuBLAS cannot start inside a capture
        graph.capture_begin()
        y = run()
        graph.capture_end()
    torch.cuda.synchronize()
    x.normal_()
    graph.replay()
    assert torch.equal(y, run())


def test_plan_as_keeps_to_an_older_devices_kernels():
    case = Case(INT8, 1024, 1024, "cuda")
    x = case.draw(1024, 1024, dtype=F16)
    chosen = bitroof.plan(x, case.w)
    with bitroof.testing.plan_as("sm_75"):
        assert not any("wgmma" in name for name in case.verify(Backend.native("cuda"), x))
    assert bitroof.plan(x, case.w) == chosen


@pytest.mark.parametrize("format", ["int8-convrot", "int4"])
def test_quantize_makes_no_full_size_temporary(format):
    require_memory(4)
    dense = torch.randn(3840, 188160, dtype=BF16, device="cuda")
    peak, w = peak_beyond_result(lambda: bitroof.quantize(dense, format))
    assert peak <= 96 << 20
    x = dense[-1:]
    assert bitroof.linear(x, w)[0, -1].item() == pytest.approx(188160, rel=0.03)
