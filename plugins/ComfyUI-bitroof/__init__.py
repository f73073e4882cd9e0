"""Runs ComfyUI's INT8, ConvRot and FP8 layers on bitroof. It adds no nodes to workflows."""

import logging

from bitroof.hosts import comfy

comfy.install()
logging.info("bitroof is now comfy-kitchen's first backend")

NODE_CLASS_MAPPINGS: dict[str, type] = {}
