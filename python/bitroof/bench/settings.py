"""What a run measures, and how the command line spells it. Imports no torch."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

BITROOF = "bitroof"
QUANTIZER, PRODUCT, LORA = PARTS = ("quantizer", "product", "lora")  # bitroof's other entries
DENSE = "dense"
PEERS = ("torch", "scaled_mm", "int_mm", "humming", "comfy", "gemlite")
DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
DTYPE_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
MOST_ROW_COUNTS = 65536


class Shape(NamedTuple):
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.n}x{self.k}"


Workload = dict[Shape, tuple[int, ...]]
"""Each layer, and the row counts to run it at."""


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(r"([1-9][0-9]*)[xX]([1-9][0-9]*)", text)
    if not match:
        raise ValueError(f"a shape must be NxK with both positive, such as 4096x4096; got {text!r}")
    return Shape(int(match[1]), int(match[2]))


class Adapters(NamedTuple):
    number: int
    rank: int


def parse_adapters(text: str) -> Adapters:
    match = re.fullmatch(r"([1-9][0-9]{0,2})[xX]([1-9][0-9]{0,3})", text)
    if not match:
        raise ValueError(f"adapters must be COUNTxRANK, such as 4x32; got {text!r}")
    return Adapters(int(match[1]), int(match[2]))


def parse_rows(text: str) -> range:
    match = re.fullmatch(r"([1-9][0-9]*)(?:-([1-9][0-9]*)(?::([1-9][0-9]*))?)?", text)
    if not match:
        raise ValueError(
            f"rows must be M, FIRST-LAST or FIRST-LAST:STEP, all positive; got {text!r}"
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if not 0 <= (last - first) // step < MOST_ROW_COUNTS:
        raise ValueError(
            f"a range must ascend and hold at most {MOST_ROW_COUNTS} rows; got {text!r}"
        )
    return range(first, last + 1, step)


def _layers(shapes: str, *rows: int) -> Workload:
    return {parse_shape(shape): rows for shape in shapes.split()}


DECODE_ROWS = (1, 16, 64, 256)
SETS: dict[str, Workload] = {
    "decode": _layers("6144x4096 4096x4096 28672x4096 4096x14336", *DECODE_ROWS),
    "diffusion": _layers("3072x3072 12288x3072", 4608)
    | _layers("5120x5120 13824x5120 5120x13824", 32760),
    "cpu": _layers("4096x4096", 1, 16, 512),
    "llama-8b": _layers("4096x4096 1024x4096 14336x4096 4096x14336 128256x4096", *DECODE_ROWS),
    "llama-70b": _layers("10240x8192 8192x8192 57344x8192 8192x28672", *DECODE_ROWS),
    "flux": _layers("9216x3072 12288x3072 3072x12288 21504x3072 3072x15360 3072x64", 4608)
    | _layers("18432x3072", 1),
    "wan-14b": _layers("5120x5120 13824x5120 5120x13824 64x5120", 32760) | _layers("30720x5120", 1),
    "wan-1.3b": _layers("1536x1536 8960x1536 1536x8960", 32760),
    "quantizers": _layers("256x4096 256x12288", 16384),
    "awkward": _layers(
        "1216x12 1216x576 1216x3420 1216x4304 5472x7392 5472x10944 32x4096 32x188160", *DECODE_ROWS
    ),
}


def parse_set(text: str) -> Workload:
    name, _, rows = text.partition(":")
    if name not in SETS:
        raise ValueError(f"a set must be one of {', '.join(SETS)}; got {name!r}")
    return dict.fromkeys(SETS[name], tuple(parse_rows(rows))) if rows else SETS[name]


def choose_workload(
    sets: Sequence[Workload], shapes: Sequence[Shape], rows: Iterable[range]
) -> Workload:
    """The given shapes, or else the sets; at the given rows, or else at their own."""
    workload: Workload = dict.fromkeys(shapes, DECODE_ROWS)
    for layers in () if shapes else sets:
        workload |= {s: tuple(sorted({*own, *workload.get(s, ())})) for s, own in layers.items()}
    counts = tuple(sorted({count for span in rows for count in span}))
    return {shape: counts or own for shape, own in workload.items()}


@dataclass(frozen=True)
class Format:
    """A name, a group size unless that is the default, whether to rotate, and x's mode."""

    name: str
    group_size: int | None = None
    rotate: bool = True
    activations: str = "float"

    def __str__(self) -> str:
        group = f":g{self.group_size}" if self.group_size else ""
        mode = "" if self.activations == "float" else f"+{self.activations}"
        return self.name + group + ("" if self.rotate else ":norot") + mode


def parse_format(text: str) -> Format:
    """Splits the text. Whether the name exists is for the quantizer to say."""
    match = re.fullmatch(r"([a-z0-9-]+)(?::g([1-9][0-9]*))?(:norot)?(?:\+([a-z0-9]+))?", text)
    if not match:
        raise ValueError(
            f"a format must be NAME[:gSIZE][:norot][+MODE], such as int4:g64; got {text!r}"
        )
    return Format(match[1], int(match[2]) if match[2] else None, not match[3], match[4] or "float")


FEW_ROW_FORMATS = "int4 int8 fp8"
MANY_ROW_FORMATS = (
    "int8-convrot+int8 orbit4+orbit4 orbit2+orbit4 fp8+fp8 int8 fp8 int4 orbit4:norot"
)


def default_formats(workload: Workload, device: str) -> list[Format]:
    """Quantized activations join in where the GPU's arithmetic limits speed."""
    many = device != "cpu" and any(min(rows) >= 4096 for rows in workload.values())
    return list(map(parse_format, (MANY_ROW_FORMATS if many else FEW_ROW_FORMATS).split()))


@dataclass(frozen=True)
class Settings:
    workload: Workload
    formats: tuple[Format, ...]
    device: str
    dtype: str = "bf16"
    peers: tuple[str, ...] = PEERS
    kernel: str | None = None
    between: bool = False
    host: bool = True
    footprint_bytes: int | None = None
    """Of the copies of each weight. None: enough to defeat the device's caches."""
    seconds: float = 0.35
    """Spent on each figure that is not timed in a graph."""
    lora: Adapters | None = None
    plan_as: str | None = None
