"""Sorts a checkpoint's tensors into quantized layers and plain tensors."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator

from bitroof.checkpoints.formats.block_fp8 import BlockFp8
from bitroof.checkpoints.formats.bnb import Bnb
from bitroof.checkpoints.formats.comfy import HEADER_KEY, Comfy, ScaledFp8
from bitroof.checkpoints.formats.compressed import Compressed
from bitroof.checkpoints.formats.ggml import Ggml
from bitroof.checkpoints.formats.gptq import GptqOrAwq
from bitroof.checkpoints.formats.native import Native, StateDict
from bitroof.checkpoints.formats.orbit import Orbit, OrbitAdaLn
from bitroof.checkpoints.formats.quanto import Quanto
from bitroof.checkpoints.layer import Layer, unsupported
from bitroof.checkpoints.locate import parse_object
from bitroof.checkpoints.source import DENSE_DTYPES, DTYPES, Entry, Source, check_names
from bitroof.weight import Weight

_REFUSED = {
    "SCB": "bitsandbytes LLM.int8",
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "wscales": "Nunchaku SVDQuant",
    "weight_global_scale": "compressed-tensors nvfp4-pack-quantized",
    "weight_s_channel": "ComfyUI asym_w4a8_int8 or w6a8_int8",
    "weight_scale_2": "nvfp4 without ComfyUI's options, as from ModelOpt",
    "_weight_qdata": "torchao",
}
_METHODS = (
    *("awq", "bitsandbytes", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "orbitquant"),
    *("bitroof", "quanto", None),
)
# Dense models use these names too, so they mark a format only on integers.
_COMMON_NAMES = ("W_q", "q_weight", "qweight", "packed_weight", "trellis")
SCALES = ("weight_scale", "scale_weight")
# They serve quantized activations only.
_IGNORED = {
    *("input_scale", "scale_input", "input_zero_point", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "scaled_fp8"),
}


class Refused(Layer):
    markers = parts = tuple(_REFUSED)

    @property
    def label(self) -> str:
        return _REFUSED[next(filter(self.has, self.markers))]

    def read(self, n: int, k: int) -> Weight:
        raise unsupported(self.label)


# In order of precedence. The first three need nothing from a config.
_READERS = (Native, Comfy, Quanto, Refused, Bnb, Orbit, OrbitAdaLn, GptqOrAwq, Compressed, BlockFp8)


@dataclasses.dataclass(frozen=True)
class Contents:
    layers: dict[str, Layer]  # by the name of the dense weight
    plain: dict[str, Entry]


def is_ignored(name: str) -> bool:
    return name.rpartition(".")[2] in _IGNORED


def detect(source: Source) -> Contents:
    found: dict[str, Layer] = {}
    for layer in _candidates(source):
        found.setdefault(layer.name, layer)
    claimed = {key for layer in found.values() for key in layer.keys}
    plain = {name: entry for name, entry in source.entries.items() if name not in claimed}
    return Contents(found, plain)


def _prefixes(source: Source, part: str) -> Iterator[str]:
    return (name.removesuffix(part) for name in source.entries if name.endswith("." + part))


def _candidates(source: Source) -> Iterator[Layer]:
    described: list[Layer] = [*_header_layers(source)]
    marked = [
        reader(source, prefix)
        for reader in _READERS
        for marker in reader.markers
        for prefix in _prefixes(source, marker)
        if marker not in _COMMON_NAMES or source.entries[prefix + marker].dtype[0] in "IU"
    ]
    described += [layer for layer in marked if type(layer) in _READERS[:3]]
    states = (StateDict(source, prefix) for prefix in _prefixes(source, "codes"))
    described += [layer for layer in states if layer.has("_extra_state")]
    described += [Ggml(source, name) for name, e in source.entries.items() if e.dtype not in DTYPES]
    # A file that describes itself may well lie beside another model's config.
    method = None if described else source.config.get("quant_method")
    if method not in _METHODS:
        raise unsupported(f"with the quant_method {method!r}")
    yield from described
    yield from marked
    for prefix in _prefixes(source, "weight"):
        entry = source.entries[prefix + "weight"]
        scaled = any(prefix + part in source.entries for part in SCALES)
        fp8_matrix = entry.dtype in ("F8_E4M3", "F8_E5M2") and len(entry.shape) == 2
        if entry.dtype in DENSE_DTYPES or not (scaled or fp8_matrix):
            continue
        if method == "compressed-tensors":
            yield Compressed(source, prefix)
        elif method in ("fp8", "fbgemm_fp8") and not scaled:
            yield BlockFp8(source, prefix)  # which will miss its scale
        else:
            yield ScaledFp8(source, prefix)


def _header_layers(source: Source) -> Iterator[Comfy]:
    if HEADER_KEY not in source.metadata:
        return
    layers = parse_object(source.metadata[HEADER_KEY], HEADER_KEY).get("layers")
    if not isinstance(layers, dict):
        raise ValueError(f"{HEADER_KEY} must have an object of layers, got {layers!r:.80}")
    check_names(layers)
    # Tools add and strip key prefixes without rewriting the header.
    extra, lacking = match_names({f"{name}.weight" for name in layers}, source.entries)
    for name, options in layers.items():
        prefix = f"{lacking}{name.removeprefix(extra)}."
        yield Comfy(source, prefix, options if isinstance(options, dict) else {"format": options})


def _count_prefixes(names: Iterable[str], endings: Collection[str]) -> collections.Counter[str]:
    return collections.Counter(
        name[:start]
        for name in names
        for start in (0, *(index + 1 for index, letter in enumerate(name) if letter == "."))
        if name[start:] in endings
    )


def match_names(first: Collection[str], second: Collection[str]) -> tuple[str, str]:
    """The prefixes, at most one of them not empty, without which the most names agree."""
    counts = {(prefix, ""): count for prefix, count in _count_prefixes(first, second).items()}
    counts |= {("", prefix): count for prefix, count in _count_prefixes(second, first).items()}
    most = max(counts.values(), default=0)
    best = [pair for pair, count in counts.items() if count == most]
    if not best or ("", "") in best:
        return "", ""
    if len(best) > 1:
        choices = ", ".join(repr("".join(pair)) for pair in best[:4])
        raise ValueError(f"the tensors' names fit under several prefixes, so give one: {choices}")
    return best[0]
