"""What the tests of the hosts share."""

import contextlib
import importlib.util
from pathlib import Path

import torch

from reference import relative_error
from test_golden import TOLERANCE

PLUGINS = Path(__file__).parent.parent / "plugins"


def assert_near(y, expected, tolerance=None):
    assert y.shape == expected.shape
    assert relative_error(y.cpu(), expected.cpu()) <= (tolerance or TOLERANCE[y.dtype])


@contextlib.contextmanager
def installed(host, *arguments):
    """Twice, which must be as good as once."""
    host.install(*arguments)
    host.install(*arguments)
    try:
        yield
    finally:
        host.uninstall()


def counting_products(function, *arguments):
    """The result, and how many of bitroof's products torch's profiler saw meanwhile."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*arguments)
    products = {f"bitroof::{name}" for name in ("linear", "plain_linear", "linear_out")}
    return result, sum(event.name in products for event in profile.function_events)


def two_layers(dtype, features=(256, 384, 128)):
    first, second, third = features
    layers = torch.nn.Linear(first, second), torch.nn.ReLU(), torch.nn.Linear(second, third)
    return torch.nn.Sequential(*layers).to(dtype).eval()


def run_file(path):
    specification = importlib.util.spec_from_file_location(path.parent.name, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
