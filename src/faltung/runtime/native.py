"""The native executor: one call from Python makes a whole run of launches.

It interprets a program, which is a list of calls of C functions. For each call it fills a frame on
its stack. The frame has the function, its arguments, and whatever those point to. Each of its words
is a constant plus a base, which is an address or a stream that came with this run.

    on a GPU     cuCtxPushCurrent, then cuLaunchKernel for each kernel, then cuCtxPopCurrent
    on a CPU     GOMP_parallel(the executor, an inner program: kernel, barrier, kernel, ...)
"""

import array
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from faltung.runtime import torch_compat
from faltung.runtime.cpu import compiler, threads, tracing
from faltung.runtime.cpu.tracing import WORD_BYTES, Int, loop, maximum, read, select, when, write
from faltung.runtime.cuda import driver
from faltung.runtime.plan import Argument, Buffer, Launch

_HEAD = 12  # words of a frame for the function and its arguments, of which cuLaunchKernel has 11
# Bases. Any other is a place in the run's words, which begin with the program and the stream.
_NOTHING, _FRAME, _RUN, _STREAM, _FIRST_ADDRESS = -2, -1, 0, 1, 2

Place = tuple[int, int]  # which of a run's addresses, and how many bytes past it


class _Slot(NamedTuple):
    base: int
    constant: int = 0


def execute(run: Int) -> Int:
    """Returns the first status that is not 0. This is traced: see cpu/tracing.py."""
    program = read(run, 0)
    frame, failure = tracing.stack(read(program, 0)), tracing.stack(1)
    write(failure, 0, 0)
    for call in loop(0, read(program, 1)):
        first, end = read(program, 2 + call), read(program, 3 + call)
        for slot in loop(first, end, 2):
            base = read(program, slot)
            start = select(base.equals(_RUN), run, read(run, maximum(base, 0)))
            start = select(base.equals(_FRAME), frame, select(base.equals(_NOTHING), 0, start))
            write(frame, (slot - first) // 2, start + read(program, slot + 1))
        status = tracing.call_address(*(read(frame, index) for index in range(_HEAD)))
        with when(read(failure, 0).equals(0)):
            write(failure, 0, status)
    return read(failure, 0)


def build(
    launches: Sequence[Launch], place: Callable[[Buffer], Place], count: int, device: torch.device
) -> Callable[..., None]:
    """A function of `count` addresses that makes the launches, on torch's stream or threads."""
    programs = _Programs(place)
    pack = struct.Struct(f"{_FIRST_ADDRESS + count}Q").pack
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(_executor())
    run.programs = programs  # type: ignore[attr-defined]
    if launches[0].blocks is None:
        program = programs.for_cpu(launches, count, device)
        return lambda *addresses: run(pack(program, 0, *addresses))
    program = programs.for_gpu(launches, device)
    stream, index = torch_compat.current_stream, device.index

    def enqueue(*addresses: int) -> None:
        if status := run(pack(program, stream(index), *addresses)):
            raise driver.error(status)

    return enqueue


class _Programs:
    """Writes programs, and keeps alive the memory that they point to."""

    def __init__(self, place: Callable[[Buffer], Place]) -> None:
        self._place = place
        self._memory: list[array.array[int]] = []

    def for_gpu(self, launches: Sequence[Launch], device: torch.device) -> int:
        # A fresh thread has no current context, and one that uses another GPU has the wrong one.
        enter = _call(driver.address("cuCtxPushCurrent_v2"), driver.primary_context(device))
        leave = _call(driver.address("cuCtxPopCurrent_v2"), _in_frame(0))
        return self._program([enter, *(self._on_gpu(each, device) for each in launches), leave])

    def _on_gpu(self, launch: Launch, device: torch.device) -> list[_Slot]:
        """The frame ends with a pointer to each of the kernel's parameters, and then those."""
        function, shared_bytes = launch.kernel.load(device)
        by_parameter = itertools.groupby(launch.arguments, lambda path: path.partition(".")[0])
        parameters = [[launch.arguments[path] for path in paths] for _, paths in by_parameter]
        pointers, words = list[_Slot](), list[_Slot]()
        for fields in parameters:
            if isinstance(fields[0], bytes):
                pointers.append(self._slot(fields[0]))
            else:  # The driver reads a 32-bit parameter from the low half of its word.
                pointers.append(_in_frame(_HEAD + len(parameters) + len(words)))
                words += map(self._slot, fields)
        grid = (launch.blocks or 0, 1, 1, launch.threads, 1, 1, shared_bytes)
        arguments = (function, *grid, _Slot(_STREAM), _in_frame(_HEAD), 0)
        return [*_call(driver.address("cuLaunchKernel"), *arguments), *pointers, *words]

    def for_cpu(self, launches: Sequence[Launch], count: int, device: torch.device) -> int:
        """The outer frame ends with the words of the inner run, and each thread's counters."""
        most = max(launch.threads for launch in launches)
        parallel, barrier, *queries = threads.team() if most > 1 else _alone()
        shared = [_Slot(index) for index in range(_STREAM, _FIRST_ADDRESS + count)]
        counters, regions = _Slot(_RUN, (1 + len(shared)) * WORD_BYTES), []
        for region in [[each] for each in launches] if parallel and not barrier else [launches]:
            calls: list[list[_Slot]] = []
            for number, launch in enumerate(region):
                kernel, _ = launch.kernel.load(device)
                calls += [_call(barrier)] if barrier and calls else []
                team: list[Any] = [counters, number % 2, launch.threads, *queries]
                calls.append(_call(kernel, _in_frame(_HEAD), *team))
                calls[-1] += map(self._slot, launch.arguments.values())
            inner = (_executor(), _in_frame(_HEAD))
            regions.append(_call(parallel, *inner, most, 0) if parallel else _call(*inner))
            regions[-1] += [_Slot(_NOTHING, self._program(calls)), *shared]
            regions[-1] += [_Slot(_NOTHING)] * (most * tracing.COUNTER_WORDS)
        return self._program(regions)

    def _program(self, calls: Sequence[Sequence[_Slot]]) -> int:
        """The longest frame, the number of calls, where the slots of each begin, and the slots."""
        starts = itertools.accumulate([2 * len(call) for call in calls], initial=3 + len(calls))
        slots = [number for call in calls for slot in call for number in slot]
        return self._keep(array.array("q", [max(map(len, calls)), len(calls), *starts, *slots]))

    def _slot(self, argument: Argument) -> _Slot:
        if isinstance(argument, Buffer):
            index, offset = self._place(argument)
            return _Slot(_FIRST_ADDRESS + index, offset)
        if isinstance(argument, bytes):
            return _Slot(_NOTHING, self._keep(array.array("B", argument)))
        if argument is None or isinstance(argument, int):
            return _Slot(_NOTHING, argument or 0)
        return _Slot(_NOTHING, argument.load(torch.device("cpu"))[0])

    def _keep(self, memory: "array.array[int]") -> int:
        self._memory.append(memory)
        return memory.buffer_info()[0]


def _call(function: int, *arguments: int | _Slot) -> list[_Slot]:
    words = (function, *arguments, *[0] * (_HEAD - 1 - len(arguments)))
    return [word if isinstance(word, _Slot) else _Slot(_NOTHING, word) for word in words]


def _in_frame(index: int) -> _Slot:
    return _Slot(_FRAME, index * WORD_BYTES)


@functools.cache
def _executor() -> int:
    return compiler.load("execute", None, lambda: tracing.record(execute, 1))


@functools.cache
def _alone() -> threads.Team:
    """For one thread, which starts no region, and may be in somebody else's."""

    def constant(number: int) -> int:
        function = functools.partial(tracing.record, lambda: Int(tracing.word(number)), 0)
        return compiler.load("constant", number, function)

    return threads.Team(0, None, constant(0), constant(1))
