"""`bitroof info`, and the same facts for reports."""

import platform
from typing import Any

import torch

import bitroof
import bitroof.testing
from bitroof.devices import device_name, find_obstacle
from bitroof.terminal import make_console


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "cpu": device_name("cpu"),
        "system": platform.platform(),
        "python": platform.python_version(),
        "bitroof": bitroof.__version__,
        "cuda_architectures": bitroof.cuda_architectures(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
    }


def print_environment() -> None:
    console = make_console()
    architectures = bitroof.cuda_architectures()
    console.print(
        f"bitroof {bitroof.__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    console.print(f"Build: {f'CPU and CUDA {architectures}' if architectures else 'CPU only'}")

    console.print(f"\nDevices:\n  cpu: {device_name('cpu')}")
    for gpu in range(torch.cuda.device_count()):
        obstacle = find_obstacle(gpu)
        note = f" ({obstacle})" if obstacle else ""
        console.print(f"  cuda:{gpu}: {device_name(f'cuda:{gpu}')}{note}")


def print_info() -> None:
    print_environment()
    console = make_console()
    console.print("\nKernels:")
    for backend in ("cpu", "cuda") if bitroof.cuda_architectures() else ("cpu",):
        for kernel in bitroof.testing.kernels(backend, any_layout=True):
            console.print(f"  {kernel}")
