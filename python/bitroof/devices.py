"""Which devices bitroof can run on, and the choice among them that the commands share."""

import contextlib
import platform
import re
from pathlib import Path

import torch

import bitroof
from bitroof.terminal import printable


def is_built_for(architectures: str, major: int, minor: int) -> bool:
    """Whether a list of CMake's CUDA architectures has code that this GPU can run."""
    for entry in filter(None, architectures.split(",")):
        match = re.fullmatch(r"([0-9]+)([0-9])([af]?)(-real|-virtual)?", entry)
        if match is None:  # "native" or "all"
            return True
        target, variant, kind = (int(match[1]), int(match[2])), match[3], match[4]
        if variant == "a":
            fits = (major, minor) == target
        else:
            crosses_generations = kind != "-real" and not variant  # only plain PTX does
            fits = (major, minor) >= target and (major == target[0] or crosses_generations)
        if fits:
            return True
    return False


def find_obstacle(gpu: int) -> str | None:
    """Why bitroof's kernels cannot run on this GPU, or None."""
    if gpu >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count() or 'no'} CUDA devices"
    architectures = bitroof.cuda_architectures()
    if not architectures or torch.version.hip:
        return "bitroof was built for the CPU only"
    major, minor = torch.cuda.get_device_capability(gpu)
    if not is_built_for(architectures, major, minor):
        return f"bitroof was built for {architectures}, and the GPU is sm_{major}{minor}"
    return None


def choose_device(requested: str | None) -> tuple[str, str]:
    """The device to run on, and the reason for it."""
    if requested is None:
        obstacle = find_obstacle(0)
        return ("cpu", obstacle) if obstacle else ("cuda:0", "the first GPU")
    if requested == "cpu":
        return "cpu", "as requested"
    match = re.fullmatch(r"cuda(?::([0-9]+))?", requested)
    if match is None:
        raise ValueError(f"--device must be cpu, cuda or cuda:N; got {requested!r}")
    gpu = int(match[1] or 0)
    if obstacle := find_obstacle(gpu):
        raise ValueError(f"--device {requested!r} cannot be used: {obstacle}")
    return f"cuda:{gpu}", "as requested"


def native_dtype(device: str) -> str:
    """GPUs before Ampere only emulate bf16."""
    return (
        "f16" if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0) else "bf16"
    )


def _processor() -> str:
    # On Linux, platform.processor() gives only the architecture.
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or platform.machine()


def device_name(device: torch.device | str) -> str:
    if torch.device(device).type == "cpu":
        threads = torch.get_num_threads()
        return printable(f"{_processor()}, {threads} thread{'s' if threads > 1 else ''}")
    gpu = torch.cuda.get_device_properties(device)
    return printable(
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
        f"{gpu.total_memory / 2**30:.0f} GiB"
    )


def usable_devices() -> list[str]:
    gpus = [gpu for gpu in range(torch.cuda.device_count()) if not find_obstacle(gpu)]
    return ["cpu", *(f"cuda:{gpu}" for gpu in gpus)]
