"""A plan: the steps that solve a problem, as data. `executor.build` turns one into a function.

A step is one of our kernels (`Launch`), a function of torch's (`Call`), or work that depends on
the weight alone (`Derive`). Steps name their tensors by `Buffer`s. Making a plan compiles nothing
and needs no device.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from faltung.runtime.layout import Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Scratch:
    """Memory that lives from the first step that names it to the last."""

    layout: Operand


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A tensor, or a part of one: an argument or a result, which is known by name, or scratch."""

    name: str
    layout: Operand
    offset: int = 0  # in bytes
    scratch: Scratch | None = None

    @classmethod
    def new(cls, name: str, layout: Operand) -> "Buffer":
        return cls(name, layout, scratch=Scratch(layout))

    @classmethod
    def flat(cls, name: str, size: int, dtype: torch.dtype, device: torch.device) -> "Buffer":
        return cls.new(name, Operand((size,), (1,), dtype, device))

    @property
    def memory(self) -> str | Scratch:
        """Which all of its views share."""
        return self.scratch or self.name

    def view(self, layout: Operand, elements: int = 0) -> "Buffer":
        """The same memory in another layout, which starts so many `elements` further on."""
        offset = self.offset + elements * self.layout.dtype.itemsize
        return Buffer(self.name, layout, offset, self.scratch)

    def at(self, elements: int) -> "Buffer":
        return self.view(self.layout, elements)

    def narrow(self, axis: int, start: int, length: int) -> "Buffer":
        return self.view(self.layout.narrow(axis, start, length), start * self.layout.strides[axis])

    def __repr__(self) -> str:
        return f"<{self.name}{f' + {self.offset}' if self.offset else ''}>"


class Kernel(Protocol):
    """Code that is specialised, but need not be compiled yet."""

    @property
    def name(self) -> str: ...

    def load(self, device: torch.device) -> tuple[int, int]:
        """Its address or handle, and the bytes of dynamic shared memory that it needs."""


Argument = int | Buffer | bytes | Kernel | None
"""A kernel's argument. All but numbers travel as their addresses, and None as a null pointer."""


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int | None  # None on a CPU, where threads take tasks until none is left
    threads: int
    arguments: dict[str, Argument]  # by paths such as "params.source.rows", in the kernel's order

    def __str__(self) -> str:
        grid = f"{self.threads}" if self.blocks is None else f"{self.blocks}, {self.threads}"
        buffers = [f"{k}={v}" for k, v in self.arguments.items() if isinstance(v, Buffer)]
        return f"{self.kernel.name}<<<{grid}>>>({', '.join(buffers)})"


class Call(NamedTuple):
    """`results = function(*arguments)`. A result that a kernel reads must have its layout."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: tuple[Buffer, ...] = ()

    def __str__(self) -> str:
        name = getattr(self.function, "func", self.function).__name__
        return f"{name}{self.arguments}" + "".join(f" -> {result}" for result in self.results)


class Derive(NamedTuple):
    """Steps that read only the weight, and bring it into `form`. A frozen layer runs them once."""

    form: Hashable
    plan: "Plan"
    result: Buffer

    def __str__(self) -> str:
        return f"from the weight: {'; '.join(map(str, self.plan))}"


Step = Launch | Call | Derive


class Plan(list[Step]):
    def bind(self, **buffers: Buffer) -> "Plan":
        """The same steps, with other buffers in the place of the named arguments and results."""
        return self.moved(dict(buffers.items()))

    def moved(self, buffers: Mapping[str | Scratch, Buffer]) -> "Plan":
        """The same steps, with each `memory` that is a key starting at that buffer instead."""

        def bound(value: Any) -> Any:
            if not (isinstance(value, Buffer) and (new := buffers.get(value.memory))):
                return value
            return Buffer(new.name, value.layout, new.offset + value.offset, new.scratch)

        def bound_step(step: Step) -> Step:
            if isinstance(step, Launch):
                return step._replace(arguments={k: bound(v) for k, v in step.arguments.items()})
            if isinstance(step, Call):
                return Call(step.function, *(tuple(map(bound, each)) for each in step[1:]))
            return step._replace(plan=step.plan.moved(buffers))

        return Plan(map(bound_step, self))

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def by_name(**arguments: Any) -> dict[str, Any]:
    """The leaves of nested dictionaries and tuples, in order, by their paths in C++."""
    return {path: leaf for name, each in arguments.items() for path, leaf in _leaves(name, each)}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        for name, field in (value if isinstance(value, dict) else value._asdict()).items():
            yield from _leaves(f"{path}.{name}", field)
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, value


def copy(source: Buffer, target: Buffer) -> Call:
    return Call(Tensor.copy_, (target, source))


def in_layout(plan: Plan, given: Buffer, layout: Operand) -> Buffer:
    """`given` if it has that layout, or else a copy, which is added to the plan."""
    if layout == given.layout:
        return given
    plan.append(copy(given, target := Buffer.new(f"copy of {given.name}", layout)))
    return target
