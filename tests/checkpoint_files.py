"""Small models and checkpoint files for the tests of load, save and the command line."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

GOLDEN = Path(__file__).parent / "golden"
NO_LAYER = (
    "fp8_tables",
    "orbit_codebooks",
    "orbit_rotations",
    "orbit_act",
    "orbit_w4a4",
    "comfy_w4a8_uniform",
    "quanto_awq",
    "quanto_marlin",
    "quanto_unpack",
)
VECTORS = sorted(
    path.stem for path in GOLDEN.glob("*.safetensors") if not path.stem.startswith(NO_LAYER)
)
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def read(path):
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata()


def linears(dtype=torch.float32, device="meta", **layers):
    """Each layer is (N, K) or (N, K, has a bias)."""
    modules = {
        name: nn.Linear(k, n, any(bias), dtype=dtype, device=device)
        for name, (n, k, *bias) in layers.items()
    }
    return nn.ModuleDict(modules)


def as_bytes(tensor):
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8)


def assert_same_bytes(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(as_bytes(tensor), as_bytes(second[name])), name


def awkward_model():
    """Odd sizes, a shared layer, a tie, and buffers of several dtypes."""
    model = linears(torch.bfloat16, "cpu", a=(5, 200, True), b=(16, 64), lm_head=(7, 3))
    model.update({"again": model.a, "embed": nn.Embedding(7, 3), "norm": nn.BatchNorm1d(3)})
    model.lm_head.weight = model.embed.weight
    model.register_buffer("mask", torch.rand(3, 5).T > 0.5)
    model.register_buffer("nothing", torch.empty(0, 2))
    return model


def json_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def write_folder(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def write_gguf(path, tensors, architecture="toy", **integers):
    """Each tensor is a float tensor, or (bytes [N, bytes in a row], type)."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in integers.items():
        writer.add_uint32(f"{architecture}.attention.{key}", value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.numpy(), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Vector:
    """A golden layer, with the config that its library would have saved beside it."""

    def __init__(self, name):
        self.name = name
        self.all, self.info = read(GOLDEN / f"{name}.safetensors")
        self.n, self.k = int(self.info["N"]), int(self.info["K"])
        self.dtype = DTYPES[self.info["dtype"]]
        self.tensors = {key: t for key, t in self.all.items() if key.startswith("layer.")}
        if name.startswith("orbit"):
            parts = ("packed_weight_indices", "row_norms", "packed_weight", "scales", "bias")
            self.tensors = {f"layer.{part}": self.all[part] for part in parts if part in self.all}
        self.config = self._config()

    def _config(self):
        numbers = {key: int(text) for key, text in self.info.items() if text.lstrip("-").isdigit()}
        bits, group = numbers.get("bits", 4), numbers.get("group")
        scheme = {"num_bits": bits, "group_size": group}
        scheme["symmetric"] = self.info.get("symmetric") == "true"
        return {
            "autoawq": {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": group},
            "gptq": {"quant_method": "gptq", "bits": bits, "group_size": group},
            "ct_pack": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {"group_0": {"weights": scheme}},
            },
            "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "orbit_adaln": {"quant_method": "orbitquant", "adaln_group_size": group},
            "orbit_weight": {"quant_method": "orbitquant", "weight_bits": bits, **numbers},
        }.get(self.info["format"])

    def model(self, device="meta"):
        return linears(self.dtype, device, layer=(self.n, self.k, "layer.bias" in self.tensors))

    def write(self, folder):
        if self.name.startswith("gguf"):
            blocks = self.all["blocks"], self.info["type"]
            return write_gguf(folder / "model.gguf", {"layer.weight": blocks})
        write_folder(folder, self.tensors, self.config)
        if self.info.get("codebook_version") == "1":
            table = {f"dim{self.k}_bits{self.info['bits']}.centroids": self.all["centroids"]}
            save_file(table, folder / "orbitquant_codebooks.safetensors")
        return folder
