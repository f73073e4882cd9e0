"""Times a compiled Llama-3 8B of random weights as it decodes one sequence in transformers.

Each model and loop has a process of its own, so that they compile side by side. They are then
timed one at a time, in turns. Each loop needs 27 GB of GPU memory for the default formats.
"""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor

import bitroof
from bitroof.bench.timing import synchronize, working_on
from bitroof.demo import TokenClock, held_bytes
from bitroof.devices import choose_device, device_name
from bitroof.terminal import make_console, plain_table
from graphs import replayable

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
PROMPT = 32
ROUNDS = 3

Case = tuple[str, str]  # weights and loop
Decode = Callable[[], tuple[float, Tensor]]  # gives tokens per second, and the whole sequence
_decode: Decode  # this process's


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


def generate_loop(model: Any, prompt: Tensor, tokens: int) -> Decode:
    """`generate` with a static cache, which on a GPU compiles the model into a CUDA graph."""

    def decode() -> tuple[float, Tensor]:
        clock = TokenClock()
        sequence = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=tokens,
            do_sample=False,
            cache_implementation="static",
            streamer=clock,
        )
        return clock.tokens_per_second() or math.nan, sequence

    return decode


def plain_loop(model: Any, prompt: Tensor, tokens: int) -> Decode:
    """The same compiled forward and greedy choice, with no other work between tokens."""
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + tokens)

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        logits: Tensor = model(ids, position_ids=positions, past_key_values=cache).logits
        return logits[:, -1:].argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    positions = torch.arange(PROMPT + tokens, device=prompt.device)[None]

    @torch.no_grad()
    def decode() -> tuple[float, Tensor]:
        cache.reset()
        sequence = [prompt, step(prompt, positions[:, :PROMPT])]
        each = [position.clone() for position in positions[:, PROMPT:].split(1, 1)]
        synchronize(prompt.device)
        start = time.perf_counter()
        for position in each:
            sequence.append(compiled(sequence[-1], position).clone())
        synchronize(prompt.device)
        return tokens / (time.perf_counter() - start), torch.cat(sequence, 1)

    return decode


class LayerCache:
    """A static cache of one layer, so that all layers run the same code and share a compile."""

    def __init__(self, blank: Tensor, position: Tensor) -> None:
        self.keys, self.values, self.position = blank.clone(), blank.clone(), position

    def update(self, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.position, keys)
        self.values.index_copy_(2, self.position, values)
        return self.keys, self.values


def layers_loop(model: Any, prompt: Tensor, tokens: int) -> Decode:
    """The decoder layer compiled once, and on a GPU each whole step replayed as one CUDA graph."""
    core, length = model.model, PROMPT + tokens
    token, position = prompt[:, :1].clone(), prompt.new_zeros(1)
    places = torch.arange(length, device=prompt.device).view(1, 1, 1, -1)
    shape = (1, model.config.num_key_value_heads, length, model.config.head_dim)
    caches = [LayerCache(prompt.new_zeros(shape, dtype=model.dtype), position) for _ in core.layers]
    for layer in core.layers:
        layer.self_attn.layer_idx = 0
    call = torch.compile(lambda layer, x, **rest: layer(x, **rest), fullgraph=True, dynamic=False)

    @torch.no_grad()
    def step() -> None:
        x, mask = core.embed_tokens(token), places <= position
        angles = core.rotary_emb(x, position[None])
        for layer, cache in zip(core.layers, caches, strict=True):
            x = call(
                layer, x, attention_mask=mask, position_embeddings=angles, past_key_values=cache
            )
        token.copy_(model.lm_head(core.norm(x)).argmax(-1))
        position.add_(1)

    with working_on(prompt.device):
        synchronize(prompt.device)
        advance = replayable(step, prompt.device)
        synchronize(prompt.device)

    def decode() -> tuple[float, Tensor]:
        position.zero_()
        sequence = [token.clone()]
        synchronize(prompt.device)
        start = time.perf_counter()
        for _ in range(length):
            advance()
            sequence.append(token.clone())
        synchronize(prompt.device)
        return length / (time.perf_counter() - start), torch.cat(sequence, 1)

    return decode


LOOPS = {"layers": layers_loop, "plain": plain_loop, "generate": generate_loop}


def prepare(options: argparse.Namespace, weights: str, loop: str) -> tuple[int, float]:
    """Compiles. Returns the model's bytes, and the share of tokens that it would choose eagerly."""
    global _decode
    transformers.logging.set_verbosity_error()
    model = build(options, weights)
    prompt = torch.arange(PROMPT, device=options.device)[None]
    _decode = LOOPS[loop](model, prompt, options.tokens)
    sequence = _decode()[1]
    with torch.no_grad():
        eager = model(sequence[:, :-1], use_cache=False).logits.argmax(-1)
    return held_bytes(model), float((eager == sequence[:, 1:])[:, PROMPT:].float().mean())


def decode_once() -> float:
    return _decode()[0]


def report(
    options: argparse.Namespace, prepared: dict[Case, tuple[int, float]], speed: dict[Case, float]
) -> None:
    sizes = {weights: size for (weights, _), (size, _) in prepared.items()}

    def figures(weights: str, loop: str) -> str:
        return f"{speed[weights, loop]:.1f} ({speed[weights, loop] / speed['bf16', loop]:.2f}x)"

    console = make_console()
    console.print(f"{device_name(options.device)}; torch {torch.__version__}")
    console.print(f"transformers {transformers.__version__}, {options.layers} layers")
    headers = ["weights", "GB", *(f"tokens/s, {loop}" for loop in options.loops)]
    rows = [
        [name, f"{sizes[name] / 1e9:.1f}", *(figures(name, loop) for loop in options.loops)]
        for name in sizes
    ]
    console.print(plain_table(headers, rows))
    shares = ", ".join(f"{share:.0%}" for _, share in prepared.values())
    console.print(f"Tokens that the uncompiled model chooses too, by row and column: {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4", "int4+head"])
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=["layers"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--device")
    parser.add_argument("--tiny", action="store_true", help="narrow layers, to try the program")
    options = parser.parse_args()
    options.device = choose_device(options.device)[0]

    names = ["bf16", *options.formats]
    cases = [(weights, loop) for weights in names for loop in options.loops]
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {case: stack.enter_context(ProcessPoolExecutor(1, spawn)) for case in cases}
        preparing = {case: workers[case].submit(prepare, options, *case) for case in cases}
        prepared = {case: future.result() for case, future in preparing.items()}
        turns = [{c: workers[c].submit(decode_once).result() for c in cases} for _ in range(ROUNDS)]
        report(options, prepared, {c: statistics.median(turn[c] for turn in turns) for c in cases})


if __name__ == "__main__":
    main()
