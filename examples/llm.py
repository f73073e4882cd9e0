"""Quantizes a chat model while it loads, saves it, loads the saved copy, and asks it something.

Needs `pip install "bitroof[transformers]"`.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitroof import BitroofConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--format", default="int8")
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--tokens", type=int, default=48)
parser.add_argument("--output", default="quantized-llm", help="a folder for the saved model")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

config = BitroofConfig(options.format)
model = AutoModelForCausalLM.from_pretrained(
    options.model, quantization_config=config, device_map=device
)
model.save_pretrained(options.output)
del model

# The folder's config.json names bitroof, which importing BitroofConfig has registered.
model = AutoModelForCausalLM.from_pretrained(options.output, device_map=device)
print(f"{options.output}: {model.get_memory_footprint() / 1e6:.1f} MB")

tokenizer = AutoTokenizer.from_pretrained(options.model)
turn = [{"role": "user", "content": options.prompt}]
prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt.to(device), max_new_tokens=options.tokens, do_sample=False)
print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
