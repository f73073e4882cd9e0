"""Other libraries' kernels, given bitroof's codes and scales through their own interfaces.

Each adapter returns a Layer or raises. Scales and zero points are rounded to the type that the
peer stores; nothing is quantized again.
"""

import importlib
import importlib.metadata
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitroof.bench.layer import Layer, require
from bitroof.bench.sample import Sample

# torch's weight-only GPU kernels are for decoding. At diffusion sizes one call takes seconds.
TORCH_CUDA_MOST_ROWS = 1024
# Rounding a Gaussian row to 8 bits costs 1% of the typical output, and 7% at the worst of 10^9.
INT8_ACTIVATION_ERROR = 0.08


def _layer(
    sample: Sample, function: Callable[[Any, Tensor], Tensor], *tensors: Tensor, **options: Any
) -> Layer:
    """A layer that multiplies by the weight as it is stored, and so skips any rotation."""
    defaults: dict[str, Any] = {
        "reference": sample.stored,
        "caveat": "leaves out the rotation" if sample.rotated else "",
    }
    # A deep copy of a view would take all of its base, and one of a Parameter its attributes.
    state = tuple(tensor.detach().clone() for tensor in tensors)
    return Layer(function, state, sum(tensor.nbytes for tensor in state), **defaults | options)


def _require_16_bits(sample: Sample) -> None:
    require(sample.dtype.itemsize == 2, "takes only 16-bit activations")


def _require_whole_groups(sample: Sample) -> None:
    require(sample.shape.k % sample.group_cols == 0, "the group size must divide K")


def _pack_nibbles(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).contiguous()


def torch_ops(sample: Sample) -> Layer:
    most_rows = TORCH_CUDA_MOST_ROWS if sample.codes.is_cuda else None
    if sample.is_row_scaled("signed"):
        # On the CPU the kernel reads whole vectors past the end of any other row.
        require(sample.codes.is_cuda or sample.shape.k % 16 == 0, "K must be a multiple of 16")
        return _layer(
            sample,
            lambda state, x: torch._weight_int8pack_mm(x, *state),
            sample.typed_codes(),
            sample.scale[:, 0].to(sample.dtype),
            most_rows=most_rows,
        )

    require(sample.is_integer and sample.bits == 4, "has only int4 and int8 weights")
    require(sample.group_cols in (32, 64, 128, 256), "groups must be of 32, 64, 128 or 256")
    _require_whole_groups(sample)
    codes, zero_point = sample.unsigned_codes()
    # The kernels compute (code - 8) · scale + offset, from a table of [group, row, 2].
    table = torch.stack([sample.scale.T, ((8 - zero_point) * sample.scale).T], dim=2)
    if codes.is_cuda:
        require(sample.dtype == torch.bfloat16, "int4 takes only bf16 activations")
        require(sample.shape.n % 8 == 0, "N must be a multiple of 8")
        tiles = next(tiles for tiles in (8, 4, 2) if sample.shape.k % (16 * tiles) == 0)
        nibbles = _pack_nibbles(low=codes[:, 1::2], high=codes[:, ::2])
        packed = torch._convert_weight_to_int4pack(nibbles, tiles)
        multiply = torch._weight_int4pack_mm
    else:
        require(sample.shape.n % 16 == 0, "N must be a multiple of 16")
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    group = sample.group_cols
    return _layer(
        sample,
        lambda state, x: multiply(x, state[0], group, state[1]),
        packed,
        table.to(sample.dtype).contiguous(),
        most_rows=most_rows,
    )


def scaled_mm(sample: Sample) -> Layer:
    require(sample.is_row_scaled("e4m3"), "has only e4m3 weights with a scale per row")
    require(sample.shape.n % 16 == sample.shape.k % 16 == 0, "N and K must be multiples of 16")
    require(torch.cuda.get_device_capability() >= (8, 9), "needs sm_89 or later")
    # One scale for the whole tensor selects cuBLASLt's kernel, which every FP8 GPU has.
    codes = sample.typed_codes()
    scale, dtype = sample.scale.mean(), sample.dtype
    one = torch.ones_like(scale)
    return _layer(
        sample,
        lambda state, x: torch._scaled_mm(x, state[0].T, one, state[1], out_dtype=dtype),
        codes,
        scale,
        reference=codes.float() * scale,
        convert_input=lambda x: x.to(torch.float8_e4m3fn),
        caveat="product only: FP8 activations, quantized beforehand, and one scale for the weight",
    )


def int_mm(sample: Sample) -> Layer:
    require(sample.is_row_scaled("signed"), "has only int8 weights with a scale per row")
    require(sample.shape.n % 8 == sample.shape.k % 8 == 0, "N and K must be multiples of 8")
    codes = sample.typed_codes()

    def multiply(state: tuple[Tensor, ...], x: Tensor) -> Tensor:
        require(len(x) > 16 or x.is_cpu, "needs more than 16 rows")
        return torch._int_mm(x, state[0].T)

    return _layer(
        sample,
        multiply,
        codes,
        reference=codes.float(),
        convert_input=lambda x: (32 * x).clamp_(-127, 127).to(torch.int8),
        caveat="product only: int8 activations, quantized beforehand, and int32 results",
    )


def humming(sample: Sample) -> Layer:
    require(sample.kind != "table", "has no codebooks")
    _require_16_bits(sample)
    _require_whole_groups(sample)
    n, k = sample.shape
    require(k % 32 == 0, "K must be a multiple of 32")

    config: dict[str, Any] = {}
    tensors = {"weight_scale": sample.scale}
    if sample.is_integer:
        config["dtype"] = f"uint{sample.bits}"
        codes, zero_point = sample.unsigned_codes()
        if sample.kind == "unsigned" or sample.shift is not None:
            config |= {"has_zero_point": True, "is_fp_zero_point": True}
            tensors["zero_point"] = zero_point
    else:
        config["dtype"] = f"float8{sample.kind}"
        codes = sample.codes
    if sample.group_cols < k or sample.group_rows > 1:
        config["group_size"] = sample.group_cols
    if sample.group_rows > 1:
        config["group_size_n"] = sample.group_rows

    pack_weight = importlib.import_module("humming.ops").pack_weight
    tensors["weight"] = pack_weight(codes, sample.bits)
    module = importlib.import_module("humming.layer").HummingLayer(
        shape_n=n, shape_k=k, weight_config=config, torch_dtype=sample.dtype
    )
    module.to(codes.device)
    module.load_from_tensors(tensors)
    module.transform()

    # What the module's forward() does, with the tensors in the open so that they can be copied.
    forward = importlib.import_module("humming.forward").humming_forward
    layer_config, locks = module.humming_config, module.locks
    parameters = dict(module.named_parameters())
    names = list(parameters)
    # Its own table of kernels by M, cut to this run's rows: the first call compiles all of it.
    table = importlib.import_module("humming.tune").get_heuristics_config(layer_config)
    used = [row for row in table if any(row[0] < m <= row[1] for m in sample.row_counts)]
    options = {"locks": locks, "tuning_config": json.dumps(used)}

    def multiply(state: tuple[Tensor, ...], x: Tensor) -> Any:
        return forward(layer_config, x, **options, **dict(zip(names, state, strict=True)))

    return _layer(sample, multiply, *parameters.values())


def comfy(sample: Sample) -> Layer:
    kitchen = importlib.import_module("comfy_kitchen")
    # It would fall back to plain torch operations without a word, and lose unfairly.
    backend = kitchen.list_backends()["cuda"]
    require(backend["available"], f"no CUDA backend: {backend['unavailable_reason']}")
    dtype, group, is_w8a8 = sample.dtype, sample.group_cols, sample.format.activations == "int8"

    if sample.is_row_scaled("signed"):
        rotation = {"convrot": True, "convrot_groupsize": sample.convrot} if sample.convrot else {}
        return _layer(
            sample,
            lambda state, x: kitchen.int8_linear(x, *state, out_dtype=dtype, **rotation),
            sample.typed_codes(),
            sample.scale,
            rotate=sample.rotate,
            extra_error=INT8_ACTIVATION_ERROR,
            caveat="" if is_w8a8 else "quantizes the activations to int8 inside the call",
        )

    require(not is_w8a8, "has int8 activations only for int8 weights with a scale per row")
    require(sample.is_integer and sample.bits == 4, "has only int4 and int8 weights")
    _require_16_bits(sample)
    _require_whole_groups(sample)
    require(group % 2 == 0, "the group size must be even")
    codes, zero_point = sample.unsigned_codes()
    return _layer(
        sample,
        lambda state, x: kitchen.gemv_awq_w4a16(x, *state, group_size=group),
        _pack_nibbles(low=codes[:, ::2], high=codes[:, 1::2]).view(torch.int8),
        sample.scale.T.to(dtype).contiguous(),
        ((8 - zero_point) * sample.scale).T.to(dtype).contiguous(),
    )


def gemlite(sample: Sample) -> Layer:
    require(sample.kind != "table", "has no codebooks")
    require(sample.bits in (1, 2, 4, 8), "has only weights of 1, 2, 4 and 8 bits")
    require(sample.is_integer or sample.is_row_scaled("e4m3", "e5m2"), "needs a scale per row")
    _require_16_bits(sample)
    _require_whole_groups(sample)
    require(sample.shape.k % 32 == 0, "K must be a multiple of 32")

    library = importlib.import_module("gemlite")
    options = {"device": sample.codes.device, "dtype": sample.dtype}
    scale = sample.scale.to(sample.dtype)
    if sample.is_row_scaled("signed", "e4m3", "e5m2"):
        module = library.helper.A16W8(**options).from_weights(sample.typed_codes(), scales=scale)
    else:
        codes, zero_point = sample.unsigned_codes()
        module = library.helper.A16Wn(**options).from_weights(
            codes, scale, zero_point, sample.bits, sample.group_cols
        )
    settings = module.get_meta_args()
    return _layer(
        sample,
        lambda state, x: library.forward_functional(x, None, list(state), settings),
        *module.get_tensor_args(),
    )


@dataclass(frozen=True)
class Peer:
    adapter: Callable[[Sample], Layer]
    module: str = "torch"
    distribution: str = "torch"
    devices: tuple[str, ...] = ("cuda",)
    activations: tuple[str, ...] = ("float",)

    def enter(self, sample: Sample) -> Layer:
        modes = " or ".join(self.activations)
        require(sample.format.activations in self.activations, f"runs beside {modes} activations")
        return self.adapter(sample)

    def absence(self, device: torch.device) -> str | None:
        """Why it cannot take part at all, or None."""
        if device.type not in self.devices:
            return "runs only on CUDA"
        if importlib.util.find_spec(self.module) is None:
            return f"not installed (pip install {self.distribution})"
        return None

    def version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return "unknown"


PEERS = {
    "torch": Peer(torch_ops, devices=("cpu", "cuda")),
    "scaled_mm": Peer(scaled_mm, activations=("float", "fp8")),
    "int_mm": Peer(int_mm, devices=("cpu", "cuda"), activations=("int8",)),
    "humming": Peer(humming, "humming", "humming-kernels"),
    "comfy": Peer(comfy, "comfy_kitchen", "comfy-kitchen", activations=("float", "int8")),
    "gemlite": Peer(gemlite, "gemlite", "gemlite"),
}
