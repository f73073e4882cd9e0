"""Perplexity, KL divergence, size and decoding speed of a language model in each format.

The row for quanto needs `pip install optimum-quanto`. The default text is the prose of
Python's language reference, as the standard library carries it.
"""

from __future__ import annotations

import argparse
import copy
import math
import platform
import pydoc_data.topics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import bitroof
from bitroof.bench.settings import DTYPES
from bitroof.demo import TokenClock, agreement, held_bytes
from bitroof.devices import choose_device, device_name
from bitroof.terminal import make_console, plain_table

FORMATS = (
    *("int8", "int8+int8", "int8-convrot", "int8-convrot+int8", "fp8", "fp8+fp8", "fp8-tensor"),
    *("fp8-e5m2", "int6", "int5", "int4", "int4:32", "quanto-int4:32", "int4:32+int8", "int3:32"),
    *("int2:32", "orbit6", "orbit4", "orbit4+orbit4", "orbit3"),
)
WINDOW = 512
SPEED_TOKENS = 12


def reference_prose() -> str:
    """Each paragraph once, without code, tables and headings."""
    topics = pydoc_data.topics.topics
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and p.endswith("."))
    return "\n\n".join(dict.fromkeys(prose))


def windows_of(tokens: list[int], count: int) -> list[Tensor]:
    """Spread evenly over the text."""
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"--text must have {count * WINDOW} tokens, got {len(tokens)}")
    starts = (index * (len(tokens) // count) for index in range(count))
    return [torch.tensor([tokens[start : start + WINDOW]]) for start in starts]


def converted(original: Any, name: str) -> Any:
    """`name` is FORMAT[:GROUP][+ACTIVATIONS], or quanto-int4:GROUP."""
    model = copy.deepcopy(original)
    recipe, _, mode = name.partition("+")
    format, _, group = recipe.partition(":")
    head = model.get_output_embeddings()
    if format == "quanto-int4":
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and layer is not head:
                layer.weight.data = quanto_int4(layer.weight.data, int(group or 128))
    elif name != "original":
        skip = [path for path, module in model.named_modules() if module is head]
        size = int(group) if group else None
        bitroof.quantize_model(
            model, format, group_size=size, activations=mode or "float", skip=skip
        )
    return model


def quanto_int4(dense: Tensor, group: int) -> Tensor:
    """Quantized by optimum-quanto's own default method, and expanded again."""
    from optimum import quanto

    options = {"qtype": quanto.qint4, "axis": 0, "group_size": group}
    scale, shift = quanto.MaxOptimizer()(dense, **options)
    w = quanto.quantize_weight(dense, scale=scale, shift=shift, optimized=False, **options)
    expanded: Tensor = w.dequantize()
    return expanded


def predictions(model: Any, windows: list[Tensor]) -> Iterator[Tensor]:
    return (model(window).logits[0, :-1].float() for window in windows)


def tokens_per_second(model: Any, prompt: Tensor) -> float:
    # One thread's processor time is its wall time, less what other programs took from it.
    alone = prompt.is_cpu and torch.get_num_threads() == 1
    clock = TokenClock(time.thread_time if alone else time.perf_counter)
    lengths = {"min_new_tokens": SPEED_TOKENS, "max_new_tokens": SPEED_TOKENS}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, do_sample=False, streamer=clock, **lengths)
    return clock.tokens_per_second() or math.nan


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--formats",
        nargs="+",
        default=FORMATS,
        help="FORMAT[:GROUP][+ACTIVATIONS], or quanto-int4:GROUP with optimum-quanto installed",
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file to evaluate on")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens")
    parser.add_argument("--rounds", type=int, default=3, help="of decoding; the best one counts")
    parser.add_argument("--dtype", choices=DTYPES, default="f32", help="of what is not quantized")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = parse_options()
    device, dtype = choose_device(options.device)[0], getattr(torch, DTYPES[options.dtype])
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    original = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    text = options.text.read_text(encoding="utf-8") if options.text else reference_prose()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text)["input_ids"]
    windows = [window.to(device) for window in windows_of(tokens, options.windows)]

    models, rows, expected = {}, {}, []
    for name in ("original", *options.formats):
        model = converted(original, name)
        layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
        layers.remove(model.get_output_embeddings())
        bits = 8 * held_bytes(*layers) / sum(m.in_features * m.out_features for m in layers)
        sizes = [f"{bits:.2f}", f"{held_bytes(model) / 1e6:.0f}"]
        model = model.to(device, dtype)
        scores = []
        for index, logits in enumerate(predictions(model, windows)):
            if name == "original":
                expected.append(logits)
            loss = torch.nn.functional.cross_entropy(logits, windows[index][0, 1:])
            scores.append((float(loss), *agreement(expected[index], logits)))
        mean_loss, top1, kl = torch.tensor(scores).mean(0).tolist()
        if name.startswith("quanto"):  # which runs expanded here
            sizes = ["-", "-"]
        else:
            models[name] = model
        print(f"{name}: KL {kl:.4f}", file=sys.stderr)
        rows[name] = [name, *sizes, f"{math.exp(mean_loss):.3f}", f"{kl:.4f}", f"{top1:.1%}"]

    speeds: dict[str, float] = {}
    for _ in range(options.rounds):  # in turns, so that other load on the machine touches all alike
        for name, model in models.items():
            speeds[name] = max(speeds.get(name, 0), tokens_per_second(model, windows[0][:, :8]))

    console = make_console()
    source = options.text or f"Python {platform.python_version()}'s language reference"
    console.print(f"{options.model} in {options.dtype} on {device_name(device)}")
    console.print(f"{options.windows} windows of {WINDOW} tokens from {source}")
    headers = ["format", "bits", "MB", "perplexity", "KL", "top-1", "tokens/s"]
    table = [[*row, f"{speeds[name]:.1f}" if name in speeds else "-"] for name, row in rows.items()]
    console.print(plain_table(headers, table))


if __name__ == "__main__":
    main()
