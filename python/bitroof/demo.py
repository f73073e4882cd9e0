"""`bitroof demo`: quantizes a language model, and compares it with the original."""

import importlib.util
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import bitroof
from bitroof.bench.settings import DTYPES
from bitroof.bench.timing import Trial, race
from bitroof.devices import device_name, native_dtype
from bitroof.quantizers import check_format
from bitroof.terminal import first_line, make_console, plain_table, printable

ORIGINAL = "original"


@dataclass(frozen=True)
class Demo:
    model: str
    formats: tuple[str, ...]
    prompt: str
    tokens: int
    device: str
    dtype: str | None = None
    """None: whichever runs the original model fastest."""

    def __post_init__(self) -> None:
        for format in self.formats:
            check_format(format, None)  # before any download


@dataclass(frozen=True)
class Outcome:
    name: str
    text: str
    model_bytes: int
    linear_bytes: int
    """Of the linear layers other than the output head."""
    linear_weights: int
    head_bytes: int
    head_is_tied: bool
    tokens_per_second: float | None
    positions: int
    """How many tokens the original wrote. Agreement is measured at each."""
    top1: float
    kl: float


class TokenClock:
    """A streamer for generate(), which hands it the prompt and then each token as it is ready."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(self.now())

    def end(self) -> None:
        """Nothing is buffered."""

    def tokens_per_second(self) -> float | None:
        """Of decoding alone: the wait for the first token is the prompt's."""
        gaps = [later - earlier for earlier, later in itertools.pairwise(self.times[1:])]
        return 1 / statistics.median(gaps) if gaps else None


def fastest_dtype(device: str) -> str:
    """Dense bf16 is fast on some CPUs and very slow on others, which would flatter bitroof."""
    if device != "cpu":
        return native_dtype(device)

    def decode_step(name: str) -> Trial:
        weight = torch.ones(16384, 1024, dtype=getattr(torch, DTYPES[name]))
        return Trial(partial(torch.nn.functional.linear, weight[:1], weight), samples=9)

    bf16, f32 = race([decode_step("bf16"), decode_step("f32")], torch.device("cpu"))
    return "bf16" if bf16 < f32 else "f32"


def agreement(expected: Tensor, logits: Tensor) -> tuple[float, float]:
    """The share of positions with the same top token, and the mean KL(expected ‖ logits)."""
    top1 = (expected.argmax(-1) == logits.argmax(-1)).float().mean()
    p, q = expected.float().log_softmax(-1), logits.float().log_softmax(-1)
    kl = torch.where(p > -math.inf, p.exp() * (p - q), 0).sum(-1).mean()
    return top1.item(), kl.item()


def held_bytes(*modules: torch.nn.Module) -> int:
    tensors = (t for module in modules for t in (*module.parameters(), *module.buffers()))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _from_pretrained(kind: str, name: str, **options: object) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("the demo needs transformers: pip install transformers")
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # each of the hub, the tokenizer and safetensors has its own kinds
        raise ValueError(f"--model {name!r} could not be loaded: {first_line(error)}") from error


def _load(demo: Demo, format: str) -> Any:
    """Loaded anew for each format, so that only one model is held at a time."""
    dtype = getattr(torch, DTYPES[demo.dtype or fastest_dtype(demo.device)])
    model = _from_pretrained("AutoModelForCausalLM", demo.model, dtype=dtype).to(demo.device)
    if format != ORIGINAL:
        head = model.get_output_embeddings()
        skip = [name for name, module in model.named_modules() if module is head]
        bitroof.quantize_model(model, format, skip=skip)
    return model


def _encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise ValueError(f"--prompt must give this model at least one token; got {prompt!r}")
    return torch.tensor([encoded["input_ids"]])


def _generate(model: Any, prompt: Tensor, tokens: int) -> tuple[Tensor, float | None]:
    context = getattr(model.config, "max_position_embeddings", None) or math.inf
    if prompt.shape[1] + tokens > context:
        raise ValueError(
            f"--prompt and --tokens must fit the model's {context} positions; "
            f"got {prompt.shape[1]} and {tokens}"
        )
    mask = torch.ones_like(prompt)
    greedy = partial(model.generate, prompt, attention_mask=mask, do_sample=False, num_beams=1)
    greedy(max_new_tokens=min(tokens, 2))  # warm-up
    clock = TokenClock()
    return greedy(max_new_tokens=tokens, streamer=clock), clock.tokens_per_second()


def compare(demo: Demo) -> Iterator[Outcome]:
    """The original, then each format."""
    demo = replace(demo, dtype=demo.dtype or fastest_dtype(demo.device))
    tokenizer = _from_pretrained("AutoTokenizer", demo.model)
    prompt = _encode(tokenizer, demo.prompt).to(demo.device)
    start = prompt.shape[1]

    for name in (ORIGINAL, *demo.formats):
        model = _load(demo, name)
        head = model.get_output_embeddings()
        linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
        if not linears:
            raise ValueError(f"--model must have nn.Linear layers to quantize; got {demo.model!r}")

        tokens, speed = _generate(model, prompt, demo.tokens)
        if name == ORIGINAL:
            teacher = tokens
        # Every model reads the original's text, so that one early difference does not snowball.
        with torch.no_grad():
            logits = model(teacher[:, :-1]).logits[0, start - 1 :]
        if name == ORIGINAL:
            expected = logits

        yield Outcome(
            name,
            tokenizer.decode(tokens[0, start:], skip_special_tokens=True).strip(),
            held_bytes(model),
            held_bytes(*linears),
            sum(layer.in_features * layer.out_features for layer in linears),
            held_bytes(head),
            head.weight is model.get_input_embeddings().weight,
            speed,
            len(expected),
            *agreement(expected, logits),
        )
        del model, head, linears


def _row(outcome: Outcome, original: Outcome) -> list[str]:
    speed, compared = outcome.tokens_per_second, outcome is not original
    return [
        outcome.name,
        f"{outcome.model_bytes / 1e6:.1f}",
        f"{outcome.linear_bytes / 1e6:.1f}",
        f"{8 * outcome.linear_bytes / outcome.linear_weights:.2f}",
        f"{speed:.1f}" if speed else "-",
        f"{outcome.top1:.0%}" if compared else "-",
        f"{outcome.kl:.4f}" if compared else "-",
    ]


def run_demo(demo: Demo, device_reason: str) -> None:
    console = make_console()
    dtype = demo.dtype or fastest_dtype(demo.device)
    fair = "" if demo.dtype or demo.device != "cpu" else ", the original's fastest type on this CPU"
    console.print(f"Model: {printable(demo.model)}")
    console.print(f"Device: {demo.device}, {device_name(demo.device)} ({device_reason})")
    console.print(f"Activations and unquantized weights: {dtype}{fair}")
    console.print(f"Prompt: {printable(demo.prompt)}")

    outcomes = []
    for outcome in compare(replace(demo, dtype=dtype)):
        console.print(f"\n{outcome.name}", style="bold")
        console.print(printable(outcome.text))
        outcomes.append(outcome)

    original = outcomes[0]
    headers = ["weights", "model MB", "linear MB", "bits", "tokens/s", "top-1", "KL"]
    console.print()
    console.print(plain_table(headers, (_row(outcome, original) for outcome in outcomes)))
    head = f"The output head ({original.head_bytes / 1e6:.1f} MB) is in model MB, and stays {dtype}"
    tied = ": it is tied to the embedding, so quantizing it would add a copy"
    console.print(f"\n{head}{tied if original.head_is_tied else ''}.")
    console.print(
        f"top-1 and KL (nats) compare predictions with the original's, over the "
        f"{original.positions} tokens that it wrote."
    )
    if dtype == "f32":
        console.print("In 16 bits, the original would take half the memory shown.")
    console.print("tokens/s includes attention, the output head and Python.")
