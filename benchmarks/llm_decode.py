"""Times a compiled Llama-3 8B of random weights as it decodes one sequence in transformers.

Each model and loop has a process of its own, so that they compile side by side. They are then
timed one at a time, in turns.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor

import bitroof
from bitroof.bench.timing import synchronize
from bitroof.info import choose_device, device_name
from bitroof.terminal import make_console, plain_table

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
PROMPT = 32
ROUNDS = 3

_decode: Callable[[], float]  # this process's: runs once, and returns the seconds for each token


def build(options: argparse.Namespace, weights: str) -> Any:
    """`weights` is "bf16", a format, or a format and "+head"."""
    format, _, head = weights.partition("+")
    sizes: dict[str, Any] = TINY if options.tiny else LLAMA_3_8B
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=32, num_key_value_heads=8
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if format != "bf16":
        bitroof.quantize_model(model, format, skip=() if head else "lm_head")
    # Copies have memory of their own, and take no time to quantize.
    for index in range(1, options.layers):
        model.model.layers.append(copy.deepcopy(model.model.layers[0]))
        model.model.layers[index].self_attn.layer_idx = index
        model.model.layers[index].self_attn.config = model.config
    model.config.num_hidden_layers = options.layers
    model.generation_config.eos_token_id = None
    return model.eval()


def generate_loop(model: Any, prompt: Tensor, tokens: int) -> Callable[[], float]:
    """`generate` with a static cache, which on a GPU compiles the model into a CUDA graph."""

    def seconds(count: int) -> float:
        synchronize(prompt.device)
        start = time.perf_counter()
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count + 1,
            do_sample=False,
            cache_implementation="static",
        )
        synchronize(prompt.device)
        assert result.shape[1] == PROMPT + count + 1
        return time.perf_counter() - start

    return lambda: (seconds(tokens) - seconds(0)) / tokens  # less the prompt and the set-up


def plain_loop(model: Any, prompt: Tensor, tokens: int) -> Callable[[], float]:
    """The same compiled forward and greedy choice, with no other work between tokens."""
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + tokens)

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        logits: Tensor = model(ids, position_ids=positions, past_key_values=cache).logits
        return logits[:, -1:].argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    positions = torch.arange(PROMPT + tokens, device=prompt.device)[None]

    @torch.no_grad()
    def decode() -> float:
        cache.reset()
        token = step(prompt, positions[:, :PROMPT])
        each = [position.clone() for position in positions[:, PROMPT:].split(1, 1)]
        synchronize(prompt.device)
        start = time.perf_counter()
        for position in each:
            token = compiled(token, position).clone()
        synchronize(prompt.device)
        return (time.perf_counter() - start) / tokens

    return decode


LOOPS = {"generate": generate_loop, "plain": plain_loop}


def prepare(options: argparse.Namespace, weights: str, loop: str) -> int:
    """Compiles, and returns the model's bytes."""
    global _decode
    transformers.logging.set_verbosity_error()
    model = build(options, weights)
    prompt = torch.arange(PROMPT, device=options.device)[None]
    _decode = LOOPS[loop](model, prompt, options.tokens)
    _decode()
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def decode_once() -> float:
    return _decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4", "int4+head"])
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--device")
    parser.add_argument("--tiny", action="store_true", help="narrow layers, to try the program")
    options = parser.parse_args()
    options.device = choose_device(options.device)[0]

    names = ["bf16", *options.formats]
    cases = [(weights, loop) for weights in names for loop in options.loops]
    spawn = multiprocessing.get_context("spawn")
    workers = {case: ProcessPoolExecutor(1, spawn) for case in cases}
    preparing = {case: workers[case].submit(prepare, options, *case) for case in cases}
    sizes = {case[0]: future.result() for case, future in preparing.items()}
    rounds = [{c: workers[c].submit(decode_once).result() for c in cases} for _ in range(ROUNDS)]
    speed = {case: 1 / statistics.median(times[case] for times in rounds) for case in cases}

    def figures(weights: str, loop: str) -> str:
        return f"{speed[weights, loop]:.1f} ({speed[weights, loop] / speed['bf16', loop]:.2f}x)"

    console = make_console()
    console.print(f"{device_name(options.device)}; torch {torch.__version__}")
    console.print(f"transformers {transformers.__version__}, {options.layers} layers")
    headers = ["weights", "GB", *(f"tokens/s, {loop}" for loop in options.loops)]
    rows = [
        [name, f"{sizes[name] / 1e9:.1f}", *(figures(name, loop) for loop in options.loops)]
        for name in names
    ]
    console.print(plain_table(headers, rows))


if __name__ == "__main__":
    main()
