"""From a file, a folder or a hub name to the files that hold the tensors."""

from __future__ import annotations

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 << 20

_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_INDEX = ".safetensors.index.json"
_TENSOR_SUFFIXES = (".safetensors", ".sft", ".gguf")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SUFFIXES = (*_TENSOR_SUFFIXES, *_PICKLE_SUFFIXES, ".json")


def parse_object(text: str | bytes, label: str) -> dict[str, Any]:
    """Bytes may be in any of JSON's encodings, with or without a byte order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{label} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{label} must be a JSON object, got {type(value).__name__}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{path} must have at most {MAX_JSON_BYTES} bytes, got {size}")
    return parse_object(path.read_bytes(), str(path))


def locate(path: str | os.PathLike[str], revision: str | None = None) -> list[Path]:
    local = Path(path).expanduser()
    if not local.exists() and isinstance(path, str) and _is_hub_name(path):
        local = _download(path, revision)
    elif revision is not None:
        raise ValueError(f"revision needs a hub name, got the path {str(path)!r}")
    if local.is_dir():
        local = _choose(local)
    if not local.is_file():
        raise FileNotFoundError(f"path must be a file, a folder or a hub name, got {str(path)!r}")
    if not local.name.endswith(_INDEX):
        return [local]
    shards = [local.with_name(name) for name in _shard_names(local)]
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{local} lists the shard {shard.name}, which is missing")
    return shards


def _shard_names(index: Path) -> list[str]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index} must have a weight_map of tensors, got {places!r:.80}")
    for tensor, name in places.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:]+", name):
            raise ValueError(f"{index} must put {tensor} in a file beside it, got {name!r}")
    return sorted(set(places.values()))


def _choose(folder: Path) -> Path:
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    for candidates in (
        # As in transformers, a whole file wins over an index, which may be stale.
        *([stem + end for stem in _USUAL_STEMS] for end in (".safetensors", _INDEX)),
        [name for name in names if name.endswith(_INDEX)],
        [name for name in names if name.lower().endswith(_TENSOR_SUFFIXES)],
    ):
        found = [name for name in candidates if name in names]
        if len(found) > 1:
            raise ValueError(f"{folder} has several checkpoints, so name one: {', '.join(found)}")
        if found:
            return folder / found[0]
    pickles = [name for name in names if name.endswith(_PICKLE_SUFFIXES)]
    reason = f"; pickles such as {pickles[0]} are never opened" if pickles else ""
    raise FileNotFoundError(f"{folder} has no safetensors or GGUF file{reason}")


def _is_hub_name(text: str) -> bool:
    """A mistyped local path should not become a request."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(/[^\\]*)?", text)
    return match is not None and not Path(match[1]).exists() and not match[2].endswith(_SUFFIXES)


def _download(name: str, revision: str | None) -> Path:
    """Fetches the JSON files of one folder, and then only the tensors that will be read."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ImportError(
            f"{name!r} is not on disk, and hub names need `pip install huggingface_hub`"
        ) from None
    owner, repository, *inner = name.strip("/").split("/")
    file = inner.pop() if inner and inner[-1].endswith(_SUFFIXES) else None
    folder = glob.escape("".join(part + "/" for part in inner))

    def fetch(*patterns: str) -> Path:
        try:
            root = snapshot_download(
                f"{owner}/{repository}",
                revision=revision,
                allow_patterns=[folder + pattern for pattern in patterns],
                ignore_patterns=[folder + "*/*", *("*" + end for end in _PICKLE_SUFFIXES)],
            )
        except OSError as error:
            raise OSError(
                f"{name!r} is not on disk, and the hub did not supply it: {error}"
            ) from error
        return Path(root, *inner)

    usual = [stem + ".safetensors" for stem in _USUAL_STEMS]
    local = fetch("*.json", *([glob.escape(file)] if file else usual))
    if file is None and not any(any(local.glob(pattern)) for pattern in (*usual, "*" + _INDEX)):
        fetch("*.safetensors")
        if not any(local.glob("*.safetensors")):
            raise FileNotFoundError(f"{name!r} has no safetensors; a GGUF file must be named")
    chosen = local / file if file else _choose(local)
    if chosen.name.endswith(_INDEX) and chosen.is_file():
        fetch(*map(glob.escape, _shard_names(chosen)))
    elif (local / "orbitquant_manifest.json").is_file():
        fetch("orbitquant_*.safetensors")
    return chosen
