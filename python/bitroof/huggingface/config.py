"""The settings that from_pretrained takes, and that config.json keeps."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from bitroof import ops
from bitroof.convert import Activations, check_recipe
from bitroof.selection import patterns_of

# The two mixins have the same methods, and each library accepts the other's.
try:
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError:
    if not TYPE_CHECKING:
        try:
            from diffusers.quantizers.quantization_config import QuantizationConfigMixin
        except ImportError:
            raise ImportError("BitroofConfig needs transformers or diffusers") from None

NAME = "bitroof"


class Method(str, enum.Enum):
    """diffusers reads `quant_method.value`."""

    BITROOF = NAME


class BitroofConfig(QuantizationConfigMixin):
    """Quantizes the linear layers of a model's repeated blocks while `from_pretrained` loads them.

    Embeddings, heads, routers, tied weights and what the model keeps in float32 stay dense.

    Args:
        format, activations, skip, group_size, seed: As for `bitroof.quantize_model`.
        include: Patterns for further modules to quantize, such as "lm_head".
    """

    def __init__(
        self,
        format: str = "int8",
        *,
        activations: Activations = "float",
        skip: Iterable[str] | str = (),
        include: Iterable[str] | str = (),
        group_size: int | None = None,
        seed: int = 0,
        quant_method: str = NAME,
    ) -> None:
        if quant_method != NAME:
            raise ValueError(f"quant_method must be {NAME!r}, got {quant_method!r}")
        # A saved config.json has its keys sorted, so it keeps the patterns' order as pairs.
        if isinstance(activations, list):
            activations = dict(activations)
        check_recipe(format, group_size, activations)
        ops.require_int("seed", seed, 0)
        self.quant_method = Method.BITROOF  # type: ignore[assignment]
        self.format = format
        self.activations = dict(activations) if isinstance(activations, Mapping) else activations
        self.skip = patterns_of("skip", skip)
        self.include = patterns_of("include", include)
        self.group_size = group_size
        self.seed = seed

    def to_dict(self) -> dict[str, Any]:
        settings = {**super().to_dict(), "quant_method": NAME}
        if isinstance(self.activations, dict):
            settings["activations"] = [list(pair) for pair in self.activations.items()]
        return settings
