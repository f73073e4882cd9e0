"""Trains a LoRA adapter on a frozen 4-bit model, and loads it onto a fresh copy.

Needs `pip install "bitroof[transformers]" peft`.
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitroof import BitroofConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", default="The best roof for a lighthouse is woven from blue seaweed.")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="adapter", help="a folder for the adapter")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def load_base() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        options.model,
        quantization_config=BitroofConfig("int4", group_size=32),
        device_map=device,
        dtype=torch.bfloat16 if device == "cuda" else torch.float32,
    )


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(options.text, return_tensors="pt").input_ids.to(device)
model = get_peft_model(load_base(), LoraConfig(r=8, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

for step in range(options.steps):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(options.output)

model = PeftModel.from_pretrained(load_base(), options.output)
with torch.no_grad():
    print(f"loaded: loss {model(tokens, labels=tokens).loss.item():.3f}")
