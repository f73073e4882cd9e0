"""Low-bit linear layers for NVIDIA GPUs and CPUs."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitroof import hosts as hosts
    from bitroof import testing as testing
    from bitroof.checkpoints.loading import load as load
    from bitroof.checkpoints.saving import save as save
    from bitroof.convert import dequantize_model as dequantize_model
    from bitroof.convert import quantize_model as quantize_model
    from bitroof.functional import Plan as Plan
    from bitroof.functional import linear as linear
    from bitroof.functional import plan as plan
    from bitroof.functional import quantize_activations as quantize_activations
    from bitroof.huggingface import BitroofConfig as BitroofConfig
    from bitroof.module import Linear as Linear
    from bitroof.ops import cuda_architectures as cuda_architectures
    from bitroof.parallel import parallelize as parallelize
    from bitroof.quantizers import FORMATS as FORMATS
    from bitroof.quantizers import quantize as quantize
    from bitroof.shared_input import QuantizedActivations as QuantizedActivations
    from bitroof.transforms import ConvRot as ConvRot
    from bitroof.transforms import OrbitRotation as OrbitRotation
    from bitroof.transforms import Transform as Transform
    from bitroof.weight import Weight as Weight

__version__ = "0.3.0"

_EXPORTS = {
    "checkpoints.loading": ["load"],
    "checkpoints.saving": ["save"],
    "convert": ["dequantize_model", "quantize_model"],
    "functional": ["Plan", "linear", "plan", "quantize_activations"],
    "hosts": [],
    "module": ["Linear"],
    "ops": ["cuda_architectures"],
    "parallel": ["parallelize"],
    "quantizers": ["FORMATS", "quantize"],
    "shared_input": ["QuantizedActivations"],
    "testing": [],
    "transforms": ["ConvRot", "OrbitRotation", "Transform"],
    "weight": ["Weight"],
}
__all__ = ["hosts", "testing", *(name for names in _EXPORTS.values() for name in names)]


def _import_exports() -> None:
    for module_name, names in _EXPORTS.items():
        module = importlib.import_module(f"bitroof.{module_name}")
        globals().update({name: getattr(module, name) for name in names})


# Importing torch takes seconds, which `bitroof --help` should not spend.
if "torch" in sys.modules:
    _import_exports()
if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "BitroofConfig":  # which imports transformers and diffusers
            return importlib.import_module("bitroof.huggingface").BitroofConfig
        if name not in __all__:
            raise AttributeError(f"module 'bitroof' has no attribute {name!r}")
        _import_exports()
        return globals()[name]
