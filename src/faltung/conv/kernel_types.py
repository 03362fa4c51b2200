"""The devices and types for which the depthwise and matrix kernels are written."""

import torch

from faltung.conv.problem import Problem

_ON_A_GPU = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = {"cuda": _ON_A_GPU, "meta": _ON_A_GPU, "cpu": (torch.float32,)}


def declines(problem: Problem) -> str | None:
    device = problem.device.type
    if device not in DTYPES:
        return f"needs a CUDA GPU or a CPU, not {device}"
    if problem.dtype not in DTYPES[device]:
        return f"needs {' or '.join(map(str, DTYPES[device]))} on {device}, not {problem.dtype}"
    return None
