import pytest
import torch

import bitroof
from backends import Backend, has_native_cuda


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
