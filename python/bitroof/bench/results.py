"""What a run found, as the JSON file holds it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from bitroof.bench.settings import BITROOF, PARTS, Shape
from bitroof.files import replacing

SCHEMA = 1

Status = Literal["ok", "wrong", "unsupported", "failed"]


@dataclass
class Result:
    """One contender on one layer at one row count. Only an "ok" result has times."""

    format: str
    n: int
    k: int
    m: int
    contender: str
    status: Status = "ok"
    reason: str | None = None
    caveat: str | None = None
    kernel: str | None = None
    error: float | None = None
    tolerance: float | None = None
    us: float | None = None
    between_us: float | None = None
    roofline_us: float | None = None
    method: str | None = None
    weight_bytes: int | None = None
    copies: int | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.n, self.k)


@dataclass
class HostTime:
    """Microseconds of the calling thread per call."""

    format: str
    bias: bool
    nn_linear: float
    bitroof_module: float
    bitroof_function: float


@dataclass
class Accuracy:
    """Relative RMS errors against float64: with the quantized weight, and in total."""

    format: str
    n: int
    k: int
    normal: float | None
    normal_total: float | None
    outliers: float | None
    outliers_total: float | None


@dataclass
class Report:
    environment: dict[str, Any]
    settings: dict[str, Any]
    ceilings: dict[str, float]
    absent_peers: dict[str, str]
    results: list[Result] = field(default_factory=list)
    host: list[HostTime] = field(default_factory=list)
    accuracy: list[Accuracy] = field(default_factory=list)
    complete: bool = False
    schema: int = SCHEMA

    def bitroof_statuses(self) -> set[Status]:
        return {result.status for result in self.results if result.contender == BITROOF}

    def bitroof_is_faulty(self) -> bool:
        own = (result for result in self.results if result.contender in (BITROOF, *PARTS))
        return any(result.status in ("wrong", "failed") for result in own)

    def write_json(self, path: Path) -> None:
        text = json.dumps(asdict(self), indent=1, allow_nan=False)
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
