"""bitroof.hosts.quanto, on quanto's vectors and inside the real optimum-quanto."""

import types

import pytest
import torch

from bitroof.hosts import quanto
from hosting import assert_near, counting_products, installed, two_layers
from reference import BF16, E4M3, F16, F32
from test_golden import TOLERANCE, load

NO_WORKSPACE = torch.empty(0, dtype=torch.int32)


def awq_arguments(v):
    sizes = len(v["x"]), *v["w_ref"].shape
    return v["x"], v["packed"], v["scales"], v["shift"], *sizes, 4, 128


def marlin_arguments(v):
    return v["x"], v["packed"], v["scales"], v["shift"], NO_WORKSPACE.to(v["x"].device)


def marlin_fp8_arguments(v):
    sizes = len(v["x"]), *v["w_ref"].shape
    return v["x"], v["packed"], v["scales"], NO_WORKSPACE.to(v["x"].device), 8, *sizes


PRODUCTS = [
    ("gemm_f16i4_awq", "awq_v2", awq_arguments),
    ("gemm_f16i4_marlin", "marlin_int4", marlin_arguments),
    ("gemm_f16i4_marlin", "marlin_int4_onegroup", marlin_arguments),
    ("gemm_f16f8_marlin", "marlin_fp8_f16", marlin_fp8_arguments),
    ("gemm_f16f8_marlin", "marlin_fp8_bf16", marlin_fp8_arguments),
]


@pytest.mark.parametrize(("function", "name", "arguments"), PRODUCTS)
def test_products_on_tiles(backend, function, name, arguments):
    v, _ = load(f"quanto_{name}", backend.device)
    x, *rest = arguments(v)
    y = getattr(quanto, function)(x, *rest)
    assert y.dtype == x.dtype
    assert_near(y, v["y_ref"])
    # Upstream takes neither float32 nor, for FP8, more dimensions.
    assert_near(
        getattr(quanto, function)(x.float()[None], *rest), v["y_ref"][None], TOLERANCE[x.dtype]
    )


def test_unpack(device):
    v, _ = load("quanto_unpack", device)
    for key in (key for key in v if key.endswith(".packed")):
        assert torch.equal(quanto.unpack(v[key], int(key[1])), v[key.replace("packed", "unpacked")])


def test_pack_fp8_marlin(device):
    v, _ = load("quanto_marlin_repack", device)
    for bits in (4, 8):
        words, perm = v[f"b{bits}.words"], v[f"b{bits}.perm"]
        assert torch.equal(
            quanto.pack_fp8_marlin(words, perm[:0], 64, 128, bits), v[f"b{bits}.out"]
        )
        assert torch.equal(
            quanto.pack_fp8_marlin(words, perm, 64, 128, bits), v[f"b{bits}.out_perm"]
        )
    for name in ("f16", "bf16"):
        v, sizes = load(f"quanto_marlin_fp8_{name}", device)
        assert torch.equal(
            quanto.pack_fp8_marlin(v["gptq_words"], perm[:0], sizes["K"], sizes["N"], 8),
            v["packed"],
        )


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn", "qfloat8_e5m2", "qfloat8_e4m3fnuz"])
def test_qbytes_mm(backend, qtype):
    v, _ = load(f"quanto_{qtype}", backend.device)
    x, codes, scale = v["x"], v["weight._data"], v["weight._scale"]
    expected = x.double() @ (codes.double() * scale.double()).T
    assert_near(expected + v.get("bias", 0), v["y_ref"], 1e-2)
    for layout in (codes, codes.T.contiguous().T):
        y = quanto.qbytes_mm(x, layout, scale)
        assert y.dtype == scale.dtype
        assert_near(y, expected)


def test_qbytes_mm_takes_what_quanto_gives_it(backend):
    a = torch.randint(-128, 128, (2, 3, 70), dtype=torch.int8, device=backend.device)
    b = torch.randint(-128, 128, (9, 70), dtype=torch.int8, device=backend.device)
    for shape in ((), (9, 1), (1, 70)):
        scales = torch.rand(shape, device=backend.device) / 1000
        for x in (a, a.to(E4M3), a.half()):
            expected = x.double() @ (b * scales.double()).T
            assert_near(quanto.qbytes_mm(x, b, scales), expected)
            assert quanto.qbytes_mm(x, b, scales.double()).dtype == torch.float64


def test_wrong_operands_are_named():
    v, _ = load("quanto_awq_v2")
    x, packed, scales, shift, *sizes = awq_arguments(v)
    words = torch.zeros(8, 64, dtype=torch.int32)
    for error, message, call in [
        (
            TypeError,
            "other must be torch.int16",
            lambda: quanto.gemm_f16i4_awq(x, words, scales, shift, *sizes),
        ),
        (
            ValueError,
            "input must have 9 rows",
            lambda: quanto.gemm_f16i4_awq(x[1:], packed, scales, shift, *sizes),
        ),
        (
            ValueError,
            "scale must be 128 x 2",
            lambda: quanto.gemm_f16i4_awq(x, packed, scales[1:], shift, *sizes),
        ),
        (
            ValueError,
            r"other must be \[8, 256\]",
            lambda: quanto.gemm_f16i4_marlin(x, words, scales, shift, words),
        ),
        (
            ValueError,
            "num_bits must be 4 or 8",
            lambda: quanto.pack_fp8_marlin(words, words[0], 64, 64, 2),
        ),
        (
            ValueError,
            "perm must have 0 or 64",
            lambda: quanto.pack_fp8_marlin(words, words[0, 1:], 64, 64, 4),
        ),
        (ValueError, "bits must be 2 or 4, got 3", lambda: quanto.unpack(words.byte(), 3)),
        (
            ValueError,
            "scales must have 1 or N = 8",
            lambda: quanto.qbytes_mm(x, words.char(), x[:3, 0]),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(ValueError, match="codes must be contiguous"):
        quanto.gemm_f16i4_awq(x, packed.T.contiguous().T, scales, shift, *sizes)


@pytest.fixture
def host(monkeypatch):
    """The real quanto. Its C++ `unpack`, which it would compile, gives way to plain torch."""
    host = pytest.importorskip("optimum.quanto")

    def unpack(packed, bits):
        return torch.cat([packed // 2**shift % 2**bits for shift in range(0, 8, bits)])

    extension = host.library.extensions.cpp.ext
    monkeypatch.setattr(extension, "_lib", types.SimpleNamespace(unpack=unpack))
    return host


@pytest.mark.parametrize(("function", "name", "arguments"), PRODUCTS)
def test_install_serves_the_operators(host, device, function, name, arguments):
    v, _ = load(f"quanto_{name}", device)
    with installed(quanto):
        operator = getattr(torch.ops.quanto, function)
        assert_near(operator(*arguments(v)), v["y_ref"])
        traced = torch.compile(lambda *args: operator(*args), fullgraph=True, backend="aot_eager")
        assert_near(traced(*arguments(v)), v["y_ref"])
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("weights", "activations", "dtype", "products"),
    [
        ("qint8", None, BF16, 2),
        ("qint8", "qint8", F32, 2),
        ("qfloat8_e4m3fn", None, F16, 2),
        ("qfloat8_e5m2", None, F32, 2),
        ("qfloat8_e4m3fnuz", None, BF16, 2),
        ("qint4", None, F16, 2),
        ("qint4", None, F32, 4),
        ("qint2", None, BF16, 8),
    ],
)
def test_a_model_gives_the_same_output(host, device, weights, activations, dtype, products):
    model, x = two_layers(dtype), torch.randn(2, 12, 256).to(dtype)
    model[2].bias.data += 1  # so that a dropped bias shows
    host.quantize(model, weights=weights, activations=activations)
    with torch.no_grad(), host.Calibration():
        model(x)
    host.freeze(model)

    def run(model, x):
        x = x.clone().requires_grad_(activations is None)
        y = model(x)
        if activations:
            return y.dequantize().detach(), y.dequantize().detach()
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    expected, none = counting_products(run, model, x)
    saved = model.state_dict()
    with installed(quanto):
        # On a GPU, quanto now packs FP8 for Marlin and int4 for AWQ.
        model.to(device)
        (y, gradient), count = counting_products(run, model, x.to(device))
        state = model.to("cpu").state_dict()
    assert none == 0
    assert count >= products
    assert_near(y, expected[0], 2e-2 if activations else 2 * TOLERANCE[dtype])
    assert_near(gradient, expected[1], 0.1)  # an input of the ReLU may change its sign
    for key, tensor in saved.items():
        assert not isinstance(tensor, torch.Tensor) or torch.equal(
            state[key].float(), tensor.float()
        ), key
    assert counting_products(run, model, x)[1] == 0


def test_marlin_fp8_layers_keep_their_bias(host):
    """quanto makes this class only on a GPU, so its function gets the same tensors directly."""
    v, _ = load("quanto_marlin_fp8_f16")
    weight = types.SimpleNamespace(
        _data=types.SimpleNamespace(_data=v["packed"]), _scale=v["scales"]
    )
    context = types.SimpleNamespace(save_for_backward=lambda *tensors: None)
    bias = torch.arange(128).half()
    with installed(quanto):
        function = host.tensor.weights.marlin.fp8.qbits.MarlinF8QBytesLinearFunction
        assert_near(function.forward(context, v["x"], weight, bias), v["y_ref"] + bias)


@pytest.mark.parametrize(
    "name", ["qint2", "qint4", "qint4_nogroup", "qint4_smallgroup", "qint4_zeropoint"]
)
def test_saved_planes_are_multiplied_in_place(host, device, name):
    v, sizes = load(f"quanto_{name}", device)
    shape, qtype, planes = v["w_ref"].shape, host.qtypes[name[:5]], v["weight._data._data"]
    groups = (len(v["weight._scale"]), planes.shape[1])
    packed = host.tensor.packed.PackedTensor(planes, qtype.bits, groups, (groups[1], 1))
    factors = v["weight._scale"], v["weight._shift"]
    weight = host.WeightQBitsTensor(
        qtype, 0, sizes["group"] or None, shape, (shape[1], 1), packed, *factors
    )
    with installed(quanto):
        y, count = counting_products(torch.nn.functional.linear, v["x"], weight, v.get("bias"))
    assert count == (8 // qtype.bits if shape[0] * qtype.bits % 8 == 0 else 0)
    assert_near(y, v["y_ref"])
