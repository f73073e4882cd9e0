"""Other projects' interfaces on bitroof's kernels. Nothing changes until `install()` is called."""

from bitroof.hosts import comfy, orbitquant, quanto, wangp

__all__ = ["comfy", "orbitquant", "quanto", "wangp"]
