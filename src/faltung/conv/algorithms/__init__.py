"""The algorithms, a folder each. `ALGORITHMS` lists them by the names that users know."""

from collections.abc import Collection
from typing import Protocol

from faltung.conv.algorithms import depthwise, direct, fft, implicit_gemm, vendor, winograd
from faltung.conv.cost import Cost
from faltung.conv.problem import Problem
from faltung.conv.verdict import Verdict
from faltung.runtime.machines import Machine
from faltung.runtime.plan import Plan


class Algorithm(Protocol):
    """What a folder's `__init__.py` defines. Only `supports` is asked of every problem."""

    def supports(self, problem: Problem, machine: Machine) -> Verdict: ...

    def fuses(self, problem: Problem, machine: Machine) -> Collection[str]:
        """Fields of the `Epilogue`, "prologue", "border" if its dgrad folds in any border, and
        "types" if the epilogue's operands and the result may differ in type from the products.

        The next three are given the problem without what it does not fuse.
        """

    def cost(self, problem: Problem, machine: Machine) -> Cost: ...

    def technique(self, problem: Problem, machine: Machine) -> str:
        """A few words on the kernel, for `explain`."""

    def plan(self, problem: Problem, machine: Machine) -> Plan: ...


ALGORITHMS: dict[str, Algorithm] = {
    "depthwise": depthwise,
    "winograd": winograd,
    "implicit_gemm": implicit_gemm,
    "direct": direct,
    "fft": fft,
    "torch": vendor,
}
NAMES = ("auto", *ALGORITHMS)
