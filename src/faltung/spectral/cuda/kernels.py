"""The kernels of this folder, each specialised, and with the shape of its thread blocks."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faltung.runtime.cuda import nvrtc
from faltung.runtime.cuda.driver import WARP_SIZE
from faltung.runtime.plan import Launch
from faltung.runtime.sizes import power_of_two

_POINTS_OF_A_THREAD = 8  # kPoints in fourier.cuh
_MOST_RESIDENT_BLOCKS = 8


class Threads(NamedTuple):
    of_block: int  # at most
    resident: int  # on a multiprocessor, which sets the registers of each


# Of five settings, these were the fastest on an H200 for images, and within 5% for volumes and
# signals.
STRIDED, CONTIGUOUS, SUMMING = Threads(512, 1024), Threads(128, 512), Threads(128, 384)


def program(name: str, **constants: Any) -> nvrtc.Program:
    return nvrtc.Program.of(Path(__file__).with_name(f"fourier_{name}.cu"), **constants)


class Transform(NamedTuple):
    """A kernel that transforms so many `lines` in each block."""

    program: nvrtc.Program
    lines: int
    threads: int

    @classmethod
    def of(cls, name: str, length: int, limits: Threads, **constants: Any) -> "Transform":
        of_line = length // _POINTS_OF_A_THREAD
        fitting = power_of_two(limits.of_block // of_line + 1) // 2
        whole_warps = WARP_SIZE // math.gcd(WARP_SIZE, of_line)
        lines = min(max(fitting, whole_warps), WARP_SIZE)
        blocks = min(limits.resident // (lines * of_line), _MOST_RESIDENT_BLOCKS)
        specialised = program(name, **constants, kLength=length, kLines=lines, kBlocks=blocks)
        shared_bytes = lines * (length + of_line) * torch.complex128.itemsize
        return cls(specialised._replace(shared_bytes=shared_bytes), lines, lines * of_line)

    def launch(self, blocks: int, **parameters: Any) -> Launch:
        return self.program.launch(blocks, self.threads, **parameters)
