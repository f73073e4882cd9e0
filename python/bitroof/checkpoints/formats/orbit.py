"""OrbitQuant's artifacts: rotated codebook layers, and the int4 of its AdaLN layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from bitroof.checkpoints.layer import Layer, positive, unsupported
from bitroof.codebooks import lloyd_max
from bitroof.layout import FLOAT_DTYPES, ceil_div
from bitroof.transforms import OrbitRotation
from bitroof.weight import Weight

_INDICES = "packed_weight_indices"


class Orbit(Layer):
    markers = (_INDICES,)
    parts = (_INDICES, "row_norms")
    methods = ("orbitquant",)
    transposes_conv1d = True

    @property
    def label(self) -> str:
        bits = self._stated_bits()
        return "OrbitQuant" if bits is None else f"OrbitQuant {bits}-bit"

    def read(self, n: int, k: int) -> Weight:
        config = self.config()
        for key, known in (("rotation", "rpbh"), ("codebook", "lloyd_max")):
            if config.get(key, known) != known:
                raise unsupported(f"OrbitQuant with the {key} {config[key]!r}")
        norms = self.grid("row_norms", n, 1)
        stored = 8 * torch.Size(self.shape(_INDICES)).numel() // (n * k)
        bits = self._stated_bits() or min(max(stored, positive(config, "weight_bits")), 8)
        return Weight.codebook(
            self.take(_INDICES, [torch.uint8], (ceil_div(n * k * bits, 8),)),
            norms,
            self._centroids(config, k, bits),
            bits=bits,
            shape=(n, k),
            transform=self._rotation(config, k),
        )

    def _stated_bits(self) -> int | None:
        """Without a manifest, some layers may be wider than the config says."""
        manifest = self.source.beside("orbitquant_manifest.json")
        if not manifest:
            return None
        widths = manifest.get("module_bits")
        default = positive(manifest, "weight_bits")
        return positive(widths if isinstance(widths, dict) else {}, self.prefix[:-1], default)

    def _stored(self, file: str, prefix: str, part: str) -> Layer | None:
        source = self.source.companion(f"orbitquant_{file}.safetensors")
        return Layer(source, prefix) if source and prefix + part in source.entries else None

    def _centroids(self, config: dict[str, Any], k: int, bits: int) -> Tensor:
        if stored := self._stored("codebooks", f"dim{k}_bits{bits}.", "centroids"):
            return stored.take("centroids", FLOAT_DTYPES, (1 << bits,))
        if (version := config.get("codebook_version", 1)) != 2:
            raise unsupported(
                f"OrbitQuant with codebook_version {version!r} and no dim{k}_bits{bits}.centroids "
                "in orbitquant_codebooks.safetensors"
            )
        return lloyd_max(k, bits)[0]

    def _rotation(self, config: dict[str, Any], k: int) -> OrbitRotation:
        seed = config.get("rotation_seed", 0)
        if type(seed) is not int:
            raise ValueError(f"rotation_seed must be an integer, got {seed!r:.80}")
        paper = config.get("block_size", "paper") == "paper"
        block = k & -k if paper else positive(config, "block_size")
        drawn = OrbitRotation.from_seed(k, seed % 2**32, block=block)
        stored = self._stored("rotations", f"dim{k}_seed{seed}_block{block}.", "signs")
        if stored is None:
            return drawn
        take = functools.partial(stored.take, dtypes=[torch.int64, torch.int32, torch.int8])
        given = OrbitRotation(take("permutation"), take("signs"), block)
        pairs = (given.gather, drawn.gather), (given.column_scale, drawn.column_scale)
        # Layers share the tensors of a drawn rotation.
        same = all(a is not None and b is not None and torch.equal(a, b) for a, b in pairs)
        return drawn if same else given


class OrbitAdaLn(Layer):
    markers = ("packed_weight",)
    parts = ("packed_weight", "scales")
    methods = ("orbitquant",)
    transposes_conv1d = True
    keeps_float_activations = True
    label = "OrbitQuant AdaLN int4"

    def read(self, n: int, k: int) -> Weight:
        size = positive(self.config(), "adaln_group_size", 64)
        groups = ceil_div(k, size)
        if groups * size % 2:
            raise unsupported(f"OrbitQuant AdaLN with the odd group size {size}")
        scale = self.grid("scales", n, groups)
        codes = self.take("packed_weight", [torch.uint8], (n * groups * size // 2,)).view(n, -1)
        return Weight.affine(codes, scale, shape=(n, k), group_size=size, zero_point=8)
