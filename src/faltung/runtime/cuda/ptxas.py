"""Keeping Triton's kernels, ours and Inductor's, from an instruction that ptxas gets wrong.

From sm_90 on, LLVM may pack two small indices into one `add.s16x2`. The ptxas that Triton brings,
12.8 or 12.9, can then add 0 in the place of a constant, and the kernel silently reads the wrong
elements: https://github.com/triton-lang/triton/issues/11581. Two plain additions are right.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from faltung.runtime import disk_cache, torch_compat

SOURCE = "runtime/cuda/ptxas.py"  # for the key of every cache that holds machine code
_OPERAND = r"\s*([^\s,;]+)\s*"
_PACKED_ADDITION = re.compile(rf"(@\S+\s+)?\badd\.[su]16x2{_OPERAND},{_OPERAND},{_OPERAND};")
# Inline assembly may have a predicate, which a block cannot take, and registers of any plain name.
_PLAIN_ADDITIONS = (
    r"{ .reg .b32 %faltung_pair; .reg .b16 %faltung_low<2>, %faltung_high<2>; "
    r"mov.b32 %faltung_pair, \3; mov.b32 {%faltung_low0, %faltung_high0}, %faltung_pair; "
    r"mov.b32 %faltung_pair, \4; mov.b32 {%faltung_low1, %faltung_high1}, %faltung_pair; "
    r"add.s16 %faltung_low0, %faltung_low0, %faltung_low1; "
    r"add.s16 %faltung_high0, %faltung_high0, %faltung_high1; "
    r"\1mov.b32 \2, {%faltung_low0, %faltung_high0}; }"
)


def without_packed_additions(ptx: str) -> str:
    return _PACKED_ADDITION.sub(_PLAIN_ADDITIONS, ptx)


@functools.cache
def protect_inductor() -> None:
    """For the rest of the process, since a backward graph is compiled whenever it is first run."""
    _protect_triton()
    torch_compat.wrap_inductors_triton_jobs(_in_a_worker)
    torch_compat.forget_tritons_key()


@functools.cache
def _protect_triton() -> None:
    torch_compat.edit_tritons_ptx(without_packed_additions, disk_cache.fingerprint(SOURCE))


def _in_a_worker(job: Callable[..., Any], *arguments: Any) -> Any:
    _protect_triton()
    return job(*arguments)
