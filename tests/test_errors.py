"""Bad input gets an error that names the argument and the rule, and changes nothing."""

import pytest
import torch

import bitroof
from bitroof import ConvRot, OrbitRotation, Transform, Weight


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def codes(*shape):
    return ones(*shape, dtype=torch.int8)


def affine(packed=None, scale=None, shift=None, **options):
    packed = codes(8, 128) if packed is None else packed
    scale = ones(8, 2) if scale is None else scale
    return Weight.affine(packed, scale, shift, **{"shape": (8, 256), **options})


def int8(**options):
    return Weight.int8(codes(8, 64), ones(8), **options)


def codebook(centroids):
    return Weight.codebook(codes(192), ones(8), centroids, bits=3, shape=(8, 64))


def quantize(format="int4", value=1.0, **options):
    dense = ones(4, 8)
    dense[2, 5] = value
    return bitroof.quantize(dense, format, **options)


E4M3_CODES = torch.zeros(2, 4, dtype=torch.float8_e4m3fn)

BAD_VALUES = {
    "codes must hold 1024 bytes": lambda: affine(codes(1023)),
    "codes must have separate rows of 128 bytes": lambda: affine(codes(8, 256)[:, :127]),
    "with a stride of 0": lambda: affine(codes(1, 128).expand(8, 128)),
    "codes must be a flat stream or have N = 8 rows": lambda: affine(codes(128, 8)),
    "codes must be contiguous along K": lambda: affine(codes(128, 8).T),
    r"codes must be \[N, K\]": lambda: Weight.int8(codes(8), ones(8)),
    "scale must be 8 x 2": lambda: affine(scale=ones(2, 8)),
    "scale must be 8 x 1.*got 7 x 1": lambda: Weight.int8(codes(8, 64), ones(7)),
    "scale must be 2 x 2": lambda: int8(block=(4, 32)),
    "scale must be 2-D": lambda: affine(scale=ones(8, 2, 1)),
    "scale must be finite, got inf": lambda: affine(scale=ones(8, 2) / 0),
    "scale must be on the weight's device": lambda: affine(scale=ones(8, 2).to("meta")),
    "shift must be 8 x 2": lambda: affine(shift=ones(8)),
    "shift must be 8 x 2.*got 0 x 1": lambda: affine(shift=ones(0)),
    "shift must be finite, got nan": lambda: affine(shift=ones(8, 2) * torch.nan),
    "shift and zero_point are alternatives": lambda: affine(shift=ones(8, 2), zero_point=8),
    "coarse_shift needs a shift": lambda: affine(coarse_shift=ones(1)),
    "coarse_scale must have groups": lambda: affine(coarse_scale=ones(8, 4), coarse_block=(1, 64)),
    "bits must be 1 to 8, got 9": lambda: affine(bits=9),
    "group_size must be at least 1, got 0": lambda: affine(group_size=0),
    r"shape\[0\] must be at least 0": lambda: affine(shape=(-8, 256)),
    "shape must have 0 <= N": lambda: affine(shape=(8, 1 << 62)),
    "67108864.*got 67108865": lambda: Weight.int8(codes(2**26 + 1, 1), ones(1)),
    "table must have 8 values": lambda: codebook(ones(7)),
    "centroids must be finite": lambda: codebook(ones(8) / 0),
    'format must be "e4m3" or "e5m2"': lambda: Weight.fp8(codes(2, 4).byte(), ones(1)),
    "format must agree": lambda: Weight.fp8(E4M3_CODES, ones(1), "e5m2"),
    "block must divide K = 64, got 256": lambda: int8(transform=ConvRot(256)),
    "block must be a power of 4": lambda: int8(transform=ConvRot(32)),
    "block needs a rotation": lambda: Transform(block=16),
    "rotation must be": lambda: Transform(rotation="givens"),
    "permutation of range.3., got one without 1": lambda: Transform(gather=torch.tensor([0, 2, 2])),
    "got one without 0": lambda: Transform(gather=torch.tensor([1 << 32, 1])),
    "gather must have 64 values": lambda: int8(transform=Transform(gather=torch.arange(63))),
    "column_scale must be finite": lambda: int8(transform=Transform(column_scale=ones(64) / 0)),
    "signs must all be 1 or -1": lambda: OrbitRotation(torch.arange(2), torch.tensor([1, 0])),
    "format must be one of int8, .*got 'int9'": lambda: quantize("int9"),
    r"dense must be finite.*got nan at \[2, 5\]": lambda: quantize(value=torch.nan),
    "dense must be finite.*got -inf": lambda: quantize("orbit4", -torch.inf),
    r"at most 2\^48": lambda: quantize("int8", 1e38),
    r"dense must be \[N, K\]": lambda: bitroof.quantize(ones(4), "int8"),
    "K at least 1": lambda: bitroof.quantize(ones(4, 0), "int8"),
    "group_size must be None for orbit4": lambda: quantize("orbit4", group_size=4),
    r"bias must have shape \[8\]": lambda: bitroof.Linear(int8(), ones(7)),
    'need FP8 weights.*use "int8"': lambda: bitroof.Linear(int8(), activations="fp8"),
    "name must be one of cpu_": lambda: bitroof.testing.force_kernel("fast").__enter__(),
}

BAD_TYPES = {
    "codes must be torch.int8, got torch.uint8": lambda: Weight.int8(codes(2, 2).byte(), ones(1)),
    "packed must be torch.uint8 or": lambda: affine(ones(8, 32)),
    "packed must be a tensor, got bytes": lambda: affine(bytes(1024)),
    "scale must be float32, .*got Double": lambda: affine(scale=ones(8, 2).double()),
    "scale must be a tensor, got float": lambda: affine(scale=0.5),
    "zero_point must be float32, .*got Int": lambda: affine(zero_point=ones(8, 2).int()),
    "options are transform, .*got 'blocks'": lambda: int8(blocks=(1, 8)),
    "seed must be an int": lambda: quantize(seed="0"),
    "skip must be a pattern": lambda: bitroof.quantize_model(torch.nn.GELU(), "int8", skip=None),
    "bits must be an int, got 4.0": lambda: affine(bits=4.0),
    "shape must be a pair": lambda: affine(shape=2048),
    "transform must be a bitroof.Transform": lambda: int8(transform=256),
    "gather must be int32 or int64": lambda: Transform(gather=ones(1)),
    "dense must be a strided float16": lambda: bitroof.quantize(codes(4, 4), "int8"),
    "w must be a bitroof.Weight": lambda: bitroof.linear(ones(2, 4), ones(4, 4)),
    "dtype must be float16": lambda: int8().dequantize(torch.int8),
    "matmul needs a dense tensor": lambda: torch.matmul(int8(), ones(64, 1)),
}


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        pytest.param(error, message, action, id=message)
        for error, table in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for message, action in table.items()
    ],
)
def test_bad_weights(error, message, action):
    with pytest.raises(error, match=message):
        action()


def test_out_must_not_hold_the_bias():
    out = ones(40, 8)
    with pytest.raises(ValueError, match="must not overlap bias"):
        bitroof.linear(ones(40, 64), int8(), out[0], out=out)


def test_a_tensors_attribute_is_refused_with_advice():
    with pytest.raises(AttributeError, match=r"\.T needs a dense tensor.*dequantize"):
        ones(1, 64) @ int8().T


BAD_CALLS = [
    (ValueError, "x must have K = 64 features.*got 8", lambda x: {"x": x[:, :8]}),
    (ValueError, "x must have at least one dimension", lambda x: {"x": x[0, 0]}),
    (ValueError, "x must be on the weight's device.*got meta", lambda x: {"x": x.to("meta")}),
    (TypeError, "x must be float32, float16 or bfloat16, got Double", lambda x: {"x": x.double()}),
    (TypeError, "x must be float32, float16 or bfloat16, got Int", lambda x: {"x": x.int()}),
    (TypeError, "x must be a dense tensor", lambda x: {"x": x.to_sparse()}),
    (TypeError, "x must be a tensor, got list", lambda x: {"x": x.tolist()}),
    (TypeError, "x must be a tensor, got NoneType", lambda x: {"x": None}),
    (ValueError, "bias must have 8 values.*got 7", lambda x: {"bias": x[0, :7]}),
    (ValueError, "bias must have 8 values.*got 0", lambda x: {"bias": x.new_empty(0)}),
    (ValueError, "bias must be 1-D", lambda x: {"bias": x[:1, :8]}),
    (TypeError, "bias must be float32.*got Long", lambda x: {"bias": x[0, :8].long()}),
    (TypeError, "bias must be a tensor, got float", lambda x: {"bias": 1.0}),
    (TypeError, "out_dtype must be float32.*got Char", lambda x: {"out_dtype": torch.int8}),
    (TypeError, "out_dtype must be a torch.dtype", lambda x: {"out_dtype": "float16"}),
    (ValueError, "scratch_limit must .*got -1", lambda x: {"scratch_limit": -1}),
    (TypeError, "scratch_limit must be an int", lambda x: {"scratch_limit": 1e6}),
    (ValueError, "activations must be .*got 'int4'", lambda x: {"activations": "int4"}),
]
BAD_OUTS = [
    (ValueError, "output must be 3 x 8, got 3 x 9", lambda x: {"out": x.new_empty(3, 9)}),
    (ValueError, "out must have x's leading dimensions", lambda x: {"out": x.new_empty(1, 3, 8)}),
    (ValueError, "must not overlap x", lambda x: {"out": x[:, :8]}),
    (ValueError, "must not overlap itself", lambda x: {"out": x.new_empty(8).expand(3, 8)}),
    (TypeError, "out must be float32.*got Double", lambda x: {"out": x.new_empty(3, 8).double()}),
    (
        TypeError,
        "out must have out_dtype, Half, got Float",
        lambda x: {"out": x.new_empty(3, 8), "out_dtype": torch.float16},
    ),
    (
        ValueError,
        "out cannot carry a gradient",
        lambda x: {"out": x.new_empty(3, 8), "x": x.clone().requires_grad_()},
    ),
]


@pytest.mark.parametrize(
    ("function", "error", "message", "change"),
    [(bitroof.linear, *row) for row in BAD_CALLS + BAD_OUTS]
    + [(bitroof.plan, *row) for row in BAD_CALLS if "meta" not in row[1]],
)
def test_bad_calls(backend, function, error, message, change):
    w, x = int8().to(backend.device), ones(3, 64).to(backend.device)
    with pytest.raises(error, match=message):
        function(**{"x": x, "w": w, **change(x)})
    assert (x == 1).all()
    assert (bitroof.linear(x, w) == 64).all()


def test_a_transform_needs_scratch_for_one_row(device):
    w = int8(transform=ConvRot(16)).to(device)
    with pytest.raises(ValueError, match="scratch must hold one transformed row"):
        bitroof.linear(ones(3, 64).to(device), w, scratch_limit=0)


@pytest.mark.parametrize("name", ["codes", "scale", "shift", "bias"])
def test_a_buffer_that_an_offloader_has_freed(device, name):
    layer = bitroof.Linear(affine(shift=ones(8, 2)), ones(8)).to(device)
    getattr(layer, name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} must"):
        layer(ones(1, 256).to(device))


def test_a_result_too_large_for_memory(device):
    x = ones(1, 1).to(device).expand(1 << 33, 1)
    w = Weight.int8(codes(1 << 20, 1), ones(1)).to(device)
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
        bitroof.linear(x, w)
