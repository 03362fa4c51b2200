"""`faltung info`"""

import torch

from faltung.bench import machine
from faltung.conv.algorithms import ALGORITHMS
from faltung.runtime import cache, disk_cache, machines
from faltung.runtime.cuda import triton


def info() -> None:
    """Print the devices, the versions, and the back ends that can run here."""
    lines = machine.versions()
    lines["cpu"] = _kernels(torch.device("cpu"))
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        lines[str(device)] = _kernels(device)
    if not torch.cuda.device_count():
        lines["cuda"] = "torch finds no GPU"
    lines["algorithms"] = ", ".join(ALGORITHMS)
    if cache.is_disabled():
        lines["algorithms"] += f' ({cache.DISABLING_VARIABLE} sends "auto" to torch)'
    lines["cache"] = str(disk_cache.directory() or "none, since there is no home folder")
    for name, value in lines.items():
        print(f"{name:<12}{value}")


def _kernels(device: torch.device) -> str:
    name, found = machine.device_name(device), machines.describe(device)
    if isinstance(found, machines.Unserved):
        return f"{name}: torch only, since faltung {found.reason}"
    if isinstance(found, machines.Cpu):
        return f"{name}: LLVM kernels"
    lack = triton.unavailable(found.architecture)
    kernels = f"NVRTC kernels; implicit_gemm {lack}" if lack else "NVRTC and Triton kernels"
    kernels += "; direct needs Hopper" * (found.architecture != machines.HOPPER.architecture)
    return f"{name}, {found.architecture}: {kernels}"
