"""Times diffusers' Wan 14B and FLUX.1 blocks of random weights, in bf16 and quantized.

Wan's input is 81 frames at 480p, and FLUX's an image of 1024 x 1024; each has 512 text tokens.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.transformers import transformer_flux, transformer_wan
from torch import Tensor, nn

import bitroof
from bitroof.bench.timing import Trial, race, working_on
from bitroof.devices import choose_device, device_name
from bitroof.terminal import make_console, plain_table
from graphs import replayable

HEAD = 128
Block = tuple[nn.Module, tuple[Any, ...]]


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _rotary(*shape: int) -> tuple[Tensor, Tensor]:
    angles = (7 * torch.rand(*shape, HEAD // 2)).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def wan(tiny: bool) -> Block:
    width, inner, video, text = (256, 512, 24, 8) if tiny else (5120, 13824, 32760, 512)
    block = transformer_wan.WanTransformerBlock(width, inner, width // HEAD, cross_attn_norm=True)
    states = _noise(1, video, width), _noise(1, text, width)
    return block, (*states, _noise(1, 6, width), _rotary(1, video, 1))


def flux(kind: Callable[..., nn.Module], tiny: bool) -> Block:
    width, image, text = (256, 24, 8) if tiny else (3072, 4096, 512)
    states = _noise(1, image, width), _noise(1, text, width)
    return kind(width, width // HEAD, HEAD), (*states, _noise(1, width), _rotary(image + text))


BLOCKS: dict[str, Callable[[bool], Block]] = {
    "wan": wan,
    "flux-double": partial(flux, transformer_flux.FluxTransformerBlock),
    "flux-single": partial(flux, transformer_flux.FluxSingleTransformerBlock),
}


def quantized(block: nn.Module, recipe: str) -> nn.Module:
    """Modulation layers have one row, and keep float activations as under BitroofConfig."""
    format, _, mode = recipe.partition("+")
    modulation = {name: "float" for name, _ in block.named_modules() if name.endswith(".linear")}
    modes = {**modulation, "*": mode or "float"}
    return bitroof.quantize_model(copy.deepcopy(block), format, activations=modes)


def record(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor, Callable[[], None]]:
    """Runs the block. Returns its result, and what repeats its linear layers on their inputs."""
    calls = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args)))
        for layer in block.modules()
        if isinstance(layer, nn.Linear)
    ]
    result = block(*inputs)
    for hook in hooks:
        hook.remove()

    def repeat() -> None:
        for layer, args in calls:
            layer(*args)

    return (result[-1] if isinstance(result, tuple) else result), repeat


def measure(name: str, options: argparse.Namespace, device: torch.device) -> list[list[str]]:
    with device:
        dense, inputs = BLOCKS[name](options.tiny)
    dense = dense.to(torch.bfloat16).eval()
    blocks = {"bf16": dense, **{recipe: quantized(dense, recipe) for recipe in options.formats}}
    samples = options.samples * (1 if name == "wan" else 8)
    pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
    results, trials = {}, []
    for recipe, block in blocks.items():
        results[recipe], linears = record(block, inputs)
        for run in (linears, partial(block, *inputs)):
            trials.append(Trial(replayable(run, device, pool), samples=samples))
    seconds = race(trials, device)

    def row(index: int, recipe: str) -> list[str]:
        pairs = zip(seconds[2 * index : 2 * index + 2], seconds, strict=False)
        times = [f"{1e3 * ours:.2f} ({original / ours:.2f}x)" for ours, original in pairs]
        expected = results["bf16"].float()
        error = (results[recipe] - expected).norm() / (expected - inputs[0]).norm()
        return [name, recipe, *times, f"{float(error):.1%}"]

    return [row(index, recipe) for index, recipe in enumerate(blocks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument(
        "--formats",
        nargs="+",
        default=["int8+int8", "int8-convrot+int8", "fp8+fp8"],
        help="each a format, then + and the activations' mode",
    )
    parser.add_argument("--samples", type=int, default=3, help="of Wan; FLUX gets 8 times as many")
    parser.add_argument("--device")
    parser.add_argument("--tiny", action="store_true", help="small blocks, to try the program")
    options = parser.parse_args()
    device = torch.device(choose_device(options.device)[0])

    torch.manual_seed(0)
    with torch.no_grad(), working_on(device):
        rows = [row for name in options.blocks for row in measure(name, options, device)]
    console = make_console()
    console.print(f"{device_name(device)}; torch {torch.__version__}")
    console.print(f"diffusers {diffusers.__version__}")
    console.print(plain_table(["block", "weights", "linear ms", "whole ms", "error"], rows))
    console.print("The error is that of what the block adds to its input, as an RMS ratio.")


if __name__ == "__main__":
    main()
