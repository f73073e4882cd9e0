"""What a weight does to each row of x before the product."""

from __future__ import annotations

import weakref
from typing import Literal

import torch
from torch import Tensor

from bitroof import ops
from bitroof.layout import CONVROT, HADAMARD, NO_ROTATION, largest_hadamard_block

Rotation = Literal["convrot", "hadamard"]
ROTATIONS: dict[Rotation | None, int] = {
    None: NO_ROTATION,
    "convrot": CONVROT,
    "hadamard": HADAMARD,
}


class Transform:
    """`z = x[..., gather] * column_scale`, then an orthonormal rotation of each `block` values.

    Every step is optional. `gather` is a permutation of range(K).
    """

    def __init__(
        self,
        *,
        gather: Tensor | None = None,
        column_scale: Tensor | None = None,
        rotation: Rotation | None = None,
        block: int = 0,
    ) -> None:
        if rotation not in ROTATIONS:
            raise ValueError(f'rotation must be "convrot", "hadamard" or None, got {rotation!r}')
        ops.require_int("block", block, 0)
        if block and rotation is None:
            raise ValueError(f"block needs a rotation, got block={block} and none")
        if column_scale is not None:
            ops.require_tensor("column_scale", column_scale)
        self.gather = None if gather is None else checked_permutation(gather)
        self.column_scale = column_scale
        self.rotation = rotation
        self.block = block

    def __repr__(self) -> str:
        steps = [name for name in ("gather", "column_scale") if getattr(self, name) is not None]
        if self.rotation is not None:
            steps.append(f"{self.rotation} {self.block}")
        return f"{type(self).__name__}({', '.join(steps)})"


class ConvRot(Transform):
    """ConvRot's rotation of each run of `block` features, a power of 4."""

    def __init__(self, block: int = 256) -> None:
        super().__init__(rotation="convrot", block=block)


class OrbitRotation(Transform):
    """OrbitQuant's permuted block Hadamard rotation.

    `block` defaults to the largest power of 2, up to 65536, that divides K.
    """

    def __init__(self, permutation: Tensor, signs: Tensor, block: int | None = None) -> None:
        ops.require_tensor("permutation", permutation)
        ops.require_tensor("signs", signs)
        if not signs.is_meta and not bool(((signs == 1) | (signs < 0) & (signs == -1)).all()):
            raise ValueError(f"signs must all be 1 or -1, got {signs.unique()[:8].tolist()}")
        k = permutation.numel()
        super().__init__(
            gather=permutation,
            column_scale=signs.to(torch.int8),
            rotation="hadamard",
            block=largest_hadamard_block(k) if block is None else block,
        )

    @classmethod
    def from_seed(
        cls, k: int, seed: int = 0, *, block: int | None = None, device: torch.device | str = "cpu"
    ) -> OrbitRotation:
        """The rotation that OrbitQuant draws. Weights with the same K and seed share tensors."""
        ops.require_int("k", k, 1)
        ops.require_int("seed", seed, 0)
        device = torch.empty(0, device=device).device  # with its index
        permutation = _permutations.get((k, seed, device))
        signs = _signs.get((k, seed, device))
        if permutation is None or signs is None:
            generator = torch.Generator().manual_seed(seed % 2**32)
            with torch.inference_mode(False):  # a later user may need gradients
                permutation = torch.randperm(k, generator=generator, device="cpu")
                signs = torch.randint(0, 2, (k,), generator=generator, device="cpu") * 2 - 1
                permutation = _permutations[k, seed, device] = permutation.to(device, torch.int32)
                signs = _signs[k, seed, device] = signs.to(device, torch.int8)
        return cls(permutation, signs, block)


_Drawn = weakref.WeakValueDictionary[tuple[int, int, torch.device], Tensor]
_permutations: _Drawn = weakref.WeakValueDictionary()
_signs: _Drawn = weakref.WeakValueDictionary()


def checked_permutation(gather: Tensor) -> Tensor:
    ops.require_tensor("gather", gather)
    if gather.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"gather must be int32 or int64, got {gather.dtype}")
    if gather.ndim != 1:
        raise ValueError(f"gather must be 1-D, got shape {list(gather.shape)}")
    if not gather.is_meta:
        k = gather.numel()
        seen = gather.new_zeros(k + 2, dtype=torch.bool)  # with a place at each end for strays
        present = seen.index_fill_(0, gather.long().clamp(-1, k) + 1, True)[1:-1]
        if not bool(present.all()):
            raise ValueError(
                f"gather must be a permutation of range({k}), "
                f"got one without {int((~present).nonzero()[0])}"
            )
    return gather.to(torch.int32)
