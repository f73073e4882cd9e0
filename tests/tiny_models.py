"""Random transformers and diffusers models of a few thousand weights, and their inputs."""

import copy

import pytest
import torch

import bitroof


def llama(**changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes | heads | changes, eos_token_id=None)
    return _seeded(transformers.LlamaForCausalLM, config)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=96, n_positions=32, n_embd=64, n_layer=2, n_head=4)
    return _seeded(transformers.GPT2LMHeadModel, config)


def flux():
    diffusers = pytest.importorskip("diffusers")
    return _seeded(
        diffusers.FluxTransformer2DModel,
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )


def word_tokenizer(words, **options):
    """The first word stands for unknown ones, and pads."""
    tokenizers = pytest.importorskip("tokenizers")
    numbers = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token=words[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    kind = pytest.importorskip("transformers").PreTrainedTokenizerFast
    return kind(tokenizer_object=core, pad_token=words[0], **options)


def _seeded(kind, *args, **kwargs):
    torch.manual_seed(0)
    model = kind(*args, **kwargs).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # transformers starts them at zero, which would hide their loss
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def inputs(model, device="cpu", length=7):
    generator = torch.Generator().manual_seed(1)
    if "Flux" not in type(model).__name__:
        return {"input_ids": torch.randint(96, (2, length), generator=generator).to(device)}
    shapes = {
        "hidden_states": (2, length, 16),
        "encoder_hidden_states": (2, 5, 32),
        "pooled_projections": (2, 32),
        "timestep": (2,),
        "img_ids": (length, 3),
        "txt_ids": (5, 3),
    }
    return {
        name: torch.rand(shape, generator=generator).to(device, model.dtype)
        for name, shape in shapes.items()
    }


@torch.no_grad()
def run(model, device="cpu", **options):
    return model(**inputs(model, device, **options))[0].cpu()


def quantized_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, bitroof.Linear)}


def with_rounded_weights(dense, names, format, **options):
    """A dense copy whose named layers hold what quantizing makes of them."""
    model = copy.deepcopy(dense)
    for name in names:
        layer = model.get_submodule(name)
        matrix = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
        matrix.copy_(bitroof.quantize(matrix, format, **options).dequantize())
    return model
