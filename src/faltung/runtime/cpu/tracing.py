"""Writing a CPU kernel as a Python function, which is run once to record it as LLVM code.

Python's own numbers, loops and tests belong to compile time, so `range` unrolls and `if`
specialises. `Int`, `loop` and `when` belong to run time:

    for row in loop(0, params.rows):        # a loop in the kernel
        for tap in range(3):             # three copies of the body
            with when(row + tap < params.rows):
                ...
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from llvmlite import ir

WORD = ir.IntType(64)
_BIT = ir.IntType(1)
WORD_BYTES = 8
COUNTER_WORDS = 8  # A cache line for each thread, with its counters for this launch and the next.
ENTRY = "faltung_kernel"


class Trace(NamedTuple):
    """The kernel being recorded."""

    builder: ir.IRBuilder
    real: torch.dtype  # of its vectors
    lanes: int
    register_class: str  # a vector register, as a constraint of inline assembly
    counter: Any = None  # the address of the first thread's
    thread: Any = None
    threads: Any = None


_trace: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
current = _trace.get


def record(function: Callable[..., "Int | None"], arity: int, *vectors: Any) -> str:
    """The LLVM source of a function of 64-bit integers. `vectors` are the fields of a `Trace`."""
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD] * arity), ENTRY)
    entry.attributes.add("nounwind")
    builder = ir.IRBuilder(entry.append_basic_block())
    token = _trace.set(Trace(builder, *(vectors or (torch.float32, 1, ""))))
    try:
        result = function(*map(Int, entry.args))
    finally:
        _trace.reset(token)
    builder.ret(word(0 if result is None else result))
    return str(module)


def record_kernel(kernel: Callable[[Any], None], params: type, *vectors: Any) -> str:
    """It gets a `params` whose fields are `Int`s. `entry` has the arguments of the compiled code.

    `number` and `team_size` are functions. OpenMP may give fewer threads than were asked for, and
    another launch of the same region may have asked for more.
    """

    def entry(
        address: Int, counters: Int, turn: Int, most: Int, number: Int, team_size: Int
    ) -> None:
        thread, threads = call_address(number), minimum(most, call_address(team_size))
        write(counters, thread * COUNTER_WORDS + 1 - turn, 0)
        counter = counters + turn * WORD_BYTES
        _trace.set(current()._replace(counter=counter, thread=thread, threads=threads))
        given = _unpacked(params, (read(address, index) for index in itertools.count()))
        with when(thread < threads):
            kernel(given)

    return record(entry, 6, *vectors)


def thread_number() -> "Int":
    """From 0, and under the launch's number of threads."""
    return current().thread


def _unpacked(kind: type, words: Iterator["Int"]) -> Any:
    """A last field that is a tuple of any length becomes an endless iterator."""
    if getattr(kind, "__origin__", None) is tuple:
        return words
    if not hasattr(kind, "_fields"):
        return next(words)
    return kind(*(_unpacked(field, words) for field in kind.__annotations__.values()))


def read(address: "Int", index: "Integer") -> "Int":
    return Int(current().builder.load(_word_at(address, index)))


def write(address: "Int", index: "Integer", value: "Integer") -> None:
    current().builder.store(word(value), _word_at(address, index))


def stack(words: "Integer") -> "Int":
    """The address of so many fresh words."""
    builder = current().builder
    return Int(builder.ptrtoint(builder.alloca(WORD, word(words)), WORD))


def call_address(function: "Int", *arguments: "Integer") -> "Int":
    """Of a C function that returns an `int`. It may take fewer arguments than it is given."""
    builder, signature = current().builder, ir.FunctionType(ir.IntType(32), [WORD] * len(arguments))
    callee = builder.inttoptr(function.llvm, signature.as_pointer())
    return Int(builder.sext(builder.call(callee, list(map(word, arguments))), WORD))


def _word_at(address: "Int", index: "Integer") -> ir.Value:
    builder = current().builder
    return builder.gep(builder.inttoptr(address.llvm, WORD.as_pointer()), [word(index)])


class Value:
    """Something that is known only when the kernel runs."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    def __bool__(self) -> bool:
        raise TypeError("Python cannot test a run-time value; `when` and `select` can")

    def operand(self, other: Any) -> ir.Value:
        """Another value as it is, or a Python number in this one's type, in every lane."""
        if isinstance(other, Value):
            return other.llvm
        return self.llvm.type(other if self.is_float else int(other))

    @property
    def is_float(self) -> bool:
        return not isinstance(getattr(self.llvm.type, "element", self.llvm.type), ir.IntType)


Traced = TypeVar("Traced", bound=Value)


def operation(name: str, swapped: bool = False) -> Callable[[Traced, Any], Traced]:
    """An operator for a class of values: LLVM's instruction of that name, or that for floats."""

    def method(own: Traced, other: Any) -> Traced:
        operands = (own.operand(other), own.llvm) if swapped else (own.llvm, own.operand(other))
        return type(own)(getattr(current().builder, "f" * own.is_float + name)(*operands))

    return method


class Bool(Value):
    __and__ = __rand__ = operation("and_")
    __or__ = __ror__ = operation("or_")


def _comparison(relation: str) -> Callable[["Int", "Integer"], Bool]:
    return lambda left, right: Bool(current().builder.icmp_signed(relation, left.llvm, word(right)))


class Int(Value):
    """A 64-bit integer. Division rounds down, as Python's does, and needs a positive divisor."""

    __add__ = __radd__ = operation("add")
    __mul__ = __rmul__ = operation("mul")
    __sub__, __rsub__ = operation("sub"), operation("sub", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Int":
        return 0 - self

    def __floordiv__(self, divisor: "Integer") -> "Int":
        builder = current().builder
        sign = builder.ashr(self.llvm, WORD(63))  # -1 // d is ~(0 // d), and so on downward
        return Int(builder.xor(builder.udiv(builder.xor(self.llvm, sign), word(divisor)), sign))

    def __rfloordiv__(self, number: int) -> "Int":
        return Int(word(number)) // self

    def __mod__(self, divisor: "Integer") -> "Int":
        return self - self // divisor * divisor


Integer = Int | int
Condition = Bool | bool


def word(number: Integer) -> ir.Value:
    return number.llvm if isinstance(number, Int) else WORD(int(number))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Of an intrinsic, which is declared at its first use."""
    builder = current().builder
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _bit(condition: Condition) -> ir.Value:
    return condition.llvm if isinstance(condition, Bool) else _BIT(int(condition))


def select(condition: Condition, if_true: Integer, if_false: Integer) -> Int:
    return Int(current().builder.select(_bit(condition), word(if_true), word(if_false)))


def minimum(left: Integer, right: Integer) -> Int:
    return select(left < right, left, right)


def maximum(left: Integer, right: Integer) -> Int:
    return select(left > right, left, right)


def when(condition: Condition) -> contextlib.AbstractContextManager[None]:
    """`if`, at run time."""
    return current().builder.if_then(_bit(condition))


def either(condition: Condition) -> Any:
    """`if` and `else`, at run time: `with either(condition) as (then, otherwise)`."""
    return current().builder.if_else(_bit(condition))


def loop(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Int]:
    """`range`, at run time. The body is recorded once, and must not `break` or `continue`."""
    return _repeat(start, stop, lambda previous: previous + step)


def tasks(count: Integer) -> Iterator[Int]:
    """A loop over the numbers below `count` that no other thread has taken. A kernel has one.

    Each thread begins with its own share, so that it finds in its cache what it wrote in the launch
    before, and the weights that it read in the call before. Then it helps the others.
    """
    builder, thread, threads = current().builder, current().thread, current().threads
    for step in loop(thread, thread + threads):
        owner = select(step < threads, step, step - threads)
        start, end = count * owner // threads, count * (owner + 1) // threads
        counter = _word_at(current().counter, owner * COUNTER_WORDS)

        def take(_: Any = None, counter: ir.Value = counter, start: Int = start) -> Int:
            return start + Int(builder.atomic_rmw("add", counter, WORD(1), "monotonic"))

        with when(start + Int(builder.load_atomic(counter, "monotonic", WORD_BYTES)) < end):
            yield from _repeat(take(), end, take)


def share(total: Integer, split: Int, splits: Integer) -> Iterator[Int]:
    """A loop over one of `splits` even shares of the numbers below `total`."""
    return loop(total * split // splits, total * (split + 1) // splits)


def _repeat(start: Integer, stop: Integer, advance: Callable[[Int], Int]) -> Iterator[Int]:
    builder = current().builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    before = builder.block
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(WORD)
    index.add_incoming(word(start), before)
    builder.cbranch(builder.icmp_signed("<", index, word(stop)), body, after)
    builder.position_at_end(body)
    yield Int(index)
    index.add_incoming(advance(Int(index)).llvm, builder.block)
    builder.branch(test)
    builder.position_at_end(after)
