"""Adapters, which are added on the unrotated input and never merged into the codes."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import bitroof
from backends import architecture, embed, take_guarded
from bitroof import ops
from problems import VIEWS, size
from reference import (
    BF16,
    CONVROT,
    EPS32,
    F16,
    F32,
    FLOATS,
    INT4,
    QUANTIZED_FORMATS,
    W4A4,
    W8A8,
    Case,
    assert_within,
)
from row_reference import activate
from tracing import compile_counting_graphs


def draw_adapters(case, strengths, dtype=F32, ranks=(4, 32, 1, 0, 7)):
    return [
        (case.draw(r, case.k, dtype=dtype) / 16, case.draw(case.n, r, dtype=dtype) / 4, strength)
        for r, strength in zip(ranks, strengths, strict=False)
    ]


def update(x, input_act, lora, transform=lambda values: values):
    a = transform(activate(x, input_act))
    return sum(
        a @ transform(s * down.double()).T @ transform(up.double()).T for down, up, s in lora
    )


def check(case, y, x, lora):
    """y is the product without adapters, which may have been rounded to y's dtype, plus theirs."""
    base = bitroof.linear(x, case.w, **case.mode, out_dtype=y.dtype).double()
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (x, y, *lora[0][:2]))
    terms = update(x, case.form.input_act, lora, torch.abs)
    expected = base + update(x, case.form.input_act, lora)
    assert_within(
        y, expected, (3 * eps + 16 * EPS32) * terms + torch.finfo(y.dtype).eps * base.abs()
    )
    if y.numel() > 100:  # that bound is the worst case, and would hide a wrong strength
        assert (y - expected).norm() <= 4 * eps * expected.norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("input_act", [None, "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("form", [CONVROT, W8A8, W4A4], ids=["convrot", "w8a8", "w4a4"])
def test_any_number_of_adapters(device, form, input_act, dtype):
    case = Case(replace(form, input_act=input_act), 40, 256, device)
    x = case.draw(37, case.columns, dtype=dtype)
    for strengths in ([0.7], [2, 2], [0.5, -1.25, 0, 3, 1], [torch.tensor(0.3, device=device), 2]):
        lora = draw_adapters(case, strengths, dtype)
        before = [tensor.clone() for adapter in lora for tensor in adapter[:2]]
        for limit in (None, 2000):  # whole, and in slabs
            check(
                case,
                bitroof.linear(x, case.w, **case.mode, lora=lora, scratch_limit=limit),
                x,
                lora,
            )
        if form.activations != "float":
            xq = bitroof.quantize_activations(x, case.w, **case.mode)
            check(case, bitroof.linear(xq, case.w, lora=lora), x, lora)
        assert all(map(torch.equal, before, (tensor for adapter in lora for tensor in adapter[:2])))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    "form", [*QUANTIZED_FORMATS.values(), INT4], ids=[*QUANTIZED_FORMATS, "int4"]
)
def test_every_kernel_adds_the_term_or_leaves_it_to_torch(backend, form, dtype):
    shapes = [(70, 136, 256), *size(backend, [], [(2100, 1032, 512), (2500, 4104, 384)])]
    for (m, n, k), ranks in zip(
        shapes * 2, [(4, 3), (32,) * 4, (32, 8), (64,), (5,), (128, 72)], strict=False
    ):
        case = Case(form, n, k, backend.device)
        x = case.draw(m, k, dtype=dtype)
        lora = draw_adapters(case, [0.5, -1, 2, 0.25], dtype, ranks)
        for kernel in backend.accepting(x, case.w, **case.mode):
            out = embed(x.new_full((m, n), torch.nan))
            with bitroof.testing.force_kernel(kernel):
                bitroof.linear(x, case.w, **case.mode, lora=lora, out=out)
                check(case, take_guarded(out), x, lora)


@pytest.mark.cuda
@pytest.mark.parametrize("form", QUANTIZED_FORMATS.values(), ids=QUANTIZED_FORMATS)
@pytest.mark.parametrize(
    ("m", "n", "k", "ranks", "dtype"),
    [
        (4608, 3072, 3072, (32,) * 4, BF16),
        (4099, 2056, 1024, (5,), F16),
        (2700, 3000, 1536, (32, 8), F16),
        (40003, 1040, 2048, (128, 72), BF16),  # x takes several slabs
    ],
    ids=str,
)
def test_hoppers_8_bit_kernel_adds_the_term_itself(monkeypatch, form, m, n, k, ranks, dtype):
    if architecture() != 90:
        pytest.skip("needs wgmma")
    fused, operator = [], ops.linear_out_with_lora
    monkeypatch.setattr(
        ops, "linear_out_with_lora", lambda *a: fused.append(operator(*a)) or fused[-1]
    )
    case = Case(form, n, k, "cuda")
    x, lora = case.draw(m, k, dtype=dtype), draw_adapters(case, [0.5, -1, 2, 0.25], dtype, ranks)
    out = embed(x.new_full((m, n), torch.nan))
    bitroof.linear(x, case.w, **case.mode, lora=lora, out=out)
    check(case, take_guarded(out), x, lora)
    assert fused == [True]


@pytest.mark.parametrize("view", VIEWS)
def test_strides_dtypes_and_out(device, view):
    case = Case(W8A8, 40, 256, device)
    x = VIEWS[view](lambda *shape: case.draw(*shape, dtype=BF16), 20, 256)
    lora = [(down.T.contiguous().T, up.half(), s) for down, up, s in draw_adapters(case, [1, 0.5])]
    for dtype in FLOATS:
        out = embed(torch.full((*x.shape[:-1], 40), torch.nan, dtype=dtype, device=device), 1, 3)
        with torch.autocast(device, F16):
            assert bitroof.linear(x, case.w, **case.mode, lora=lora, out=out) is out
        check(case, take_guarded(out), x, lora)


def test_a_bf16_input_does_not_pass_through_f16(device):
    case = Case(CONVROT, 40, 256, device, size=1e-6)
    x, lora = case.draw(20, 256, dtype=BF16) * 1e6, draw_adapters(case, [1e-5], BF16)
    check(case, bitroof.linear(x, case.w, lora=lora, out_dtype=F16), x, lora)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_an_update_under_half_a_step_is_kept_and_can_be_removed(device, activations):
    w = bitroof.quantize(torch.randn(64, 256, device=device), "int8-convrot")
    x, down, up = (torch.randn(shape, device=device) for shape in ((9, 256), (4, 256), (64, 4)))
    strength = (0.05 * w.tensors.scale.min() / (up @ down).abs().max()).item()
    before = bitroof.linear(x, w, activations=activations)
    y = bitroof.linear(x, w, activations=activations, lora=[(down, up, strength)])
    torch.testing.assert_close(y - before, strength * x @ down.T @ up.T, rtol=0, atol=1e-5)
    assert (y - before).abs().max() > 1e-3
    for lora in ((), [], None, [(down, up, 0)]):
        assert torch.equal(bitroof.linear(x, w, activations=activations, lora=lora), before)


def test_all_adapters_share_two_products():
    case = Case(W8A8, 40, 256, "cpu")
    x, lora = case.draw(20, 256, dtype=F32), draw_adapters(case, [1, 2, 3, 4, 5])
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        bitroof.linear(x, case.w, **case.mode, lora=lora)
    assert [e.name for e in recording.events() if "mm" in e.name] == ["aten::addmm_"] * 2


@pytest.mark.parametrize("shared", [False, True], ids=["x", "quantized x"])
@pytest.mark.parametrize("learning", [slice(None), slice(1), slice(1, 2), slice(2, None)], ids=str)
def test_gradients(device, learning, shared):
    case = Case(replace(W8A8, input_act="swiglu"), 40, 256, device)
    x, bias = torch.randn(2, 5, 512, device=device), torch.randn(40, device=device)
    lora = draw_adapters(case, [0.5, torch.tensor(2.0, device=device)])
    leaves = [leaf.requires_grad_() for leaf in (x, bias, *lora[0][:2], *lora[1])[learning]]
    if shared:
        xq = bitroof.quantize_activations(x, case.w, **case.mode)
        y = bitroof.linear(xq, case.w, bias, lora=lora)
    else:
        y = bitroof.linear(x, case.w, bias, **case.mode, lora=lora)
    check(case, (y - bias).detach(), x.detach(), lora)
    dense = activate(x, "swiglu") @ case.dense.T + bias + update(x, "swiglu", lora)
    dy = torch.randn_like(y)
    found, expected = (torch.autograd.grad(z, leaves, dy) for z in (y, dense))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def test_training_under_autocast(device):
    case = Case(W8A8, 40, 256, device)
    x, lora = case.draw(20, 256, dtype=F32), draw_adapters(case, [0.5])
    up = lora[0][1].requires_grad_()
    with torch.autocast(device, BF16):
        y = bitroof.linear(x, case.w, **case.mode, lora=lora)
    assert y.dtype == BF16
    check(case, y.detach(), x.to(BF16), lora)
    found, expected = (torch.autograd.grad(z.sum(), up)[0] for z in (y, update(x, None, lora)))
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compile_makes_one_graph_for_every_m(device, needs_gradient):
    case = Case(replace(W8A8, input_act="gelu_tanh"), 40, 256, device)
    w, lora = case.w.to(device, copy=True), draw_adapters(case, [0.5, 2])
    lora[0][0].requires_grad_(needs_gradient)
    compiled, graphs = compile_counting_graphs(
        lambda x: bitroof.linear(x, w, **case.mode, lora=lora)
    )
    for m in (2, 17, 4097):
        x = torch.randn(m, 256, device=device)
        y = compiled(x)
        assert y.requires_grad == needs_gradient
        check(case, y.detach(), x, lora)
    assert len(graphs) == 1


DOWN, UP = torch.ones(2, 64), torch.ones(8, 2)


@pytest.mark.parametrize(
    ("error", "message", "lora"),
    [
        (TypeError, "lora must be a list", DOWN),
        (TypeError, r"lora\[0\] must be \(down, up, strength\), got Tensor", (DOWN, UP, 1.0)),
        (TypeError, r"lora\[1\] must be .*got 2 items", [(DOWN, UP, 1), (DOWN, UP)]),
        (TypeError, "up must be a tensor, got NoneType", [(DOWN, None, 1)]),
        (TypeError, "down must be float32.*got torch.float64", [(DOWN.double(), UP, 1)]),
        (TypeError, "strength must be a number, got '1'", [(DOWN, UP, "1")]),
        (
            ValueError,
            r"down \[r, 64\] and up \[8, r\], got \[8, 2\] and \[2, 64\]",
            [(UP, DOWN, 1)],
        ),
        (ValueError, r"got \[2, 64\] and \[8, 1\]", [(DOWN, UP[:, :1], 1)]),
        (ValueError, "up must be on the weight's device", [(DOWN, UP.to("meta"), 1)]),
        (ValueError, "strength must be finite, got nan", [(DOWN, UP, torch.nan)]),
        (ValueError, "strength must be a number, or a 0-D tensor", [(DOWN, UP, torch.ones(2))]),
        (ValueError, "out cannot carry a gradient", [(DOWN.clone().requires_grad_(), UP, 1)]),
    ],
)
def test_bad_adapters_are_refused_before_anything_is_written(error, message, lora):
    w, out = bitroof.quantize(torch.ones(8, 64), "int8"), torch.zeros(3, 8)
    with pytest.raises(error, match=message):
        bitroof.linear(torch.ones(3, 64), w, lora=lora, out=out)
    assert not out.any()
