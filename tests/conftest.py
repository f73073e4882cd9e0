import contextlib

import pytest
import torch

import bitroof
from backends import Backend, has_native_cuda, planned_as


def pytest_addoption(parser):
    parser.addoption("--plan-as", metavar="sm_NN", help="choose GPU kernels as this device would")
    parser.addoption("--fuzz-rounds", type=int, default=1, help="multiplies the fuzzers' cases")


@pytest.fixture(scope="session", autouse=True)
def _plan_as(pytestconfig):
    name = pytestconfig.getoption("--plan-as")
    with bitroof.testing.plan_as(name) if name else contextlib.nullcontext():
        planned_as[:] = [int(name.strip("sm_a"))] if name else []
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not has_native_cuda():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and a CUDA build"))


@pytest.fixture(params=["cpu", "portable", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    torch.manual_seed(0)
    if request.param == "portable":
        with bitroof.testing.force_kernel("portable"):
            yield Backend("cpu", ("portable",))
    else:
        yield Backend.native(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    torch.manual_seed(0)
    return request.param
