"""Turning a plan into a function, with nothing left to decide when it is called.

For a plan that copies its input and then launches two kernels, it writes:

    def run(input, weight):
        t0 = f0()                   # allocates the copy
        f1(t0, input)               # Tensor.copy_
        output = f2()
        t1 = f3()                   # the arena: scratch that only these two kernels use
        f4(t0.data_ptr(), weight.data_ptr(), t1.data_ptr(), output.data_ptr())
        del t0, t1
        return output
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.runtime import memory, native
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Derive, Launch, Plan, Scratch
from faltung.runtime.sizes import round_up

_ALIGNMENT = 256  # bytes, of each buffer in an arena
_Stage = Call | list[Launch]
_compiled = functools.lru_cache(lambda source: compile(source, "<plan>", "exec"))


def build(
    plan: Plan,
    arguments: Mapping[str, Operand | None],
    results: Sequence[Buffer],
    device: torch.device,
    derived: DerivedWeights | None = None,
    arenas: memory.Arenas | None = None,
) -> Callable[..., Any]:
    """Compiles or loads the kernels. With `derived`, the argument "weight" must never change.

    The function takes the arguments in order, and returns its one result or a tuple of them.
    With `arenas`, it allocates no scratch for its kernels.
    """
    lookups, steps = list[Launch | Call](), list[Any]()
    for step in plan:
        if not isinstance(step, Derive):
            steps.append(step)
        elif derived is None or (weight := arguments["weight"]) is None:
            steps += step.plan
        else:
            derive = build(step.plan, {"weight": weight}, [step.result], device)
            lookup = derived.keeping(step.form, derive)
            lookups.append(Call(lookup, (Buffer("weight", weight),), (step.result,)))
    stages: list[Any] = []
    for are_launches, run in itertools.groupby(lookups + steps, lambda s: isinstance(s, Launch)):
        stages += [[*run]] if are_launches else [*run]  # noqa: B031
    return _Writer(arguments, results, device, arenas).function(stages)


class _Writer:
    def __init__(
        self,
        given: Mapping[str, Operand | None],
        results: Sequence[Buffer],
        device: torch.device,
        arenas: memory.Arenas | None,
    ) -> None:
        self._results, self._device, self._arenas = results, device, arenas
        self._layouts: dict[Any, Any] = {result.memory: result.layout for result in results}
        self._layouts.update(given)
        self._variables: dict[str | Scratch, str] = {name: name for name in given}
        self._lines = [f"def run({', '.join(given)}):"]
        self._constants: dict[str, Any] = {}

    def function(self, stages: list[_Stage]) -> Callable[..., Any]:
        used = [{buffer.memory for buffer in _buffers(stage)} for stage in stages]
        last = {each: index for index, memories in enumerate(used) for each in memories}
        for index, stage in enumerate(stages):
            ending = {m for m in used[index] if last[m] == index and m not in self._layouts}
            if isinstance(stage, Call):
                self._call(stage)
            else:
                ending.add(self._launches(stage, ending - self._variables.keys()))
            if dead := sorted(self._variables[m] for m in ending & self._variables.keys()):
                self._lines.append(f"del {', '.join(dead)}")
        self._lines.append(f"return {', '.join(map(self._value, self._results))}".strip())
        exec(_compiled("\n    ".join(self._lines)), self._constants)
        return self._constants.pop("run")

    def _call(self, call: Call) -> None:
        text = f"{self._constant(call.function)}({', '.join(map(self._value, call.arguments))})"
        results = ", ".join(self._variable(result.memory) for result in call.results)
        self._lines.append(f"{results} = {text}" if results else text)

    def _launches(self, launches: list[Launch], own: set[str | Scratch]) -> str | Scratch:
        """Gives the arena, which holds the scratch that is their `own`."""
        offsets, size = _arena(launches, own)
        arena = Buffer.flat("arena", size // torch.float32.itemsize, torch.float32, self._device)
        homes = {b: arena if b.memory in own else b for b in _buffers(launches)}
        if self._arenas:
            take = self._constant(self._arenas.take)
            self._lines.append(f"{self._variable(arena.memory)} = {take}({size})")
        names = dict.fromkeys(map(self._allocated, homes.values()))
        tensors = {name: index for index, name in enumerate(names)}

        def place(buffer: Buffer) -> native.Place:
            offset = buffer.offset + offsets.get(buffer.memory, 0)
            return tensors[self._allocated(homes[buffer])], offset

        run = self._constant(native.build(launches, place, len(tensors), self._device))
        self._lines.append(f"{run}({', '.join(f'{name}.data_ptr()' for name in tensors)})")
        if self._arenas:
            self._lines.append(
                f"{self._constant(self._arenas.give_back)}({self._allocated(arena)})"
            )
        return arena.memory

    def _value(self, value: Any) -> str:
        if not isinstance(value, Buffer):
            return self._constant(value)
        tensor, layout = self._allocated(value), value.layout
        if not value.offset and layout[:2] == self._whole(value)[:2]:
            return tensor
        view = functools.partial(_view, layout, value.offset // layout.dtype.itemsize)
        return f"{self._constant(view)}({tensor})"

    def _allocated(self, buffer: Buffer) -> str:
        """The variable that holds all of its memory. Its first use allocates that."""
        if buffer.memory not in self._variables:
            allocate = self._constant(self._whole(buffer).allocator())
            self._lines.append(f"{self._variable(buffer.memory)} = {allocate}()")
        return self._variables[buffer.memory]

    def _whole(self, buffer: Buffer) -> Operand:
        return buffer.scratch.layout if buffer.scratch else self._layouts[buffer.name]

    def _variable(self, key: str | Scratch) -> str:
        name = key if isinstance(key, str) else f"t{len(self._variables)}"
        return self._variables.setdefault(key, name)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"f{len(self._constants)}"] = value
        return name


def _buffers(stage: _Stage) -> Iterator[Buffer]:
    if isinstance(stage, Call):
        values = [*stage.arguments, *stage.results]
    else:
        values = [value for launch in stage for value in launch.arguments.values()]
    return (value for value in values if isinstance(value, Buffer))


def _arena(launches: list[Launch], own: set[Any]) -> tuple[dict[Any, int], int]:
    """An offset for each of `own`, and the bytes of all. Each takes the first gap that fits."""
    used = [[b.scratch for b in _buffers([launch]) if b.scratch in own] for launch in launches]
    last = {scratch: index for index, scratches in enumerate(used) for scratch in scratches}
    spans: dict[Any, range] = {}
    live: list[Any] = []
    for index, scratches in enumerate(used):
        for scratch in (each for each in scratches if each and each not in spans):
            start, size = 0, round_up(max(scratch.layout.bytes, 1), _ALIGNMENT)
            live = [other for other in live if last[other] >= index]
            for span in sorted((spans[other] for other in live), key=lambda span: span.start):
                start = start if start + size <= span.start else span.stop
            spans[scratch] = range(start, start + size)
            live.append(scratch)
    size = max((span.stop for span in spans.values()), default=0)
    return {scratch: span.start for scratch, span in spans.items()}, size


def _view(layout: Operand, offset: int, tensor: Tensor) -> Tensor:
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + offset)
