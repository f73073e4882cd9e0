"""Real checkpoints with one thing made wild. Each must be refused cleanly, or load and run."""

import json
import math
import random
import shutil
import warnings

import pytest
import torch
from safetensors.torch import save_file

import bitroof
from bitroof import cli
from checkpoint_files import GOLDEN, VECTORS, Vector, json_tensor, linears, read

CASES = 12
WILD_NUMBERS = (0, 1, -1, 3, 7, 33, 255, 4096, 2**31 - 1, 2**31, 2**32 + 4, 2**62, 2**63, 10**30)
WILD_VALUES = (*WILD_NUMBERS, 0.5, 1e308, math.nan, None, True, "", "x", "\x1b[2J", [], [0, 0], {})
DTYPES = (torch.uint8, torch.int8, torch.int32, torch.int64, torch.half, torch.double, torch.bool)


def wild_json(value, rng):
    """Replaces or drops one node."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(WILD_VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del changed[key]
    else:
        changed[key] = wild_json(value[key], rng)
    return changed


def wild_text(text, rng):
    try:
        return json.dumps(wild_json(json.loads(text), rng))
    except ValueError:
        return str(rng.choice(WILD_VALUES))


def wild_tensor(tensor, rng):
    flat = tensor.flatten().clone()
    data = flat.view(torch.uint8)
    if len(flat) == 0:
        return flat.new_zeros(1)
    if data[0] == ord("{") and data[-1] == ord("}") and rng.random() < 0.8:
        return json_tensor(wild_json(json.loads(bytes(data.tolist())), rng))
    if rng.random() < 0.5:  # an index out of range, a size that overflows, or a NaN
        number = rng.choice(WILD_NUMBERS) % 2**64
        size, place = flat.element_size(), rng.randrange(len(flat))
        data.view(-1, size)[place] = torch.tensor(list(number.to_bytes(8, "little")[:size]))
        return flat.view(tensor.shape)
    rows = torch.atleast_1d(tensor)
    return rng.choice(
        [
            lambda: flat,
            lambda: flat[0],
            lambda: flat[:0],
            lambda: flat.new_empty(0, 2**40),
            lambda: rows[None],
            lambda: rows[1:],
            lambda: rows[..., 1:],
            lambda: rows.transpose(0, -1),
            lambda: rows.repeat_interleave(2, -1),
            lambda: tensor.float().to(rng.choice(DTYPES)),
        ]
    )()


def spoil_contents(path, rng):
    tensors, metadata = read(path)
    if metadata and rng.random() < 0.3:
        key = rng.choice(sorted(metadata))
        metadata[key] = wild_text(metadata[key], rng)
    else:
        name = rng.choice(sorted(tensors))
        tensors[name] = wild_tensor(tensors[name], rng).contiguous()
    save_file(tensors, path, metadata)


def spoil_header(path, rng):
    data = bytearray(path.read_bytes())
    place = rng.randrange(min(len(data), 400))
    if rng.random() < 0.1:
        del data[rng.choice([place, rng.randrange(len(data))]) :]
    else:
        size = rng.choice([1, 4, 8])
        data[place : place + size] = (rng.choice(WILD_NUMBERS) % 2**64).to_bytes(8, "little")[:size]
    path.write_bytes(data)


def spoil(folder, rng):
    path = rng.choice(sorted(folder.iterdir()))
    if path.suffix == ".json":
        path.write_text(wild_text(path.read_text(), rng))
    elif path.suffix == ".safetensors" and rng.random() < 0.85:
        spoil_contents(path, rng)
    else:
        spoil_header(path, rng)


def is_served(model, path):
    before = [*model.modules(), *model.parameters()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            bitroof.load(model, path)
    except (ValueError, NotImplementedError) as error:
        assert "\x1b" not in str(error)  # noqa: PT017
        assert all(
            a is b for a, b in zip(before, [*model.modules(), *model.parameters()], strict=True)
        )
        return False
    for layer in model.values():
        if isinstance(layer, bitroof.Linear):
            found = bitroof.linear(torch.eye(layer.in_features)[-3:], layer.weight)
            dense = layer.weight.dequantize(torch.float32)
            if (size := float(dense.abs().max())) < 1e30:
                torch.testing.assert_close(found, dense[:, -3:].T, rtol=0, atol=1e-4 * size + 1e-37)
    return True


@pytest.fixture
def fuzz(tmp_path, request, capsys):
    """Takes a function that writes a checkpoint and gives its path, and one that makes a model."""

    def run(write, make_model):
        original, folder = tmp_path / "original", tmp_path / "spoiled"
        original.mkdir()
        path = folder / write(original).relative_to(original)
        for seed in range(CASES * request.config.getoption("--fuzz-rounds")):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(original, folder, copy_function=shutil.copyfile)
            if seed > 0:
                spoil(folder, random.Random(f"{request.node.name} {seed}"))
            print(f"seed {seed}")  # shown if the test fails
            assert is_served(make_model(), path) or seed > 0
            assert cli.main(["inspect", str(path)]) in (0, 1)
            assert "\x1b" not in "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", VECTORS)
def test_layers_of_other_libraries(fuzz, name):
    vector = Vector(name)
    fuzz(vector.write, vector.model)


SAVED = sorted({path.stem for path in (GOLDEN / "saved").glob("*.safetensors")} - {"expected"})


@pytest.mark.parametrize("name", SAVED)
def test_saved_files(fuzz, name):
    def write(folder):
        shutil.copyfile(GOLDEN / "saved" / f"{name}.safetensors", folder / "model.safetensors")
        return folder

    shape = read(GOLDEN / "saved" / "expected.safetensors")[0][name].shape
    fuzz(write, lambda: linears(layer=shape))


@pytest.mark.parametrize("name", sorted(path.name for path in (GOLDEN / "checkpoints").iterdir()))
def test_whole_checkpoints(fuzz, name):
    source = GOLDEN / "checkpoints" / name
    first, second, third = json.loads(read(source / "expected.safetensors")[1]["features"])

    def write(folder):
        for path in source.rglob("*.*"):
            if path.stem != "expected":
                shutil.copyfile(path, folder / path.name)
        return folder / ("model.gguf" if name == "gguf" else "")

    extra = {"mod": (third, first, True)} if name == "orbitquant" else {}
    fuzz(write, lambda: linears(fc1=(second, first, True), fc2=(third, second), **extra))
