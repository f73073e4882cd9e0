"""BitroofConfig. Importing this teaches transformers and diffusers to load and save such models."""

import importlib
import importlib.util
import warnings

from bitroof.huggingface.config import BitroofConfig

__all__ = ["BitroofConfig"]

for _library in ("transformers", "diffusers"):
    if importlib.util.find_spec(_library) is not None:
        try:
            importlib.import_module(f"{__name__}.for_{_library}")
        except (ImportError, RuntimeError) as error:  # one broken library must not stop the other
            warnings.warn(f"BitroofConfig is not available in {_library}: {error}", stacklevel=2)
