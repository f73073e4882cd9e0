import math

import pytest
import torch

from bitroof import cli
from bitroof.demo import Demo, agreement, compare
from bitroof.devices import choose_device
from tiny_models import llama, word_tokenizer

DEFAULTS = cli.make_parser().parse_args(["demo"])


@pytest.fixture
def tiny_model(tmp_path):
    """A folder with a random Llama that has no chat template and an untied head."""
    words = ["?", "a", "[bold]", "\x1b[2J"]
    word_tokenizer(words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    model = llama(**sizes, vocab_size=len(words), num_attention_heads=2, max_position_embeddings=32)
    model.save_pretrained(tmp_path)
    return str(tmp_path)


def test_agreement_of_known_distributions():
    expected = torch.tensor([[0.75, 0.25, 0.0], [0.6, 0.3, 0.1]]).log()
    logits = torch.tensor([[0.25, 0.5, 0.25], [0.6, 0.3, 0.1]]).log() + 3
    top1, kl = agreement(expected, logits)
    assert top1 == 0.5
    assert kl == pytest.approx((0.75 * math.log(3) + 0.25 * math.log(0.5)) / 2, rel=1e-5)


def test_the_default_model_agrees_with_its_original():
    # Least top-1, most KL, and most size against 16-bit weights.
    limits = {
        "int8": (0.85, 0.02, 0.52),
        "fp8": (0.8, 0.05, 0.52),
        "int4": (0.5, 0.7, 0.32),
        "orbit4": (0.5, 0.9, 0.27),
    }
    demo = Demo(DEFAULTS.model, tuple(limits), DEFAULTS.prompt, 16, choose_device(None)[0])
    original, *quantized = compare(demo)
    assert original.head_is_tied
    assert original.linear_weights == 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)
    assert original.positions == 16
    assert [outcome.name for outcome in quantized] == list(limits)
    for outcome in quantized:
        top1, kl, size = limits[outcome.name]
        assert outcome.top1 >= top1, outcome
        assert 0 < outcome.kl <= kl, outcome
        assert outcome.linear_bytes <= size * 2 * outcome.linear_weights, outcome
        assert outcome.head_is_tied
        assert outcome.model_bytes - outcome.linear_bytes < 1.01 * outcome.head_bytes
        assert "sky" in outcome.text


def test_a_model_in_a_folder(tiny_model, capsys):
    arguments = ["--model", tiny_model, "--format", "int8,int3", "--tokens", "5", "--dtype", "f32"]
    assert cli.main(["demo", *arguments, "--prompt", "a [bold] \x1b[2J"]) == 0
    text = capsys.readouterr().out
    assert "Prompt: a [bold] \\x1b[2J" in text
    assert "\x1b" not in text
    assert "tied" not in text
    rows = [line.split() for line in text.splitlines()]
    bits = {row[0]: float(row[3]) for row in rows if len(row) == 7 and row[3][0].isdigit()}
    # With f32 scales: one for each of 1152 rows, or two for each group of 128.
    assert bits == {"original": 32, "int8": round(8 + 32 * 1152 / 163840, 2), "int3": 3.5}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--prompt", ""], "--prompt must give"), (["--tokens", "40"], "32 positions")],
)
def test_a_prompt_that_the_model_cannot_take(tiny_model, arguments, words, capsys):
    assert cli.main(["demo", "--model", tiny_model, *arguments]) == 1
    assert words in capsys.readouterr().err


def test_a_folder_without_a_model(tmp_path, capsys):
    assert cli.main(["demo", "--model", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert error.startswith("bitroof demo: error: --model")
    assert error.count("\n") == 1
