"""Draws an image with a diffusion transformer whose weights and activations are INT8.

Needs `pip install "bitroof[diffusers,transformers]"`. The default model is a large download.
"""

import argparse

import torch
from diffusers import DiffusionPipeline, PipelineQuantizationConfig

from bitroof import BitroofConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="black-forest-labs/FLUX.1-schnell")
parser.add_argument("--prompt", default="A tin roof in the rain")
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--output", default="image.png")
options = parser.parse_args()

# ConvRot spreads the outliers of each token, so that its activations survive 8 bits.
config = BitroofConfig("int8-convrot", activations="int8")
pipeline = DiffusionPipeline.from_pretrained(
    options.model,
    quantization_config=PipelineQuantizationConfig(quant_mapping={"transformer": config}),
    dtype=torch.bfloat16,
)
if torch.cuda.is_available():
    pipeline.enable_model_cpu_offload()  # one component on the GPU at a time

result = pipeline(
    options.prompt,
    height=options.size,
    width=options.size,
    num_inference_steps=options.steps,
    generator=torch.Generator().manual_seed(0),
)
result.images[0].save(options.output)
print(f"Wrote {options.output}")
