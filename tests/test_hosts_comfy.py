"""bitroof.hosts.comfy, on comfy-kitchen's vectors and inside the real package."""

import pytest
import torch
from torch.nn.functional import linear

from bitroof.hosts import comfy
from hosting import PLUGINS, assert_near, counting_products, installed, run_file
from reference import BF16, E4M3, E5M2, F32
from test_golden import load

INT8_ROUNDING = 2e-2  # comfy-kitchen rounds to x's dtype before it quantizes, which moves codes


@pytest.mark.parametrize(
    "name", [*(f"int8_convrot_g{g}" for g in (0, 16, 64, 256)), "comfy_int8_scalar"]
)
def test_int8_linear(backend, name):
    v, sizes = load(name, backend.device)
    x, group = v["x"], sizes.get("group", 0)
    y = comfy.int8_linear(
        x, v["weight"], v["weight_scale"], v.get("bias"), x.dtype, bool(group), group
    )
    assert_near(y, v["y_ref"], 5e-2)
    assert_near(y, v.get("y_w8a8", v.get("y_upstream")), 1e-5 if x.dtype == F32 else INT8_ROUNDING)


def test_convrot_w4a4(backend):
    v, _ = load("comfy_convrot_w4a4", backend.device)
    y = comfy.convrot_w4a4_linear(v["x"], v["weight"], v["weight_scale"], v["bias"])
    assert y.dtype == v["x"].dtype
    assert_near(y, v["y_ref"], 5e-2)


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2"])
def test_fp8_linear(backend, format):
    v, _ = load(f"comfy_fp8_{format}", backend.device)
    weight = v["weight"], v["weight_scale"], v.get("bias")
    assert_near(comfy.fp8_linear(v["x"], *weight), v["y_ref"])
    codes, scale = (v["x"] * 4).to(E4M3), torch.tensor(0.25, device=backend.device)
    expected = codes.double() / 4 @ v["w_ref"].double().T + v.get("bias", 0)
    assert_near(comfy.fp8_linear(codes, *weight, BF16, scale), expected)


@pytest.fixture
def host():
    host = pytest.importorskip("comfy_kitchen")
    pytest.importorskip("comfy_kitchen.tensor")
    return host


def before_and_after(device, function, *tensors):
    """comfy-kitchen's result on the CPU, and bitroof's on the device."""
    expected, none = counting_products(function, *tensors)
    with installed(comfy):
        y, count = counting_products(function, *(tensor.to(device) for tensor in tensors))
    assert (none, count) == (0, 1)
    assert y.dtype == expected.dtype
    assert counting_products(function, *tensors)[1] == 0
    return expected, y


@pytest.mark.parametrize(
    ("layout", "options", "tolerance"),
    [
        ("TensorWiseINT8Layout", {}, INT8_ROUNDING),
        ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}, INT8_ROUNDING),
        ("TensorCoreFP8Layout", {}, None),
        ("TensorCoreFP8Layout", {"dtype": E5M2}, None),
        ("TensorCoreConvRotW4A4Layout", {}, 0.2),  # the host's 4-bit activations are that coarse
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_gives_the_same_output(host, device, layout, options, tolerance, mode):
    with mode():
        w = host.tensor.QuantizedTensor.from_float(
            torch.randn(96, 512).bfloat16(), layout, **options
        )
        x, bias = torch.randn(2, 9, 512).bfloat16(), torch.randn(96).bfloat16() * 20
        for rest in ((w,), (w, bias)):
            expected, y = before_and_after(device, linear, x, *rest)
            assert_near(y, expected, tolerance)
            assert_near(
                y,
                linear(x.double(), w.dequantize().double(), *(b.double() for b in rest[1:])),
                2e-2,
            )


def test_fp8_inputs(host, device):
    quantize = host.tensor.QuantizedTensor.from_float
    x, w = (quantize(torch.randn(n, 256).bfloat16(), "TensorCoreFP8Layout") for n in (32, 64))
    expected, y = before_and_after(device, linear, x, w, torch.randn(64).bfloat16())
    assert_near(y, expected)


@pytest.mark.parametrize("input_act", ["gelu_tanh", "swiglu", "rms_norm"])
def test_input_activations_and_residuals(host, device, input_act):
    def layer(x, codes, scale, norm, residual):
        extras = {"input_act_weight": norm, "input_act_eps": 1e-6, "residual": residual}
        options = {
            "out_dtype": F32,
            "convrot": True,
            "convrot_groupsize": 64,
            "input_act": input_act,
        }
        return host.int8_linear(x, codes, scale, **options, **extras, residual_scale=residual[0])

    x = torch.randn(5, 384 if input_act == "swiglu" else 192)
    weight = torch.randint(-127, 128, (24, 192), dtype=torch.int8), torch.rand(24, 1) / 100
    expected, y = before_and_after(device, layer, x, *weight, torch.rand(192), torch.randn(5, 24))
    assert_near(y, expected, 2e-3)


def test_what_it_does_not_know_goes_to_other_backends(host):
    call = {
        "x": torch.ones(1, 16),
        "weight": torch.ones(4, 16).char(),
        "weight_scale": torch.ones(1),
    }
    with installed(comfy):
        assert host.registry.get_capable_backend("int8_linear", call) == "bitroof"
        for change in (
            {"new_option": 1},
            {"input_act": "situ"},
            {"bias": torch.ones(4, device="meta")},
        ):
            result = host.registry.validate_backend_for_call(
                "bitroof", "int8_linear", call | change
            )
            assert [result.failed_param] == list(change)
        assert (
            host.registry.get_capable_backend("int8_linear", call | {"input_act": "situ"})
            == "eager"
        )


def test_the_custom_node_installs_on_import(host):
    try:
        assert run_file(PLUGINS / "ComfyUI-bitroof" / "__init__.py").NODE_CLASS_MAPPINGS == {}
        assert host.registry.get_capable_backend("int8_linear") == "bitroof"
    finally:
        comfy.uninstall()
