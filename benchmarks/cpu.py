"""CPU kernels beside torch's own, and the speed of the quantizers.

Weights are cloned until no cache holds them, and the contenders take turns. `bitroof bench` checks
results; this script only times.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import bitroof
from bitroof.bench.settings import DTYPES
from bitroof.terminal import make_console, plain_table

CPU = torch.device("cpu")
GROUP = 128
# Each format, its group size and activations, and the contender that it is compared with.
CASES = (
    ("int4", GROUP, "float", "torch int4"),
    ("orbit4", None, "float", "torch int4"),
    ("orbit3", None, "float", "torch int4"),
    ("orbit2", None, "float", "torch int4"),
    ("int8", None, "float", "torch int8"),
    ("fp8", None, "float", "torch int8"),
    ("int8", None, "int8", "dense"),
    ("orbit4", None, "int8", "dense"),
    ("int4", 32, "int8", "dense"),
)
# What stands for each instruction set, in the names of float and of int8 kernels.
SETS = {"avx2": ("avx2", "avx2"), "avx_vnni": ("avx2", "avx_vnni")}

Layer = Callable[[Tensor], Tensor]


def torch_layers(
    dense: Tensor, footprint: int, quantized: bool
) -> Iterator[tuple[str, list[Layer]]]:
    def clones(weight: Tensor) -> list[Tensor]:
        return [weight.clone() for _ in range(footprint // weight.nbytes + 1)]

    yield "dense", [partial(functional.linear, weight=w) for w in clones(dense)]
    if not quantized:
        return
    n, k = dense.shape
    codes = torch.randint(16, (n, k), dtype=torch.int32)
    table, scale = dense.new_ones(k // GROUP, n, 2), dense.new_ones(n)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    int4, int8 = torch._weight_int4pack_mm_for_cpu, torch._weight_int8pack_mm
    yield "torch int4", [bound(int4, w, GROUP, table) for w in clones(packed)]
    yield "torch int8", [bound(int8, w, scale) for w in clones(codes.char())]


def bound(product: Callable[..., Tensor], *arguments: object) -> Layer:
    return lambda x: product(x, *arguments)


def own_layer(w: bitroof.Weight, activations: str, x: Tensor, isa: str | None) -> Layer:
    choose: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if isa is not None:
        planned = bitroof.plan(x, w, activations=activations).kernel
        kernel = re.sub("(?<=rows_).*", SETS[isa][activations == "int8"], planned)
        choose = partial(bitroof.testing.force_kernel, kernel)

    def layer(x: Tensor) -> Tensor:
        with choose():
            return bitroof.linear(x, w, activations=activations)

    return layer


def time_in_turns(
    jobs: dict[str, Callable[[], object]], samples: int, options: argparse.Namespace
) -> dict[str, float]:
    """The median seconds of each."""
    clock = time.thread_time if options.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for name, job in list(jobs.items()) * samples:
        start = clock()
        job()
        seconds[name].append(clock() - start)
    return {name: statistics.median(own) for name, own in seconds.items()}


def call_next(layers: Iterator[Layer], calls: int, x: Tensor) -> None:
    for layer in itertools.islice(layers, calls):
        layer(x)


def products(n: int, k: int, options: argparse.Namespace) -> list[list[str]]:
    dtype, footprint = getattr(torch, DTYPES[options.dtype]), options.footprint << 20
    dense = torch.empty(n, k, dtype=dtype).uniform_(-1, 1)
    # Torch's quantized operators are tuned only for bf16.
    peers = dict(torch_layers(dense, footprint, quantized=dtype == torch.bfloat16))
    weights, rivals = {}, {}
    for format, group, activations, rival in CASES:
        name = format + (f":g{group}" if group == 32 else "") + "+int8" * (activations == "int8")
        if options.formats and name not in options.formats:
            continue
        w = bitroof.quantize(dense, format, group_size=group)
        copies = [w.to(CPU, copy=True) for _ in range(footprint // w.nbytes + 1)]
        weights[name], rivals[name] = (copies, activations), rival if rival in peers else "dense"
    peers = {name: peers[name] for name in peers if name in rivals.values()}

    rows = {name: [name, rivals.get(name, "")] for name in (*peers, *weights)}
    for m in options.rows:
        x = torch.randn(m, k).to(dtype)
        own = {
            name: [own_layer(w, activations, x, options.isa) for w in copies]
            for name, (copies, activations) in weights.items()
        }
        calls = max(8 // m, 1)  # in a row, as a model makes them
        jobs: dict[str, Callable[[], object]] = {
            name: partial(call_next, itertools.cycle(layers), calls, x)
            for name, layers in (peers | own).items()
        }
        seconds = time_in_turns(jobs, 15 if m < 100 else 3, options)
        for name, row in rows.items():
            lead = f" ({seconds[rivals[name]] / seconds[name]:.2f}x)" if name in rivals else ""
            row.append(f"{seconds[name] / calls * 1e3:.3f}{lead}")
    return list(rows.values())


def quantizers(options: argparse.Namespace) -> list[list[str]]:
    dense, x = torch.randn(2048, 4096).bfloat16(), torch.randn(512, 4096).bfloat16()
    jobs: dict[str, tuple[Callable[[], object], Tensor]] = {}
    for format, group in (
        *((name, None) for name in ("int8", "int8-convrot", "fp8", "int4", "orbit3", "orbit4")),
        ("int4", 32),
    ):
        name = f"quantize, {format}" + (f":g{group}" if group else "")
        jobs[name] = partial(bitroof.quantize, dense, format, group_size=group), dense
    for format, mode in ("int8", "int8"), ("int8-convrot", "int8"), ("fp8", "fp8"), ("orbit4",) * 2:
        w = bitroof.quantize(dense[:8], format)
        jobs[f"activations, {format}"] = partial(bitroof.quantize_activations, x, w, mode), x
    seconds = time_in_turns({name: job for name, (job, _) in jobs.items()}, 5, options)
    return [[name, f"{jobs[name][1].numel() / seconds[name] / 1e6:.0f}"] for name in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=["4096x4096", "12288x3072"], metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--formats", nargs="+", help="such as int4 orbit4+int8; all by default")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--footprint", type=int, default=160, help="MiB of each weight's copies")
    parser.add_argument("--isa", choices=SETS, help="keep bitroof's products to this set")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--quantizers", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    console = make_console()
    console.print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    for shape in options.shapes:
        n, k = map(int, shape.split("x"))
        headers = [f"{shape}, ms", "against", *(f"M={m}" for m in options.rows)]
        console.print(plain_table(headers, products(n, k, options)))
    if options.quantizers:
        console.print(plain_table(["quantizer", "million elements/s"], quantizers(options)))


if __name__ == "__main__":
    main()
