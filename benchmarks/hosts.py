"""Times the hosts' interfaces on a GPU, by the method of `bitroof bench`. All times are in µs.

tiles      quanto's AWQ and Marlin operators beside dense bf16
adapters   each adapter beside bitroof.linear on the same tensors, and the host time of both
library    WanGP's native interface, at the heights of the pieces that WanGP cuts
"""

import argparse
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import bitroof
from bitroof.bench.settings import DECODE_ROWS, SETS
from bitroof.bench.timing import Call, Trial, cache_defeating_bytes, make_trial, race, working_on
from bitroof.hosts import comfy, orbitquant, quanto, wangp
from bitroof.terminal import make_console, plain_table

DEVICE = torch.device("cuda", 0)
F16, BF16 = torch.float16, torch.bfloat16
SECONDS = 0.05

Layer = TypeVar("Layer")
Table = tuple[list[str], list[tuple[Any, ...]]]


def random_bytes(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """None of them is NaN as FP8."""
    codes = torch.randint(0, 256, shape, dtype=torch.uint8, device=DEVICE)
    return codes.bitwise_and_(0xBF).view(dtype)


def factors(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand(shape, device=DEVICE).add_(1).div_(256).to(dtype)


def copies(make: Callable[[], Layer], weight_bytes: int) -> list[Layer]:
    return [make() for _ in range(min(cache_defeating_bytes(DEVICE) // weight_bytes + 1, 64))]


def microseconds(contenders: Sequence[tuple[list[Call], Tensor]]) -> list[float]:
    """For pairs of copies of a layer and their input."""
    for layers, x in contenders:
        layers[0](x)
    trials = [make_trial(layers, x, SECONDS) for layers, x in contenders]
    return [1e6 * seconds for seconds in race(trials, DEVICE)]


def inputs(m: int, k: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(m, k, dtype=dtype, device=DEVICE)


def dense(n: int, k: int) -> Call:
    return functools.partial(torch.nn.functional.linear, weight=inputs(n, k))


def awq(n: int, k: int) -> Call:
    scale = factors(k // 128, n, dtype=F16)
    weight = random_bytes(n // 4, 2 * k, dtype=torch.int16), scale, scale * -7
    return lambda x: quanto.gemm_f16i4_awq(x, *weight, len(x), n, k, 4, 128)


def marlin(n: int, k: int) -> Call:
    workspace = torch.empty(0)
    scale = factors(k // 128, n, dtype=F16)
    weight = random_bytes(k // 16, 8 * n, dtype=torch.int32), scale, scale * -7
    return lambda x: quanto.gemm_f16i4_marlin(x, *weight, workspace)


def marlin_fp8(n: int, k: int) -> Call:
    workspace = torch.empty(0)
    scale = factors(1, n, dtype=F16)
    weight = random_bytes(k // 16, 16 * n, dtype=torch.int32), scale
    return lambda x: quanto.gemm_f16f8_marlin(x, *weight, workspace, 8, len(x), n, k)


def tiles() -> Table:
    kinds = {dense: (16, BF16), awq: (4, F16), marlin: (4, F16), marlin_fp8: (8, F16)}
    block, rows = torch.zeros(len(DECODE_ROWS), len(kinds)), []
    for (n, k), heights in (SETS["decode"] | SETS["diffusion"]).items():
        layers = [
            (copies(functools.partial(kind, n, k), n * k * bits // 8), dtype)
            for kind, (bits, dtype) in kinds.items()
        ]
        times = [
            microseconds([(own, inputs(m, k, dtype)) for own, dtype in layers]) for m in heights
        ]
        if heights == DECODE_ROWS:
            block += torch.tensor(times)
        else:
            rows.append((f"{heights[0]} x ({n}x{k})", *times[0]))
    sums = [
        (f"decode block, M = {m}", *own) for m, own in zip(DECODE_ROWS, block.tolist(), strict=True)
    ]
    return ["", "dense", "AWQ", "Marlin int4", "Marlin FP8"], sums + rows


def adapter_pairs(n: int, k: int) -> dict[str, tuple[Call, Call]]:
    """For each adapter, a layer through it and the same work through bitroof.linear."""
    codes, nibbles, scale = (
        random_bytes(n, k, dtype=torch.int8),
        random_bytes(n, k // 2),
        factors(n, 1),
    )
    fp8, half_scale, table = codes.view(torch.float8_e4m3fn), scale.to(BF16), factors(16)
    rotation, Weight = bitroof.ConvRot(256), bitroof.Weight
    packed: dict[str, Any] = {"packed": nibbles, "bits": 4, "shape": (n, k)}
    sizes: dict[str, Any] = {"out_features": n, "in_features": k}
    groups = factors(n, k // 64, dtype=BF16)
    stream, norms = nibbles.view(-1), half_scale.view(-1)

    def ours(w: bitroof.Weight, **options: Any) -> Call:
        return lambda x: bitroof.linear(x, w, **options)

    orbit, levels = (
        bitroof.OrbitRotation.from_seed(k, device=DEVICE),
        random_bytes(16, dtype=torch.int8),
    )
    boundaries = torch.linspace(-2, 2, 15, device=DEVICE) / k**0.5

    def packed_w4a4(x: Tensor) -> Tensor:
        assert orbit.gather is not None
        assert orbit.column_scale is not None
        steps = orbit.gather, orbit.column_scale, boundaries
        indices, x_norms = orbitquant.quantize_activations_packed_w4(
            x, *steps, inv_sqrt_block=k**-0.5
        )
        operands = indices, stream, x_norms, norms, levels, levels
        return orbitquant.matmul_packed_w4a4_int8(
            *operands, activation_scale=1e-3, weight_scale=1e-3, **sizes
        )

    rotated = Weight.int8(codes, scale, transform=rotation)
    return {
        "wangp.linear": (lambda x: wangp.linear(x, codes, scale, None, 256), ours(rotated)),
        "wangp.fp8_linear": (
            lambda x: wangp.fp8_linear(x, fp8, scale, None, x.new_empty(len(x), n)),
            ours(Weight.fp8(fp8, scale)),
        ),
        "quanto.qbytes_mm": (
            lambda x: quanto.qbytes_mm(x, codes, half_scale),
            ours(Weight.int8(codes, half_scale)),
        ),
        "orbitquant.matmul_packed_weight": (
            lambda x: orbitquant.matmul_packed_weight(x, stream, norms, table, bits=4, **sizes),
            ours(Weight.codebook(scale=norms, centroids=table, **packed)),
        ),
        "orbitquant.matmul_packed_adaln_int4_cpu": (
            lambda x: orbitquant.matmul_packed_adaln_int4_cpu(
                x, stream, groups, **sizes, group_size=64
            ),
            ours(Weight.affine(scale=groups, zero_point=8, group_size=64, **packed)),
        ),
        "orbitquant's packed W4A4, both calls": (
            packed_w4a4,
            ours(
                Weight.codebook(scale=norms, centroids=levels, transform=orbit, **packed),
                activations="orbit4",
            ),
        ),
        "comfy.int8_linear": (
            lambda x: comfy.int8_linear(x, codes, scale, convrot=True),
            ours(rotated, activations="int8"),
        ),
        "comfy.convrot_w4a4_linear": (
            lambda x: comfy.convrot_w4a4_linear(x, nibbles, scale),
            ours(
                Weight.affine(
                    scale=scale, group_size=None, signed=True, transform=rotation, **packed
                ),
                activations="int8",
            ),
        ),
        "comfy.fp8_linear": (
            lambda x: comfy.fp8_linear(x, fp8, scale),
            ours(Weight.fp8(fp8, scale)),
        ),
    }


def host_microseconds(layers: Sequence[Call], x: Tensor) -> list[float]:
    def loop(layer: Call) -> None:
        for _ in range(100):
            layer(x)

    trials = [Trial(functools.partial(loop, layer), 100, 11) for layer in layers]
    return [1e6 * seconds for seconds in race(trials, torch.device("cpu"), torch.cuda.synchronize)]


def adapters() -> Table:
    n = k = 4096
    pairs, rows = copies(functools.partial(adapter_pairs, n, k), n * k // 2), []
    for name, small in adapter_pairs(1024, 1024).items():
        sides = [[pair[name][side] for pair in pairs] for side in range(2)]
        times = [microseconds([(side, inputs(m, k)) for side in sides]) for m in (16, 512)]
        rows.append((name, *times, host_microseconds(small, inputs(1, 1024))))
    return ["adapter / bitroof.linear", "M = 16", "M = 512", "host time"], rows


def library() -> Table:
    native = ctypes.CDLL(str(wangp.library_path()))
    pointer: Any = ctypes.c_void_p
    number: Any = ctypes.c_int
    tail: list[Any] = [ctypes.c_int64, number, number, pointer]
    native.wangp_int8_linear.argtypes = [*[pointer] * 5, *[number] * 3, *tail]
    native.wangp_int8_rotate.argtypes = [pointer, pointer, number, number, *tail]

    def layer(codes: Tensor, scale: Tensor, group: int, x: Tensor) -> Tensor:
        (m, k), n, stream = x.shape, len(codes), torch.cuda.current_stream().cuda_stream
        y, source = x.new_empty(m, n), torch.empty_like(x) if group else x
        if group:
            native.wangp_int8_rotate(x.data_ptr(), source.data_ptr(), m, k, k, 1, group, stream)
        pointers = source.data_ptr(), codes.data_ptr(), scale.data_ptr(), None, y.data_ptr()
        if native.wangp_int8_linear(*pointers, m, n, k, k, 1, 90, stream):
            raise RuntimeError("wangp_int8_linear failed")
        return y

    rows = []
    for n, k in ((5120, 5120), (13824, 5120), (5120, 13824)):
        m = (16 << 20) // (4 * k)  # WanGP's loader cuts x into pieces of 8 MiB
        weight, x = (random_bytes(n, k, dtype=torch.int8), factors(n)), inputs(m, k)
        layers = [dense(n, k)] + [functools.partial(layer, *weight, group) for group in (0, 256)]
        rows.append((f"{m} x ({n}x{k})", *microseconds([([each], x) for each in layers])))
    return ["", "dense", "int8", "int8 with ConvRot"], rows


def cell(value: Any) -> str:
    if isinstance(value, list):
        return " / ".join(map(cell, value))
    return value if isinstance(value, str) else f"{value:.{int(value < 100)}f}"


def main() -> None:
    parts = {part.__name__: part for part in (tiles, adapters, library)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().parts
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    console = make_console()
    console.print(torch.cuda.get_device_name(DEVICE))
    with torch.no_grad(), working_on(DEVICE):
        for name in names:
            headers, rows = parts[name]()
            console.print(plain_table(headers, [list(map(cell, row)) for row in rows]))


if __name__ == "__main__":
    main()
