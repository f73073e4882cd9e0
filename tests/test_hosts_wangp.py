"""bitroof.hosts.wangp and its native library, and how every host's install() reports trouble."""

import ctypes
import subprocess
import sys
import types

import pytest
import torch

from backends import embed, take_guarded
from bitroof import hosts
from bitroof.hosts import wangp
from hosting import PLUGINS, assert_near, counting_products, installed, run_file
from reference import BF16, E4M3, F16, F32, rotate
from test_golden import TOLERANCE, load


@pytest.mark.parametrize("group", [0, 16, 64, 256])
def test_linear(backend, group):
    v, _ = load(f"int8_convrot_g{group}", backend.device)
    weight = v["weight"], v["weight_scale"].flatten(), v.get("bias")
    y = wangp.linear(v["x"], *weight, group)
    assert y.dtype == v["x"].dtype
    assert_near(y, v["y_ref"])
    assert_near(y, v["y_w8a16"])
    assert wangp.linear(v["x"][:0], *weight, group=group).shape == (0, len(v["weight"]))


@pytest.mark.parametrize("name", ["e4m3fn_scalar", "e4m3fn_row", "e5m2_scalar", "e5m2_row"])
def test_fp8_linear(backend, name):
    v, _ = load(f"scaled_fp8_{name}", backend.device)
    x, codes = v["x"], v["weight"]
    wide = torch.stack([codes.view(torch.uint8)] * 2, -1).view(codes.dtype)
    for weight in (codes, codes.T.contiguous().T, wide[..., 0]):
        out = embed(x.new_empty(v["y_ref"].shape), padding=5)
        assert wangp.fp8_linear(x, weight, v["scale_weight"], v.get("bias"), out) is out
        assert_near(take_guarded(out), v["y_ref"])


def test_it_compiles_to_one_graph(device):
    v, _ = load("int8_convrot_g64", device)
    compiled = torch.compile(wangp.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2, 5):
        y = compiled(v["x"][:rows], v["weight"], v["weight_scale"], v["bias"], 64)
        assert_near(y, v["y_ref"][:rows])


def test_wrong_operands_are_named():
    x, codes, scale = torch.ones(2, 48), torch.ones(4, 48, dtype=torch.int8), torch.ones(4)
    for error, message, arguments in [
        (TypeError, "weight must be torch.int8, got torch.float32", (x, x, scale)),
        (ValueError, r"scale must have 1 or N = 4 values, got shape \[3\]", (x, codes, scale[1:])),
        (ValueError, "x must have K = 48", (x[:, 1:], codes, scale)),
        (ValueError, "bias must have 4 values", (x, codes, scale, x[0])),
        (ValueError, "must divide K = 48, got 64", (x, codes, scale, None, 64)),
    ]:
        with pytest.raises(error, match=message):
            wangp.linear(*arguments)


def open_library(path):
    """With the argument types that WanGP's loader declares."""
    library = ctypes.CDLL(str(path))
    pointer, number, stride = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    tail = [stride, number, number, pointer]
    library.wangp_int8_linear.argtypes = [*[pointer] * 5, *[number] * 3, *tail]
    library.wangp_int8_rotate.argtypes = [pointer, pointer, number, number, *tail]
    return library


@pytest.mark.parametrize("group", [0, 16, 64, 256])
def test_the_native_library(device, group):
    library = open_library(wangp.library_path())
    assert library.wangp_int8_abi() == 3
    v, sizes = load(f"int8_convrot_g{group}", device)
    m, n, k = sizes["M"], sizes["N"], sizes["K"]
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else None
    for code, dtype in enumerate((F16, BF16, F32)):
        x, bias = embed(v["x"].to(dtype), 1, 3), v["bias"].to(dtype) if "bias" in v else None
        y = embed(x.new_empty(m, n))
        if group:
            source, x = x, x.new_empty(m, k)
            assert (
                library.wangp_int8_rotate(
                    source.data_ptr(), x.data_ptr(), m, k, source.stride(0), code, group, stream
                )
                == 0
            )
            assert_near(x, rotate(source.double(), "convrot", group))
        tensors = x, v["weight"], v["weight_scale"], bias, y
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        assert library.wangp_int8_linear(*pointers, m, n, k, x.stride(0), code, 90, stream) == 0
        assert_near(take_guarded(y), v["y_ref"], max(TOLERANCE[dtype], TOLERANCE[v["x"].dtype]))
    assert library.wangp_int8_linear(*pointers, m, n, k, k, 3, 90, stream) == 1
    assert library.wangp_int8_linear(*[None] * 5, 0, n, k, k, 0, 90, stream) == 0


def test_the_library_is_copied_to_where_wangp_looks(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    path = wangp.install_library()
    assert path.parent == tmp_path / "WanGP" / "kernels" / "native_int8_v3"
    assert wangp.install_library() == path
    script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).wangp_int8_abi())"
    assert (
        subprocess.check_output([sys.executable, "-S", "-c", script, path], text=True).strip()
        == "3"
    )
    path.write_bytes(b"WanGP's own")
    with pytest.raises(FileExistsError, match="replace=True"):
        wangp.install_library()
    assert path.read_bytes() == b"WanGP's own"
    assert wangp.install_library(replace=True).read_bytes() == wangp.library_path().read_bytes()
    assert len(list(path.parent.iterdir())) == 2


@pytest.fixture
def program(monkeypatch):
    """Stand-ins for the parts of WanGP that install() and the plugin use, over the real quanto."""
    quanto = pytest.importorskip("optimum.quanto")

    class ScaledFP8WeightTensor(types.SimpleNamespace):
        axis, requires_grad, dtype = 0, False, F32

        def _linear_fallback(self, input, bias=None):
            return torch.nn.functional.linear(input, self._data.float() * self._scale, bias)

        _linear_scaled = _linear_fallback

    class QLinearInt8ConvRot(types.SimpleNamespace):
        weight_qtype, _convrot_group_size = "convrot", 64

        def forward(self, input):
            rotated = rotate(input.double(), "convrot", 64).float()
            return torch.nn.functional.linear(rotated, self.qweight, bias=self.bias)

    class WAN2GPPlugin:
        def request_global(self, name):
            setattr(self, name, {"enable_int8_kernels": 1})

    parts = {
        "wgp": {"WanGP_version": "12.60"},
        "shared.qtypes": {},
        "shared.qtypes.scaled_fp8": {"ScaledFP8WeightTensor": ScaledFP8WeightTensor},
        "shared.qtypes.int8_convrot": {
            "QLinearInt8ConvRot": QLinearInt8ConvRot,
            "_QINT8_CONVROT_QTYPE": "convrot",
        },
        "shared.utils.plugins": {"WAN2GPPlugin": WAN2GPPlugin},
    }
    for name, contents in parts.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(contents)

    def layers(device):
        torch.manual_seed(0)
        dense, bias = torch.randn(32, 128).to(device), torch.randn(32).to(device)
        scale = dense.abs().amax(1, keepdim=True) / 127
        int8 = quanto.quantize_weight(dense, quanto.qint8, 0, scale)
        fp8 = ScaledFP8WeightTensor(_data=dense.to(E4M3), _scale=scale[0, 0])
        rotated = QLinearInt8ConvRot(qweight=int8, bias=bias)
        linear = torch.nn.functional.linear
        return lambda x: torch.stack(
            [
                linear(x, int8, bias),
                rotated.forward(x),
                fp8._linear_scaled(x),
                fp8._linear_fallback(x, bias),
            ]
        )

    return types.SimpleNamespace(layers=layers, quanto=quanto)


def test_install_takes_over_all_three_kinds_of_layer(program, device, monkeypatch):
    x = torch.randn(7, 128)
    expected, none = counting_products(program.layers("cpu"), x)
    with installed(wangp):
        # As WanGP does whenever its settings are saved.
        function = program.quanto.tensor.weights.qbytes.WeightQBytesLinearFunction
        with monkeypatch.context() as settings:
            settings.setattr(function, "forward", None)
            y, count = counting_products(program.layers(device), x.to(device))
    assert (none, count) == (0, 4)
    assert_near(y, expected)
    assert counting_products(program.layers("cpu"), x)[1] == 0


def test_the_plugin_quantizes_activations_if_wangp_is_set_to(program):
    x = torch.randn(7, 128)
    expected = program.layers("cpu")(x)
    plugin = run_file(PLUGINS / "wan2gp-bitroof" / "plugin.py").BitroofPlugin()
    try:
        plugin.setup_ui()
        plugin.post_ui_setup({})
        y = program.layers("cpu")(x)
    finally:
        wangp.uninstall()
    errors = (y - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    assert (errors > 1e-3).tolist() == [True, True, True, False]
    assert errors.max() < 5e-2


@pytest.mark.parametrize(
    ("host", "package", "message"),
    [
        (
            "quanto",
            "optimum.quanto",
            "optimum-quanto was not found: run `pip install optimum-quanto`",
        ),
        ("orbitquant", "orbitquant", "orbitquant was not found"),
        ("comfy", "comfy_kitchen", "comfy-kitchen was not found"),
        ("wangp", "shared.qtypes", "WanGP was not found"),
    ],
)
def test_a_missing_host_is_named(monkeypatch, host, package, message):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=message):
        getattr(hosts, host).install()


def test_an_unknown_version_is_reported_and_half_of_it_is_not_patched(program):
    sys.modules["wgp"].WanGP_version = "120.1"
    del sys.modules["shared.qtypes.int8_convrot"].QLinearInt8ConvRot
    with (
        pytest.warns(RuntimeWarning, match=r"knows WanGP 12\.x, but this is version 120\.1"),
        pytest.raises(
            ImportError, match=r"has no shared\.qtypes\.int8_convrot\.QLinearInt8ConvRot"
        ),
    ):
        wangp.install()
    forward = program.quanto.tensor.weights.qbytes.WeightQBytesLinearFunction.forward
    assert forward.__module__.startswith("optimum")
