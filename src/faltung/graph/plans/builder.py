"""A plan while it is made, and the values that the nodes of a graph have meanwhile.

A value is a size, a `Buffer`, or a tensor that is still `Pending`. That is computed only when it
has to be stored, so that the next node can join its pass over memory.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from faltung.fusion import elementwise
from faltung.runtime.layout import Operand
from faltung.runtime.machines import Cpu
from faltung.runtime.plan import Buffer, Call, Plan, Scratch


class Empty(Exception):
    """A tensor has no elements, for which kernels have no tasks."""


@dataclasses.dataclass(eq=False)
class Pending:
    layout: Operand  # dense
    content: Any  # a formula, or whatever else its maker can add to
    store: Callable[[Any, Buffer], None]  # plans the content into a buffer of that layout
    stored: Buffer | None = None


class Builder:
    def __init__(self, cpu: Cpu, is_lone: bool) -> None:
        """`is_lone` if the run has one layer, and only the model's caller reads its results."""
        self.cpu, self.is_lone = cpu, is_lone
        self.plan, self.constants = Plan(), dict[str, Tensor]()
        self._results: set[Any] = set()

    def constant(self, value: Any) -> Any:
        """A buffer for a tensor, and any other value as it is."""
        if not isinstance(value, Tensor):
            return value
        self.constants[name := f"constant_{id(value)}"] = value
        return self.checked(Buffer(name, Operand.of(value)))

    def checked(self, value: Any) -> Any:
        if isinstance(value, Buffer | Pending) and 0 in value.layout.shape:
            raise Empty
        return value

    def stored(self, value: Any) -> Any:
        """A buffer for what is pending, and any other value as it is."""
        if not isinstance(value, Pending):
            return value
        if value.stored is None:
            value.stored = Buffer.new("feature map", value.layout)
            value.store(value.content, value.stored)
        return value.stored

    def pending(self, formula: Any, layout: Operand) -> Pending:
        return Pending(layout, formula, self.write)

    def formula(self, value: Any) -> Any:
        """Of a tensor or a number."""
        if isinstance(value, int | float):
            return self.constant(torch.tensor(value, dtype=torch.float32, device="cpu"))
        is_formula = isinstance(value, Pending) and value.store == self.write and not value.stored
        return value.content if is_formula else self.stored(value)

    def write(self, formula: Any, target: Buffer) -> None:
        self.plan.append(elementwise.launch(formula, target, self.cpu))

    def dense(self, value: Any, channels_last: bool) -> Buffer:
        """The value if it is dense in that format, or else a copy."""
        layout = value.layout.dense(channels_last)
        if value.layout.is_dense(channels_last):
            return self.stored(value).view(layout)
        return self.stored(self.pending(self.formula(value), layout))

    def add(self, steps: Plan, places: Mapping[str | Scratch, Buffer]) -> None:
        """The plan of one layer, with these buffers for its own."""
        for step in steps.moved(places):
            if not isinstance(step, Call):
                self.plan.append(step)
            elif step.function is Tensor.copy_:
                self.write(step.arguments[1], step.arguments[0])
            else:
                self._call(step)

    def _call(self, call: Call) -> None:
        """Torch gives new tensors, so one that is to be a part of a buffer is copied there."""
        results = [*map(_whole, call.results)]
        self.plan.append(Call(_holding(call.function, results), call.arguments, tuple(results)))
        for result, wanted in zip(results, call.results, strict=True):
            if result is not wanted:
                self.write(result, wanted)

    def result(self, value: Any) -> Any:
        """A size, or a buffer that shares no memory with an input or with another result."""
        if isinstance(value := self.stored(value), Buffer):
            if value.scratch is None or value.scratch in self._results:
                value = self.stored(self.pending(value, value.layout.without_gaps()))
            self._results.add(value.scratch)
        return value


def _whole(buffer: Buffer) -> Buffer:
    """The buffer if it has all of its memory, or else a new one of its shape."""
    if buffer.scratch and buffer.scratch.layout.bytes == buffer.layout.bytes:
        return buffer
    return Buffer.new(buffer.name, buffer.layout.without_gaps())


def _holding(function: Callable[..., Any], results: list[Buffer]) -> Callable[..., Any]:
    """Kernels rely on the strides of what torch gives, and views on the shape of its memory."""

    def hold(result: Buffer, tensor: Tensor) -> Tensor:
        memory = result.scratch.layout if result.scratch else result.layout
        tensor = result.layout.holding(tensor)
        return tensor if memory == result.layout else tensor.as_strided(*memory[:2])

    def run(*arguments: Any) -> Any:
        tensors = function(*arguments)
        if len(results) == 1:
            return hold(results[0], tensors)
        return results and tuple(map(hold, results, tensors))

    return run
