"""Keeping Triton's kernels, ours and Inductor's, from an instruction that ptxas gets wrong.

From sm_90 on, LLVM may pack two small indices into one `add.s16x2`. The ptxas that Triton brings,
12.8 or 12.9, can then add 0 in the place of a constant, and the kernel silently reads the wrong
elements: https://github.com/triton-lang/triton/issues/11581. Two plain additions are right.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from faltung.runtime import torch_compat

_PACKED_ADDITION = re.compile(r"\badd\.[su]16x2\s+([^,]+),([^,]+),([^;]+);")
_PLAIN_ADDITIONS = (
    r"{ .reg .b32 pair<2>; .reg .b16 low<2>, high<2>; "
    r"mov.b32 pair0, \2; mov.b32 {low0, high0}, pair0; "
    r"mov.b32 pair1, \3; mov.b32 {low1, high1}, pair1; "
    r"add.s16 low0, low0, low1; add.s16 high0, high0, high1; "
    r"mov.b32 \1, {low0, high0}; }"
)


def without_packed_additions(ptx: str) -> str:
    return _PACKED_ADDITION.sub(_PLAIN_ADDITIONS, ptx)


@functools.cache
def protect_inductor() -> None:
    """For the rest of the process, since a backward graph is compiled whenever it is first run."""
    _protect_triton()
    torch_compat.wrap_inductors_triton_jobs(_in_a_worker)


@functools.cache
def _protect_triton() -> None:
    torch_compat.edit_tritons_ptx(without_packed_additions)


def _in_a_worker(job: Callable[..., Any], *arguments: Any) -> Any:
    _protect_triton()
    return job(*arguments)
