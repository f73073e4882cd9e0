"""The programs in examples/ and benchmarks/, on tiny models. CTest runs examples/linear.c."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tiny_models import flux, llama, quantized_layers, word_tokenizer

ROOT = Path(__file__).parent.parent
WORDS = ["?", "a", "b", "c"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a program in an empty folder, and returns its variables and what it printed."""
    pytest.importorskip("accelerate")

    def run(program, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / program).parent)
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        return runpy.run_path(str(ROOT / program), run_name="__main__"), capsys.readouterr().out

    return run


@pytest.fixture
def chat_model(tmp_path):
    tokenizer = word_tokenizer(WORDS)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "model")
    llama(vocab_size=len(WORDS)).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_llm(run, chat_model):
    variables, text = run(
        "examples/llm.py", "--model", chat_model, "--tokens", 5, "--prompt", "a b"
    )
    assert len(quantized_layers(variables["model"])) == 14
    assert variables["tokens"].shape == (1, 7)
    assert "MB" in text


def test_lora(run, chat_model):
    pytest.importorskip("peft")
    variables, text = run("examples/lora.py", "--model", chat_model, "--text", "a b c a c b")
    first, *_, last, loaded = map(float, re.findall(r"loss ([0-9.]+)", text))
    assert loaded <= last + 0.01 < 0.8 * first
    assert len(quantized_layers(variables["model"])) == 14


def test_diffusion(run, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    import transformers

    clip = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=32, intermediate_size=32, num_hidden_layers=1, eos_token_id=0
    )
    t5 = transformers.T5Config(vocab_size=4, d_model=32, d_kv=4, d_ff=32, num_layers=1)
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, shift_factor=0.0),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=word_tokenizer(WORDS, model_max_length=8),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=word_tokenizer(WORDS),
        transformer=flux(),
    ).save_pretrained(tmp_path / "model")
    variables, _ = run("examples/diffusion.py", "--model", "model", "--size", 8, "--steps", 1)
    layers = quantized_layers(variables["pipeline"].transformer).values()
    assert sum(layer.activations == "int8" for layer in layers) == 17
    image = variables["result"].images[0]
    assert image.size == (8, 8)
    assert all(low < high for low, high in image.getextrema())
    assert (tmp_path / "image.png").is_file()


def test_the_quality_table(run, chat_model, tmp_path):
    (tmp_path / "text").write_text("a b c c " * 130)
    arguments = ["--model", chat_model, "--text", "text", "--windows", 1, "--rounds", 1]
    text = run("benchmarks/quality.py", *arguments, "--formats", "int8+int8", "int2:32")[1]
    rows = {row[0]: row[1:] for row in map(str.split, text.splitlines()[-3:])}
    assert [rows[name][0] for name in ("original", "int2:32")] == ["32.00", "4.00"]
    tokens = torch.tensor([[1, 2, 3, 3] * 128])
    loss = llama(vocab_size=len(WORDS))(tokens, labels=tokens).loss
    assert float(rows["original"][2]) == pytest.approx(loss.exp().item(), abs=1e-3)
    assert (
        float(rows["original"][3]) == 0 <= float(rows["int8+int8"][3]) < float(rows["int2:32"][3])
    )


def test_the_block_benchmark(run):
    pytest.importorskip("diffusers")
    arguments = ["--tiny", "--samples", 1, "--formats", "int8+int8"]
    text = run("benchmarks/diffusion_blocks.py", *arguments)[1]
    errors = [float(error) for error in re.findall(r"int8\+int8 .* ([0-9.]+)%", text)]
    assert len(errors) == 3
    assert all(0 < error < 5 for error in errors)


def test_the_interface_benchmark(run):
    text = run("benchmarks/interfaces.py", "--device", "cpu", "--shape", 8, 64, "--rows", 3)[1]
    rows = [line for line in text.splitlines() if re.search(r"( +[0-9]+){4}", line)]
    assert [len(re.findall(r" [0-9]+\b", row)) for row in rows] == [4, 6, 6, 6, 6, 5, 5]
