"""Input activations, quantized activations, and sharing them among layers."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import bitroof
from bitroof import ops
from bitroof.layout import HADAMARD
from problems import CODES, VIEWS, modes_for, size, sweep
from reference import (
    ALL_FORMATS,
    BF16,
    F16,
    F32,
    FLOATS,
    FP8,
    FP8_FP8,
    INT4,
    INT8,
    QUANTIZED_FORMATS,
    W4A4,
    W8A8,
    Case,
    Format,
)
from row_reference import activate
from tracing import RECORDERS, compile_counting_graphs

INPUT_ACTS = (None, "gelu_tanh", "swiglu")
every_mode = pytest.mark.parametrize("form", QUANTIZED_FORMATS.values(), ids=QUANTIZED_FORMATS)
every_input_act = pytest.mark.parametrize("input_act", INPUT_ACTS)


def quantize(case, x):
    return bitroof.quantize_activations(x, case.w, **case.mode)


def check_quantizer(case, x):
    xq = quantize(case, x)
    case.quantized_rows(x).check(xq.codes, xq.scale, case.label("the quantizer", x))
    return xq


def with_outliers(x):
    """Some channels are a hundred times the rest, and rows differ widely in size."""
    x = x.clone()
    x[:, 5::97] *= 100
    x[1::3] /= 64
    return x


@every_input_act
@pytest.mark.parametrize("transform", [None, "convrot", "orbit", "gather", "column_scale"])
@pytest.mark.parametrize("activations", ["int8", "fp8", "orbit4"])
def test_quantizers_take_any_k(backend, activations, transform, input_act):
    form = FP8 if activations == "fp8" else W4A4
    form = replace(form, transform=transform, activations=activations, input_act=input_act)
    widths = (1, 12, 203, 576, 3072, 3420, *size(backend, [], [4304, 5120, 13824, 28672]))
    for index, k in enumerate(widths):
        case = Case(form, 1, k, backend.device)
        for m, dtype in ((3, FLOATS[index % 3]), (size(backend, 9, 300), BF16)):
            x = case.draw(m, case.columns, dtype=dtype)
            check_quantizer(case, with_outliers(x) if dtype == BF16 else x)


@pytest.mark.parametrize(
    ("rotation", "block", "k"),
    [
        *(("convrot", block, 3072) for block in (4, 16, 64, 256, 1024)),
        *(("hadamard", block, 3 * block) for block in (2, 32, 512, 2048, 4096)),
        *(("hadamard", block, block) for block in (4096, 16384, 65536)),
    ],
)
@pytest.mark.parametrize("activations", ["int8", "orbit3"])
def test_quantizers_take_every_rotation_block(backend, rotation, block, k, activations):
    form = replace(W4A4, transform="orbit" if rotation == "hadamard" else "convrot")
    case = Case(replace(form, activations=activations, rotation_block=block), 1, k, backend.device)
    check_quantizer(case, case.draw(size(backend, 3, 140), k, dtype=F16))


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_orbit_codebook(backend, bits):
    case = Case(replace(W4A4, bits=10 - bits, activations=f"orbit{bits}"), 72, 768, backend.device)
    x = with_outliers(case.draw(size(backend, 20, 150), 768, dtype=BF16))
    check_quantizer(case, x)
    case.verify(backend, x, out_dtype=F32)


@every_mode
@pytest.mark.parametrize("exponent", [-40, 70])
def test_rows_whose_squares_leave_float32(backend, form, exponent):
    case = Case(form, 16, 256, backend.device)
    x = case.draw(5, 256, dtype=BF16)
    x[1] *= 2.0**exponent
    check_quantizer(case, x)
    case.verify(backend, x)


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_ties_round_to_even(backend, activations):
    form, dtype = (FP8, torch.float8_e4m3fn) if activations == "fp8" else (INT8, torch.int8)
    levels = torch.arange(127 + (activations == "int8"), dtype=torch.uint8).view(dtype).float()
    ties = (levels[:-1] + levels[1:]) / 2
    x = torch.cat([ties, -ties, levels])[None]  # the scale is 1
    w = Case(form, 1, x.shape[1], backend.device).w
    xq = bitroof.quantize_activations(x.to(backend.device), w, activations)
    expected = (x.round() if activations == "int8" else x).to(dtype)
    assert torch.equal(xq.codes.cpu().float(), expected.float())


@pytest.mark.parametrize(("code", "bits"), CODES)
def test_every_code_type(backend, code, bits):
    n, k = size(backend, (37, 400), (300, 2320))
    for block, shift in (((1, 128), "shift"), ((1, 0), None), ((1, 0), "zero_point")):
        form = Format(code, bits, block, shift=shift)
        form = replace(form, activations=modes_for(form)[0])
        sweep(backend, form, n, k, size(backend, (3, 33), (3, 200)), (BF16,))


@pytest.mark.parametrize(
    "block", [(1, 16), (1, 32), (1, 96), (1, 256), (0, 0), (128, 128)], ids=str
)
@pytest.mark.parametrize(
    "form", [replace(INT4, activations="int8"), W8A8, FP8_FP8], ids=["int4", "int8", "fp8"]
)
def test_every_group_size(backend, form, block):
    n, k = size(backend, (133, 560), (300, 2320))
    sweep(backend, replace(form, block=block), n, k, size(backend, (1, 40), (1, 300)), (F16,))


@pytest.mark.parametrize(
    "form",
    [*QUANTIZED_FORMATS.values(), replace(W4A4, bits=2), replace(FP8_FP8, block=(128, 128))],
    ids=[*QUANTIZED_FORMATS, "w2a4", "block fp8"],
)
def test_many_tiles_and_stages(backend, form):
    shapes = size(
        backend,
        [(150, 2336, (1, 7, 17, 70))],
        [
            (1216, 7392, (1, 8, 17, 64, 100, 256, 300)),
            (1024, 4096, (2, 16, 33, 129, 1100)),
            (16390, 896, (30, 60, 125, 190, 250, 700, 2500)),  # a block takes several tiles
        ],
    )
    for n, k, rows in shapes:
        sweep(backend, form, n, k, rows, (BF16,))


@every_mode
def test_ragged_tails(backend, form):
    shapes = [(1, 1), (32, 12), (7, 576), (33, 3420), (3, 4304), (257, 130), (32, 10944)]
    for n, k in shapes + size(backend, [], [(5472, 576), (1217, 4112), (20011, 264)]):
        sweep(backend, form, n, k, (1, size(backend, 19, 150)), (F16,))


@pytest.mark.parametrize("input_act", INPUT_ACTS[1:])
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_input_activations(backend, name, input_act):
    form = replace(ALL_FORMATS[name], input_act=input_act)
    sweep(backend, form, 40, 320, (0, 1, 33))
    case = Case(form, 40, 320, backend.device)
    x = case.draw(4, case.columns, dtype=BF16)
    x[0, :4] = torch.tensor([-1e30, -200, -30, 200])  # exponentials overflow
    case.verify(backend, with_outliers(x), out_dtype=F32)


@every_mode
@pytest.mark.parametrize("view", VIEWS)
def test_a_quantized_input_of_any_shape_stands_for_x(backend, form, view):
    case = Case(replace(form, input_act="swiglu"), 48, 200, backend.device)
    x = VIEWS[view](lambda *shape: case.draw(*shape, dtype=F16), 20, 400)
    xq, bias = check_quantizer(case, x), case.draw(48, dtype=F16)
    assert (xq.shape, xq.dtype, xq.device) == ((*x.shape[:-1], 200), F16, x.device)
    results = backend.results(xq, case.w, bias)
    results["Linear"] = bitroof.Linear(case.w, bias)(xq)
    assert results["Linear"].dtype == F16
    case.check(results, x, bias)


@every_mode
def test_the_operator_takes_codes_with_any_strides(backend, form):
    case = Case(form, 48, 256, backend.device)
    x = case.draw(2, 20, 256, dtype=BF16)
    xq = quantize(case, x)
    codes = xq.codes.view(torch.uint8)
    for view in (codes.mT.contiguous().mT, nn.functional.pad(codes, (1, 2))[..., 1:-2]):
        moved = replace(
            xq, codes=view.view(xq.codes.dtype), scale=xq.scale.repeat(1, 1, 3)[..., :1]
        )
        case.check(backend.results(moved, case.w), x)


def orbit_layers(*seeds):
    return [
        bitroof.Linear(
            bitroof.quantize(torch.randn(24, 192), "orbit4", seed=seed), activations="orbit4"
        )
        for seed in seeds
    ]


def test_equal_transforms_share_an_input_wherever_their_tensors_are(device):
    q, k, v, other = (copy.deepcopy(layer).to(device) for layer in orbit_layers(0, 0, 1, 1))
    v.load_state_dict(k.state_dict())
    x = torch.randn(5, 192, device=device)
    xq = bitroof.quantize_activations(x, q.weight, "orbit4")
    doubled = replace(xq, scale=2 * xq.scale)  # shows that x is not quantized again
    for layer in (q, k, v):
        assert torch.equal(layer(doubled), 2 * layer(x))
    with pytest.raises(ValueError, match=r"must have the transform.*other values"):
        other(xq)


def test_transforms_without_a_digest(device):
    """A GPU's tensors cannot be compared without waiting for it, so x is quantized again."""
    q, k, other = (
        bitroof.Weight(layer.weight.layout.text, layer.weight.to(device, copy=True).tensors, F32)
        for layer in orbit_layers(0, 0, 1)
    )
    x = torch.randn(5, 192, device=device)
    xq = bitroof.quantize_activations(x, q, "orbit4")
    for w in (k, other) if device == "cuda" else (k,):
        assert torch.equal(bitroof.linear(xq, w), bitroof.linear(x, w, activations="orbit4"))
    if device == "cpu":
        with pytest.raises(ValueError, match="other values"):
            bitroof.linear(xq, other)


def weight(format="int8", k=64):
    return bitroof.quantize(torch.ones(8, k), format)


def quantized(format="int8", activations="int8"):
    return bitroof.quantize_activations(torch.ones(3, 64), weight(format), activations)


def run(format, activations, **options):
    return bitroof.linear(torch.ones(3, 64), weight(format), activations=activations, **options)


def with_levels(boundaries, levels, epsilon=0.0):
    arguments = torch.zeros(boundaries), torch.zeros(levels, dtype=torch.int8), epsilon
    return ops.call(
        ops.quantize_with_levels, torch.ones(3, 64), None, None, HADAMARD, 64, *arguments
    )


MISUSES = {
    'got FP8 weights: use "fp8"': lambda: run("fp8", "int8"),
    'got codebook weights: use "int8"': lambda: run("orbit4", "fp8"),
    '"orbit4" activations need codebook weights.*use "int8"': lambda: run("int4", "orbit4"),
    "activations must be .*got 'orbit1'": lambda: run("orbit4", "orbit1"),
    r"activations must be .*got \[8\]": lambda: run("int8", [8]),
    "input_act must be .*got 'gelu'": lambda: run("int8", "int8", input_act="gelu"),
    "2K = 128 features.*got 64": lambda: run("int8", "float", input_act="swiglu"),
    "scratch must hold one": lambda: run("int8", "int8", scratch_limit=0),
    'got "float"': lambda: quantized("int8", "float"),
    "need FP8 weights": lambda: quantized("int8", "fp8"),
    "x must have K = 32": lambda: bitroof.quantize_activations(
        torch.ones(64), weight(k=32), "int8"
    ),
    r"\(K = 64, no rotation\), got K = 64, convrot 64": lambda: bitroof.linear(
        quantized(), weight("int8-convrot")
    ),
    "got K = 32, no rotation": lambda: bitroof.plan(quantized(), weight(k=32)),
    "integer activations need": lambda: bitroof.linear(quantized(), weight("fp8")),
    "must be 'int8', to which x was quantized": lambda: bitroof.linear(
        quantized(), weight(), activations="fp8"
    ),
    "give it to quantize_activations": lambda: bitroof.linear(
        quantized(), weight(), input_act="gelu_tanh"
    ),
    r"x_scale must have x's leading dimensions \[3\]": lambda: bitroof.linear(
        replace(quantized(), scale=torch.ones(2, 1)), weight()
    ),
    "activations need FP8": lambda: setattr(bitroof.Linear(weight()), "activations", "fp8"),
    "levels must have 4, 8, ... or 256 values, got 6": lambda: with_levels(5, 6),
    "boundaries must have 3 values": lambda: with_levels(4, 4),
    "epsilon must not be negative": lambda: with_levels(3, 4, -1.0),
    "architecture must be .*got 'sm_61'": lambda: bitroof.testing.plan_as("sm_61").__enter__(),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_says_what_to_do(message):
    with pytest.raises(ValueError, match=message):
        MISUSES[message]()


def test_a_layer_keeps_its_mode():
    layer, x = bitroof.Linear(weight("fp8"), activations="fp8"), torch.randn(3, 64)
    assert "activations=fp8" in repr(layer)
    expected = bitroof.linear(x, layer.weight, activations="fp8")
    assert torch.equal(copy.deepcopy(layer).half().float()(x), expected)
    with pytest.raises(ValueError, match="need FP8 weights"):
        layer.weight = weight("int8")
    layer.activations = "float"
    assert torch.equal(layer(x), bitroof.linear(x, layer.weight))
    assert not torch.equal(layer(x), expected)


def test_meta_tensors_give_shapes():
    w, x = weight("orbit4").to("meta"), torch.empty(2, 3, 128, dtype=BF16, device="meta")
    xq = bitroof.quantize_activations(x, w, "orbit4", input_act="swiglu")
    y = bitroof.Linear(w, activations="orbit4")(xq)
    assert (xq.codes.shape, xq.codes.dtype) == ((2, 3, 64), torch.int8)
    assert (y.shape, y.dtype, y.is_meta) == ((2, 3, 8), BF16, True)


@every_mode
@every_input_act
@pytest.mark.parametrize("shared", [False, True], ids=["x", "quantized x"])
def test_gradients_pass_straight_through_the_quantizer(backend, form, input_act, shared):
    case = Case(replace(form, input_act=input_act), 40, 256, backend.device)
    x = torch.randn(2, 5, case.columns, device=backend.device, requires_grad=True)
    bias = torch.randn(40, device=backend.device, requires_grad=True)
    dy = torch.randn(2, 5, 40, device=backend.device)

    def forward(x):
        if shared:
            return bitroof.linear(quantize(case, x), case.w, bias)
        return bitroof.linear(x, case.w, bias, **case.mode)

    y = forward(x)
    case.check({"with a gradient": y.detach()}, x.detach(), bias.detach())
    expected = torch.autograd.grad(activate(x, input_act) @ case.dense.T + bias, (x, bias), dy)
    torch.testing.assert_close(torch.autograd.grad(y, (x, bias), dy), expected)
    torch.testing.assert_close(torch.autograd.grad(forward(x.detach()), bias, dy), expected[1:])


def test_a_changed_input_is_noticed_where_it_is_needed():
    w, x = weight(), torch.randn(3, 64)
    xq, expected = (
        bitroof.quantize_activations(x, w, "int8"),
        bitroof.linear(x, w, activations="int8"),
    )
    x.zero_()
    assert torch.equal(bitroof.linear(xq, w), expected)
    with pytest.raises(RuntimeError, match="changed in place"):
        bitroof.linear(xq, w, lora=[(torch.ones(1, 64), torch.ones(8, 1), 1)])


@every_mode
def test_autocast(backend, form):
    case = Case(replace(form, input_act="gelu_tanh"), 40, 256, backend.device)
    x = case.draw(5, 256, dtype=F32)
    before = quantize(case, x)
    with torch.inference_mode(), torch.autocast(backend.device, BF16):
        results = {
            "x": bitroof.linear(x, case.w, **case.mode),
            "quantized x": bitroof.linear(quantize(case, x.clone()), case.w),
        }
        assert bitroof.linear(before, case.w).dtype == F32
    assert {y.dtype for y in results.values()} == {BF16}
    case.check(results, x.to(BF16))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = map(copy.deepcopy, orbit_layers(0, 0, 1))

    def forward(self, x):
        xq = bitroof.quantize_activations(x, self.q.weight, "orbit4", input_act="swiglu")
        return self.q(xq) + self.k(xq) + self.out(x[..., :192])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compile_makes_one_graph_for_every_m(device, needs_gradient):
    model = Attention().to(device)
    compiled, graphs = compile_counting_graphs(model)
    for m in (2, 17, 4097):
        x = torch.randn(m, 384, device=device, requires_grad=needs_gradient)
        y, expected = compiled(x), model(x)
        assert torch.equal(y, expected)
        if needs_gradient:
            torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))
    assert len(graphs) == 1
    if not needs_gradient:
        assert graphs[0].code.count("= torch.ops.bitroof.quantize_activations") == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [name for name in RECORDERS if name != "fx"])
def test_recorded_graphs(name):
    model, x = Attention(), torch.randn(3, 384)
    with torch.no_grad():
        graph = RECORDERS[name](model, x)
    y, expected = graph(x.requires_grad_()), model(x)
    assert torch.equal(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_vmap(grad_mode):
    model, x = Attention(), torch.randn(384, 3)
    with grad_mode():
        torch.testing.assert_close(torch.vmap(model, in_dims=1)(x), model(x.T))


def test_opcheck(device):
    w, x = weight("orbit4", 200).to(device), torch.randn(2, 3, 400, device=device)
    codes, scale = ops.quantize_activations(x, *w.arguments, 4, 2)
    own = torch.tensor([-0.1, 0, 0.1], device=device), codes[0, 0, :4], 1e-10
    for operator, arguments in (
        (ops.quantize_activations, (x, *w.arguments, 4, 2)),
        (ops.quantize_with_levels, (x, None, None, HADAMARD, 16, *own)),
        (ops.plain_linear, (x[..., :200], None, *w.arguments)),
        (ops.linear, (codes, None, F16, None, *w.arguments, 0, 0, scale)),
        (
            ops.differentiable_linear,
            (x.clone().requires_grad_(), None, None, None, *w.arguments, 1, 2),
        ),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
