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


def test_loading_another_format_of_the_same_shape_is_refused():
    layer = make_layer("fp8")
    before = contents(layer)
    with pytest.raises(RuntimeError, match="weight must have this layer's Layout"):
        layer.load_state_dict(make_layer("fp8-e5m2").state_dict())
    assert contents(layer) == before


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


def test_torch_func_grad():
    layer, x = make_layer("orbit3"), torch.randn(192)
    gradient = torch.func.grad(lambda x: layer(x).sum())(x)
    torch.testing.assert_close(gradient, layer.weight.dequantize().sum(0))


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


def compile_counting_graphs(function):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True), graphs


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
        (ops.linear_out, (x.new_empty(2, 3, 24), x, None, None, None)),
        (ops.input_gradient, (x[..., :24],)),
    ):
        results = torch.library.opcheck(operator, (*arguments, *w.arguments))
        assert set(results.values()) == {"SUCCESS"}
