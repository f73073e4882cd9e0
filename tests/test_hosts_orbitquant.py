"""bitroof.hosts.orbitquant, on OrbitQuant's vectors and inside the real package."""

import copy
import sys

import pytest
import torch

from bitroof.hosts import orbitquant
from hosting import assert_near, counting_products, installed
from reference import BF16, F16, F32
from test_golden import TOLERANCE, load


@pytest.mark.parametrize("bits", range(1, 9))
def test_matmul_packed_weight(backend, bits):
    v, sizes = load(f"orbit_weight_b{bits}", backend.device)
    weight = v["packed_weight_indices"], v["row_norms"], v["centroids"].cpu()
    shape = {"out_features": sizes["N"], "in_features": sizes["K"]}
    y = orbitquant.matmul_packed_weight(
        v["x"][None], *weight, bits=bits, **shape, bias=v.get("bias"), block_m=7
    )
    assert y.dtype == v["x"].dtype
    assert_near(y, v["y_ref"][None])


@pytest.mark.parametrize("name", ["a", "b"])
def test_adaln(backend, name):
    v, sizes = load(f"orbit_adaln_{name}", backend.device)
    shape = {"out_features": sizes["N"], "in_features": sizes["K"], "group_size": sizes["group"]}
    y = orbitquant.matmul_packed_adaln_int4_cpu(
        v["x"].float(), v["packed_weight"], v["scales"], **shape, bias=v["bias"]
    )
    assert y.dtype == BF16
    assert_near(y, v["y_ref"])


def test_adaln_rows_that_begin_within_a_byte(backend):
    codes, scales = torch.randint(0, 16, (4, 15), dtype=torch.uint8), torch.rand(4, 3).bfloat16()
    packed, x = codes.view(-1)[::2] | codes.view(-1)[1::2] << 4, torch.randn(2, 13).bfloat16()
    dense = ((codes.double() - 8) * scales.double().repeat_interleave(5, 1))[:, :13]
    y = orbitquant.matmul_packed_adaln_int4_cpu(
        x.to(backend.device), packed, scales, out_features=4, in_features=13, group_size=5
    )
    assert_near(y, x.double() @ dense.T)


@pytest.mark.parametrize("name", ["bf16", "f16"])
@pytest.mark.parametrize("k_major", [False, True])
def test_w4a4(backend, name, k_major):
    v, sizes = load(f"orbit_w4a4_{name}", backend.device)
    y = orbitquant.matmul_packed_w4a4_int8(
        v["packed_activations"].unflatten(0, (1, -1)),
        v["packed_weight_k_major" if k_major else "packed_weight_indices"],
        *(v[key] for key in ("token_norms", "row_norms", "activation_codes", "weight_codes")),
        activation_scale=v["activation_scale"].item(),
        weight_scale=v["weight_scale"].item(),
        out_features=sizes["N"],
        in_features=sizes["K"],
        bias=v.get("bias"),
        output_dtype=v["x"].dtype,
        tile_m=1,
        weight_k_major=k_major,
    )
    assert_near(y, v["y_ref"][None])
    torch.testing.assert_close(y[0], v["y_upstream"])


@pytest.mark.parametrize("name", ["k192_b6", "k384_b3", "k512_b4", "k4096_b4", "k12288_b4"])
def test_activation_quantizers(backend, name):
    v, sizes = load(f"orbit_act_{name}", backend.device)
    x, rotation, boundaries = v["x"], (v["permutation"], v["signs"]), v["boundaries"]
    options = {"eps": 1e-10, "inv_sqrt_block": sizes["block_size"] ** -0.5}
    unit = v["rotated_unit"]
    settled = ((unit[..., None] - boundaries).abs().amin(-1) > 1e-6) | (x == 0).all(-1, True)
    rounded = orbitquant.quantize_activations_cpu(
        x, *rotation, v["centroids"], boundaries, **options, block_size=sizes["block_size"]
    )
    torch.testing.assert_close(rounded[settled], v["x_hat_native"][settled])
    if sizes["bits"] != 4:
        return
    codes, norms = orbitquant.quantize_activations_int8(
        x[None], *rotation, boundaries, v["codes"], **options
    )
    assert torch.equal(codes[0][settled], v["int8"][settled])
    torch.testing.assert_close(norms, v["token_norms"][None])
    packed, norms = orbitquant.quantize_activations_packed_w4(
        x, *rotation, boundaries, **options, threads=1
    )
    indices = torch.stack([packed % 16, packed // 16], -1).flatten(1)
    assert torch.equal(indices[settled], v["indices"][settled])
    assert "packed_w4" not in v or (packed != v["packed_w4"]).sum() <= (~settled).sum()
    torch.testing.assert_close(norms, v["token_norms"])


@pytest.mark.parametrize("count", [2, 5, 256])
def test_any_codebook_and_any_factor_of_the_rotation(backend, count):
    x, centroids = torch.randn(2, 3, 7), torch.linspace(-1, 1, count)
    boundaries, permutation = (centroids[1:] + centroids[:-1]) / 2, torch.randperm(7)
    norms = x.norm(dim=-1, keepdim=True)
    expected = centroids[torch.bucketize(-2 * x[..., permutation] / norms, boundaries)] * norms
    rounded = orbitquant.quantize_activations_cpu(
        x.to(backend.device),
        permutation,
        -torch.ones(7),
        centroids,
        boundaries,
        eps=0.0,
        inv_sqrt_block=2.0,
        block_size=1,
    )
    torch.testing.assert_close(rounded.cpu(), expected)


def test_what_is_supported_and_what_is_refused():
    assert all(map(orbitquant.supports_device, ["cpu", "cuda", "mps"]))
    assert orbitquant.supports_cpu_activation()
    assert orbitquant.supports_cpu_adaln()
    with pytest.raises(ValueError, match="got 'tpu'"):
        orbitquant.supports_device("tpu")
    x, packed = torch.ones(2, 8), torch.zeros(16, dtype=torch.uint8)
    shape = {"bits": 4, "out_features": 4, "in_features": 8}
    with pytest.raises(ValueError, match="row_norms must have 1 or N = 4 values"):
        orbitquant.matmul_packed_weight(x, packed, torch.ones(3), torch.ones(16), **shape)
    with pytest.raises(ValueError, match="codes must hold 16 bytes"):
        orbitquant.matmul_packed_weight(x, packed[1:], torch.ones(4), torch.ones(16), **shape)
    with pytest.raises(ValueError, match="x must have an even number of features, got 7"):
        orbitquant.quantize_activations_packed_w4(x[:, 1:], x[0], x[0], x[0], inv_sqrt_block=1.0)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("ORBITQUANT_KERNELS_AUTOFETCH", "0")  # or it would download its kernels
    return pytest.importorskip("orbitquant")


class Block(torch.nn.Module):
    """OrbitQuant's two kinds of layer."""

    def __init__(self, host, dtype, **settings):
        super().__init__()
        config = host.OrbitQuantConfig(**settings)
        dense = [torch.nn.Linear(384, 96).to(dtype) for _ in range(2)]
        options = {"config": config, "module_name": "layer"}
        self.rotated = host.OrbitQuantLinear.from_linear(dense[0], **options)
        self.adaln = host.adaln.RTNInt4Linear.from_linear(dense[1], **options)

    def forward(self, x):
        return self.rotated(x), self.adaln(x.cpu())


@pytest.mark.parametrize(
    ("weight_bits", "activation_bits", "dtype"),
    [(4, 4, BF16), (2, 4, F16), (3, 3, F32), (4, 6, BF16)],
)
def test_a_model_gives_the_same_output(host, device, weight_bits, activation_bits, dtype):
    model = Block(host, dtype, weight_bits=weight_bits, activation_bits=activation_bits)
    x = torch.randn(2, 20, 384).to(dtype)
    # Without its native package OrbitQuant dequantizes, and remembers that it found none.
    expected, none = counting_products(copy.deepcopy(model), x)
    with installed(orbitquant):
        assert sys.modules["orbitquant_packed_matmul"] is orbitquant
        model.rotated.to(device).activation_kernel_backend = "cpu"  # so that no Triton is compiled
        (rotated, adaln), count = counting_products(model, x.to(device))
    assert (none, count) == (0, 2)
    assert "orbitquant_packed_matmul" not in sys.modules
    # On a GPU, 4-bit activations meet int8 surrogates of the centroids, as they do upstream.
    assert_near(rotated, expected[0], 2e-2 if device == "cuda" else max(TOLERANCE[dtype], 1e-3))
    assert_near(adaln, expected[1])


@pytest.mark.parametrize("weight_bits", [2, 4])
def test_the_layer_of_gpus_is_right_on_any_device(host, backend, weight_bits):
    layer = Block(host, BF16, weight_bits=weight_bits, activation_bits=4).rotated
    x = torch.randn(3, 384).bfloat16()
    expected = layer(x)
    assert_near(
        orbitquant._integer_layer(layer.to(backend.device), x.to(backend.device)), expected, 2e-2
    )


def test_an_imported_native_package_keeps_its_name(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbitquant_packed_matmul", pytest)
    with installed(orbitquant):
        assert host.kernels.native_packed_matmul.load_native_packed_matmul_kernel() is orbitquant
    assert sys.modules["orbitquant_packed_matmul"] is pytest
