"""bitroof.Linear under everything that model code does to a module."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import bitroof
from bitroof import ops
from reference import BF16, F16, F32, MAIN_FORMATS, Case, relative_error
from tracing import RECORDERS, compile_counting_graphs

every_format = pytest.mark.parametrize("format", ["int8-convrot", "fp8", "int4", "orbit3"])


def make_layer(format, device="cpu", dtype=F32, **options):
    dense = nn.Linear(192, 24, device=device, dtype=dtype)
    return bitroof.Linear(bitroof.quantize(dense.weight, format, **options), dense.bias)


def contents(layer):
    return [
        (tensor.dtype, tensor.flatten().view(torch.uint8).tolist())
        for tensor in layer.weight.tensors
        if tensor is not None
    ]


@every_format
def test_casts_and_moves_leave_the_weight_untouched(device, format):
    layer = make_layer(format)
    before, x = contents(layer), torch.randn(3, 192)
    expected = layer(x)
    for convert, dtype in (
        (lambda: layer.half(), F16),
        (lambda: layer.to(device, BF16), BF16),
        (lambda: layer.type(F16), F16),
        (lambda: layer.double(), torch.float64),
        (lambda: layer.float().to(device), F32),
    ):
        convert()
        assert contents(layer) == before
        assert layer.weight.dtype == layer.bias.dtype == dtype
        assert layer.weight.device == layer.bias.device
    assert (layer.weight.shape, layer.in_features, layer.out_features) == ((24, 192), 192, 24)
    torch.testing.assert_close(layer(x.to(device)).cpu(), expected, rtol=0, atol=1e-3)
    assert contents(layer.cpu()) == before


@every_format
def test_copies_and_round_trips(device, format):
    model = nn.ModuleList(make_layer(format, device) for _ in range(2))
    x = torch.randn(3, 192, device=device)
    expected, before = model[1](x), contents(model[1])

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    used = nn.ModuleList(make_layer(format, device, BF16).float() for _ in range(2))
    used[1](x)
    used.load_state_dict(state)
    empty = nn.ModuleList(make_layer(format, "meta") for _ in range(2)).to_empty(device=device)
    empty.load_state_dict(state)
    assigned = nn.ModuleList(make_layer(format, "meta") for _ in range(2))
    assigned.load_state_dict(state, assign=True)

    restored = (torch.load(file, weights_only=False), used, empty, assigned.to(device))
    for other in (copy.deepcopy(model), *restored):
        assert contents(other[1]) == before
        assert torch.equal(other[1](x), expected)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("_extra_state", lambda t: t + 1, "the format must be this layer's Layout"),
        ("codes", lambda t: t.half(), "codes must be uint8 or int8"),
        ("scale", lambda t: t / 0, "scale must be finite"),
        ("scale", lambda t: t[1:], r"scale must have shape \[24, 1\]"),
        ("gather", lambda t: t // 2, "gather must be a permutation"),
        ("shift", lambda _: torch.ones(24, 1), "shift must be absent"),
    ],
)
def test_a_bad_state_dict_leaves_the_layer_unchanged(name, spoil, message):
    layer, state = make_layer("orbit4"), make_layer("orbit4", seed=1).state_dict()
    before = contents(layer)
    state[name] = spoil(state.get(name))
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert contents(layer) == before


def test_dense_and_quantized_state_dicts_do_not_pass_for_each_other():
    dense, layer = nn.Linear(192, 24), make_layer("int8")
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        dense.load_state_dict(state, strict=False)
    assert layer.load_state_dict(dense.state_dict(), strict=False).unexpected_keys == ["weight"]
    assert layer.load_state_dict(state) == ([], [])
    assert "weight" in state


def test_loading_into_a_broadcast_scale():
    source = make_layer("int8")
    w = bitroof.Weight.int8(torch.zeros(24, 192, dtype=torch.int8), torch.ones(1).expand(24))
    layer = bitroof.Linear(w, torch.zeros(24))
    layer.load_state_dict(source.state_dict())
    assert contents(layer) == contents(source)


def test_loading_in_inference_mode_still_allows_gradients():
    layer, source = make_layer("orbit4"), make_layer("orbit4", seed=1)
    with torch.inference_mode():
        layer.load_state_dict(source.state_dict())
    x = torch.randn(192, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, source.weight.dequantize().sum(0))


def test_a_dense_weight_cannot_be_assigned():
    with pytest.raises(TypeError, match=r"must be a bitroof\.Weight.*got Parameter"):
        make_layer("int8").weight = nn.Parameter(torch.ones(24, 192))


def test_loading_one_layer_leaves_a_shared_rotation_alone():
    layer, neighbour, source = (make_layer("orbit4", seed=seed) for seed in (0, 0, 1))
    before = contents(neighbour)
    layer.load_state_dict(source.state_dict())
    assert contents(layer) == contents(source)
    assert contents(neighbour) == before


@every_format
def test_swapped_buffers_are_used(device, format):
    layer, other = make_layer(format, device), make_layer(format, device, seed=1)
    x = torch.randn(3, 192, device=device)
    original, y = copy.deepcopy(layer), layer(x)
    state = dict(other.named_buffers()) | dict(other.named_parameters())
    assert torch.equal(torch.func.functional_call(layer, state, (x,)), other(x))
    for name, tensor in state.items():
        setattr(layer, name, tensor)
    assert torch.equal(layer(x), other(x))
    layer.weight, layer.bias = original.weight, original.bias
    assert torch.equal(layer(x), y)


def test_a_plain_bias_is_a_buffer_and_functional_linear_works():
    w, bias, x = make_layer("int8").weight, torch.randn(24), torch.randn(2, 192)
    layer = bitroof.Linear(w, bias)
    assert list(layer.parameters()) == []
    assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, bias=layer.bias))
    torch.testing.assert_close(layer(x), bitroof.Linear(w)(x) + bias)
    assert "int8, scale per 1x192" in repr(layer)


@pytest.mark.parametrize("form", MAIN_FORMATS.values(), ids=MAIN_FORMATS)
@pytest.mark.parametrize("shape", [(256,), (2, 5, 256), (0, 256)], ids=str)
def test_gradients(backend, form, shape):
    case = Case(form, 40, 256, backend.device)
    x = torch.randn(shape, device=backend.device, requires_grad=True)
    bias = torch.randn(40, device=backend.device, requires_grad=True)
    dy = torch.randn(*shape[:-1], 40, device=backend.device)
    dx, dbias = torch.autograd.grad(bitroof.linear(x, case.w, bias), (x, bias), dy)
    torch.testing.assert_close(dx, (dy.double() @ case.dense).float())
    torch.testing.assert_close(dbias, dy.view(-1, 40).sum(0))
    (only_bias,) = torch.autograd.grad(bitroof.linear(x.detach(), case.w, bias), bias, dy)
    assert torch.equal(only_bias, dbias)


def test_gradients_over_several_slabs(device):
    case = Case(MAIN_FORMATS["int4"], 20, 1 << 18, device)
    x = torch.zeros(19, 1 << 18, device=device, requires_grad=True)
    dy = torch.randn(19, 20, device=device)
    bitroof.linear(x, case.w).backward(dy)
    torch.testing.assert_close(x.grad, (dy.double() @ case.dense).float())


@every_format
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_under_autocast_and_checkpointing(backend, format, reentrant):
    layer = make_layer(format, backend.device)
    x = torch.randn(5, 192, device=backend.device, requires_grad=True)
    with torch.autocast(backend.device, BF16):
        y = checkpoint(layer, x, use_reentrant=reentrant)
    dy = torch.randn_like(y)
    y.backward(dy)
    assert (y.dtype, x.grad.dtype, layer.bias.grad.dtype) == (BF16, F32, F32)
    assert relative_error(x.grad, dy.float() @ layer.weight.dequantize()) < 4e-3
    torch.testing.assert_close(layer.bias.grad, dy.float().sum(0))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_autocast_rounds_x_and_not_the_scales(backend, dtype):
    layer, x = make_layer("int8", backend.device), torch.randn(5, 192, device=backend.device)
    with torch.no_grad(), torch.autocast(backend.device, dtype):
        y = layer(x)
        with pytest.raises(ValueError, match="x must have K"):
            layer(x[:, 1:])
        assert torch.is_autocast_enabled(backend.device)
    assert y.dtype == dtype
    assert torch.equal(y, layer(x.to(dtype)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_a_graph_recorded_without_gradients_still_carries_them(record):
    model, x = nn.Sequential(make_layer("orbit3")), torch.randn(3, 192)
    with torch.no_grad():
        graph = record(model, x)
    y = graph(x.requires_grad_())
    assert torch.equal(y, model(x))
    gradients = torch.autograd.grad(y.sum(), (x, *graph.parameters()))
    expected = model[0].weight.dequantize().sum(0).expand(3, 192), torch.full((24,), 3.0)
    torch.testing.assert_close(gradients, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bias_learns", [False, True])
def test_vmap_carries_gradients(bias_learns):
    layer = make_layer("orbit3").requires_grad_(bias_learns)
    x, dense = torch.randn(192, 3, requires_grad=True), layer.weight.dequantize()
    y = torch.vmap(layer, in_dims=1)(x)
    torch.testing.assert_close(y, layer(x.T))
    expected = dense.sum(0).expand(3, 192)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].T, expected)
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda x: layer(x).sum()))(x.T), expected)
    torch.testing.assert_close(torch.func.grad(lambda x: torch.vmap(layer)(x).sum())(x.T), expected)
    torch.testing.assert_close(torch.func.jacrev(layer)(x[:, 0]), dense)


def test_vmap_over_an_ensemble():
    layers, x = [make_layer("int4") for _ in range(3)], torch.randn(2, 192)
    state = torch.func.stack_module_state(layers)
    y = torch.vmap(lambda *state: torch.func.functional_call(layers[0], state, (x,)))(*state)
    assert torch.equal(y, torch.stack([layer(x) for layer in layers]))


def test_a_scale_that_asks_for_a_gradient_is_refused():
    layer = make_layer("int8")
    layer.scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="w is frozen"):
        layer(torch.randn(192)).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_derivatives_that_are_not_supported_are_not_silently_zero():
    layer, x = make_layer("int8").requires_grad_(False), torch.randn(2, 192)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(forward_ad.make_dual(x, x))
    x.requires_grad_()
    (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()


def test_writing_to_out_is_seen_by_autograd():
    w, out = make_layer("int8").weight, torch.ones(2, 24)
    product = out * torch.ones(24, requires_grad=True)
    bitroof.linear(torch.randn(2, 192), w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compile_makes_one_graph_for_every_m(device, needs_gradient):
    layer = make_layer("orbit3", device).requires_grad_(needs_gradient)
    compiled, graphs = compile_counting_graphs(layer)
    for m in (2, 17, 4097):
        x = torch.randn(m, 192, device=device, requires_grad=needs_gradient)
        y, expected = compiled(x), layer(x)
        assert torch.equal(y, expected)
        if needs_gradient:
            gradients = (torch.autograd.grad(out.sum(), (x, layer.bias)) for out in (y, expected))
            torch.testing.assert_close(*gradients)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.*batching rule", "ignore:.*lru_cache")
def test_compiled_vmap_carries_gradients():
    layer, x = make_layer("int8").requires_grad_(False), torch.randn(3, 192, requires_grad=True)
    torch.compile(torch.vmap(layer), backend="aot_eager", fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.dequantize().sum(0).expand(3, 192))


def test_compile_with_out_autocast_and_weight_attributes():
    layer, x = make_layer("int4").requires_grad_(False), torch.randn(3, 192)
    w = layer.weight

    def function(x, out):
        bitroof.linear(x.to(layer.weight.dtype), w, out=out)
        with torch.autocast("cpu", BF16):
            return layer(x)

    out, expected_out = torch.empty(2, 3, 24).unbind()
    compiled, _ = compile_counting_graphs(function)
    assert torch.equal(compiled(x, out), function(x, expected_out))
    assert torch.equal(out, expected_out)


def test_opcheck(device):
    w, x = make_layer("orbit3", device).weight, torch.randn(2, 3, 192, device=device)
    for operator, arguments in (
        (ops.linear, (x, None, F16, None)),
        (ops.differentiable_linear, (x.clone().requires_grad_(), None, None, None)),
        (ops.linear_out, (x.new_empty(2, 3, 24), x, None, None, None)),
        (ops.input_gradient, (x[..., :24],)),
    ):
        results = torch.library.opcheck(operator, (*arguments, *w.arguments))
        assert set(results.values()) == {"SUCCESS"}
