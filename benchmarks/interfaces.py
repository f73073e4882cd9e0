"""Times what `bitroof bench` leaves out, beside a dense bf16 layer. All times are in µs.

Products are timed by that command's method. Gradients and conversions are eager calls, so their
times include the host's.
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import bitroof
from bitroof.bench.timing import Call, Trial, cache_defeating_bytes, make_trial, race, working_on
from bitroof.devices import choose_device, device_name
from bitroof.terminal import make_console, plain_table

BF16 = torch.bfloat16
SECONDS = 0.03
EAGER_SAMPLES = 5
MOST_COPIES = 64
FORMATS = ("int4", "int4+int8", "int8-convrot+int8", "orbit4+orbit4")
HEADERS = ["", "linear", "x in f32", "x transposed", "with backward", "dequantize", "quantize"]


def gguf_like(dense: Tensor, bits: int) -> bitroof.Weight:
    """Random codes with the two levels of scales of Q4_K or Q6_K."""
    n, k = dense.shape
    group = 32 if bits == 4 else 16
    draw = functools.partial(torch.randint, 64, dtype=torch.uint8, device=dense.device)
    coarse = torch.rand(n, -(-k // 256), device=dense.device).div_(1e4).half()
    make = functools.partial(
        bitroof.Weight.affine,
        draw((n, k * bits // 8)),
        draw((n, k // group)),
        bits=bits,
        shape=(n, k),
        group_size=group,
        coarse_scale=coarse,
        coarse_block=(1, 256),
    )
    if bits == 4:
        return make(shift=draw((n, k // group)), coarse_shift=-8 * coarse)
    return make(zero_point=32)


def time_layer(
    copy: Callable[[torch.dtype], Call], x: Tensor, count: int, *conversions: Callable[[], object]
) -> list[str]:
    """`copy` makes one more copy of the layer, for inputs of a dtype."""
    halves, singles = [copy(BF16) for _ in range(count)], [copy(torch.float32)]
    trials = []
    for layers, inputs in ((halves, x), (singles, x.float()), (halves, x.T.contiguous().T)):
        y = layers[0](inputs)
        trials.append(make_trial(layers, inputs, SECONDS))
    leaf = x.clone().requires_grad_()
    for run in (lambda: torch.autograd.grad(halves[0](leaf), leaf, y), *conversions):
        run()
        trials.append(Trial(run, samples=EAGER_SAMPLES))
    cells = [f"{1e6 * seconds:.0f}" for seconds in race(trials, x.device)]
    return cells + [""] * (2 - len(conversions))


def time_formats(dense: Tensor, x: Tensor) -> list[list[str]]:
    count = min(cache_defeating_bytes(x.device) * 2 // dense.numel() + 1, MOST_COPIES)

    def dense_copy(dtype: torch.dtype) -> Call:
        return functools.partial(torch.nn.functional.linear, weight=dense.to(dtype, copy=True))

    def row(name: str, w: bitroof.Weight, mode: str, *quantize: Callable[[], object]) -> list[str]:
        def copy(_: torch.dtype) -> Call:
            return bitroof.Linear(w.to(x.device, copy=True), activations=mode)

        return [name, *time_layer(copy, x, count, lambda: w.dequantize(BF16), *quantize)]

    rows = [["dense", *time_layer(dense_copy, x, count)]]
    for name in FORMATS:
        format, _, mode = name.partition("+")
        quantize = functools.partial(bitroof.quantize, dense, format)
        rows.append(row(name, quantize(), mode or "float", quantize))
    return rows + [row(f"as Q{bits}_K", gguf_like(dense, bits), "float") for bits in (4, 6)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--shape", type=int, nargs=2, default=[7168, 2560], metavar=("N", "K"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 7001])
    options = parser.parse_args()
    if options.shape[1] % 32:
        parser.error("K must be a multiple of 32")
    device, console = torch.device(choose_device(options.device)[0]), make_console()
    with working_on(device):
        dense = torch.randn(options.shape, dtype=BF16, device=device) / 50
        for m in options.rows:
            x = torch.randn(m, dense.shape[1], dtype=BF16, device=device)
            console.print(f"\n{device_name(device)}, M = {m}")
            console.print(plain_table(HEADERS, time_formats(dense, x)))


if __name__ == "__main__":
    main()
