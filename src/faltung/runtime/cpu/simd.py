"""Vectors of floats for traced kernels, as wide as the processor's registers."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Generic

import torch
from llvmlite import ir

from faltung.runtime.cpu import conversion, tracing
from faltung.runtime.cpu.tracing import Bool, Int, Integer, Traced, Value, current, operation, word

_INT32 = ir.IntType(32)


class Vector(Value):
    @classmethod
    def zeros(cls) -> "Vector":
        return cls(_vector_type()(None))

    @classmethod
    def full(cls, number: float) -> "Vector":
        return cls(_vector_type()([number] * current().lanes))

    @classmethod
    def of(cls, number: Integer) -> "Vector":
        """A run-time integer, in every lane."""
        real = conversion.element_type(current().real)
        return cls(splat(current().builder.sitofp(word(number), real)))

    @classmethod
    def lift(cls, value: "Vector | float") -> "Vector":
        return value if isinstance(value, Vector) else cls.full(value)

    @staticmethod
    def cover(length: Integer) -> Iterator[tuple[Int, Integer]]:
        """A loop over whole vectors, and then over any rest: each one's start and count."""
        lanes = current().lanes
        end = Int(word(length)) // lanes * lanes
        yield from ((start, lanes) for start in tracing.loop(0, end, lanes))
        with tracing.when(end < length):
            yield end, length - end

    __add__, __radd__ = operation("add"), operation("add", swapped=True)
    __sub__, __rsub__ = operation("sub"), operation("sub", swapped=True)
    __mul__, __rmul__ = operation("mul"), operation("mul", swapped=True)
    __truediv__, __rtruediv__ = operation("div"), operation("div", swapped=True)

    def __neg__(self) -> "Vector":
        return Vector(current().builder.fneg(self.llvm))

    def __lt__(self, other: "Vector | float") -> "Mask":
        """False for NaN."""
        return Mask(current().builder.fcmp_ordered("<", self.llvm, self.operand(other)))

    def __gt__(self, other: "Vector | float") -> "Mask":
        return Vector.lift(other) < self

    def __le__(self, other: "Vector") -> "Mask":
        """False for NaN."""
        return Mask(current().builder.fcmp_ordered("<=", self.llvm, other.llvm))

    def equals(self, other: "Vector") -> "Mask":
        return Mask(current().builder.fcmp_ordered("==", self.llvm, other.llvm))

    def is_finite(self) -> "Mask":
        return abs(self) < Vector.full(math.inf)

    def __abs__(self) -> "Vector":
        return Vector(_intrinsic("fabs.{}", _vector_type(), self.llvm))

    def minimum(self, other: "Vector") -> "Vector":
        """`other` if either is NaN, which takes one instruction."""
        return (self < other).choose(self, other)

    def maximum(self, other: "Vector") -> "Vector":
        """`other` if either is NaN."""
        return (other < self).choose(self, other)

    def plus(self, scale: "Vector | float", other: "Vector") -> "Vector":
        """`self + scale * other`, in one instruction where there is one."""
        terms = (self.operand(scale), other.llvm, self.llvm)
        return Vector(_intrinsic("fmuladd.{}", _vector_type(), *terms))

    def only_if(self, condition: Bool) -> "Vector":
        """And otherwise zeros."""
        return Mask(condition.llvm).choose(self, Vector.zeros())

    def low_bits_as_exponent(self) -> "Vector":
        """Of float32 values: the powers of 2 whose exponent fields are their last eight bits."""
        builder, lanes = current().builder, current().lanes
        bits = builder.bitcast(self.llvm, ir.VectorType(_INT32, lanes))
        return Vector(builder.bitcast(builder.shl(bits, _integers([23] * lanes)), _vector_type()))

    def round(self) -> "Vector":
        """Half to even."""
        return Vector(_intrinsic("rint.{}", _vector_type(), self.llvm))

    def clamp(self, lowest: "Vector", highest: "Vector") -> "Vector":
        """NaN becomes `lowest`."""
        return self.maximum(lowest).minimum(highest)

    def sqrt(self) -> "Vector":
        return Vector(_intrinsic("sqrt.{}", _vector_type(), self.llvm))

    def larger_magnitude(self, other: "Vector") -> "Vector":
        """Of float32 values that are not negative. Their bits are compared, so NaN wins."""
        builder, integers = current().builder, ir.VectorType(_INT32, current().lanes)
        left, right = (builder.bitcast(vector.llvm, integers) for vector in (self, other))
        larger = builder.select(builder.icmp_signed(">", left, right), left, right)
        return Vector(builder.bitcast(larger, _vector_type()))

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"] = operator.add) -> "Vector":
        """The lanes combined, in each of them."""
        lanes, values = current().lanes, self
        for step in range(lanes.bit_length() - 1):
            order = [lane ^ 1 << step for lane in range(lanes)]
            values = combine(values, Vector(_shuffle(values.llvm, order)))
        return values


def store_transposed(rows: list[Vector], places: list["Pointer"]) -> None:
    """A square. Each step swaps the blocks that lie off the diagonals of larger blocks."""
    lanes, values = len(rows), [row.llvm for row in rows]
    for size in (2**step for step in range(lanes.bit_length() - 1)):
        upper = [n + (lanes - size) * bool(n & size) for n in range(lanes)]
        orders = [_integers(upper), _integers([n + size for n in upper])]
        values = [
            current().builder.shuffle_vector(
                values[n & ~size], values[n | size], orders[n & size > 0]
            )
            for n in range(lanes)
        ]
    for place, column in zip(places, values, strict=True):
        place.store(Vector(column))


class Mask(Value):
    """A truth value for each lane."""

    @classmethod
    def first(cls, count: Integer) -> "Mask":
        return cls(_mask(count))

    __and__, __or__ = operation("and_"), operation("or_")

    def holds_everywhere(self) -> Bool:
        builder, bits = current().builder, ir.IntType(current().lanes)
        return Bool(builder.icmp_signed("==", builder.bitcast(self.llvm, bits), bits(-1)))

    def fails_anywhere(self) -> Bool:
        return Bool(current().builder.not_(self.holds_everywhere().llvm))

    def choose(self, if_true: Vector, if_false: Vector) -> Vector:
        return Vector(current().builder.select(self.llvm, if_true.llvm, if_false.llvm))


class Accumulator(Generic[Traced]):
    """A vector that keeps its value across run-time loops and tests. It lives in a register."""

    def __init__(self, start: Traced) -> None:
        builder, self._kind = current().builder, type(start)
        block = builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        self._slot = builder.alloca(start.llvm.type)
        builder.position_at_end(block)
        builder.store(start.llvm, self._slot)

    @property
    def value(self) -> Traced:
        return self._kind(current().builder.load(self._slot))

    def set(self, values: Traced) -> None:
        current().builder.store(values.llvm, self._slot)

    def add_product(self: "Accumulator[Vector]", left: Vector, right: Vector) -> None:
        self.set_in_order(self.value.plus(left, right))

    def set_in_order(self, values: Traced) -> None:
        builder, register_class, sums = current().builder, current().register_class, values.llvm
        if register_class:
            # An empty instruction pins the order. Left alone, LLVM finishes one sum before it
            # starts the next, which keeps every operand live, spills, and costs 3x under AVX2.
            signature = ir.FunctionType(sums.type, [sums.type])
            sums = builder.asm(signature, "", f"={register_class},0", [sums], side_effect=True)
        builder.store(sums, self._slot)


Sums = list[list[Accumulator[Vector]]]


def register_tile(rows: int, cols: int, start: Vector | None = None) -> Sums:
    start = Vector.zeros() if start is None else start
    return [[Accumulator(start) for _ in range(cols)] for _ in range(rows)]


class Pointer(Value):
    """The address of an element, which loads and stores convert. Adding counts in elements."""

    def __init__(self, llvm: ir.Value, dtype: torch.dtype) -> None:
        super().__init__(llvm)
        self.dtype = dtype

    @classmethod
    def at(cls, address: Integer, dtype: torch.dtype | None = None) -> "Pointer":
        """By default, of the kernel's own kind of float."""
        dtype = dtype or current().real
        pointer = conversion.element_type(dtype).as_pointer()
        return cls(current().builder.inttoptr(word(address), pointer), dtype)

    @classmethod
    def of_thread(cls, address: Integer, elements: Integer) -> "Pointer":
        """This thread's own scratch, of which each has so many `elements`."""
        return cls.at(address) + tracing.thread_number() * elements

    @property
    def address(self) -> Int:
        return Int(current().builder.ptrtoint(self.llvm, tracing.WORD))

    def __add__(self, elements: Integer) -> "Pointer":
        return Pointer(current().builder.gep(self.llvm, [word(elements)]), self.dtype)

    def load(self, stride: int = 1) -> Vector:
        """Every `stride`-th element. This touches `stride` whole vectors."""
        lanes = current().lanes
        values = current().builder.load(self._to_vector(lanes * stride), align=self.dtype.itemsize)
        return self._widened(_shuffle(values, [lane * stride for lane in range(lanes)]))

    def store(self, values: Vector) -> None:
        current().builder.store(self._narrowed(values), self._to_vector(), self.dtype.itemsize)

    def prefetch(self) -> None:
        """Start to bring this cache line to L2. Any address is safe."""
        address = current().builder.bitcast(self.llvm, _INT32.as_pointer())
        options = (_INT32(0), _INT32(2), _INT32(1))  # to read, to keep in L2, as data
        _intrinsic("prefetch.p0", ir.VoidType(), address, *options)

    def load_one(self) -> Vector:
        """One element, in every lane."""
        return self._widened(splat(current().builder.load(self.llvm)))

    def store_one(self, values: Vector) -> None:
        """The first lane."""
        builder = current().builder
        builder.store(builder.extract_element(self._narrowed(values), _INT32(0)), self.llvm)

    def load_first(self, count: Integer) -> Vector:
        """Up to `count` elements, then zeros. Nothing past them is touched, or converted."""
        builder = current().builder
        # Masks are kept for the edges: NEON has none, and those of AVX2 are slow.
        with tracing.either(count >= current().lanes) as (whole, partial):
            with whole:
                loaded = [(self.load().llvm, builder.block)]
            with partial:
                zeros = Vector.zeros().llvm
                masked = _intrinsic("masked.load.{}.p0", _vector_type(), *self._first(count), zeros)
                loaded.append((masked, builder.block))
        values = builder.phi(_vector_type())
        for source in loaded:
            values.add_incoming(*source)
        return Vector(values)

    def store_first(self, values: Vector, count: Integer) -> None:
        """Up to `count` lanes, without conversion."""
        with tracing.either(count >= current().lanes) as (whole, partial):
            with whole:
                self.store(values)
            with partial:
                _intrinsic("masked.store.{}.p0", ir.VoidType(), values.llvm, *self._first(count))

    def _first(self, count: Integer) -> tuple[ir.Value, ...]:
        """The address, alignment and mask that LLVM's masked accesses take."""
        return self._to_vector(), _INT32(self.dtype.itemsize), _mask(count)

    def gather(self, stride: Integer, count: Integer) -> Vector:
        """Up to `count` elements that lie `stride` apart, then the last of them again."""
        builder, values = current().builder, Vector.zeros().llvm
        for lane, place in self._lanes(stride, count):
            values = builder.insert_element(values, builder.load(place.llvm), lane)
        return Vector(values)

    def scatter(self, values: Vector, stride: Integer, count: Integer) -> None:
        """Up to `count` lanes. The others go first, to the place of the last."""
        builder = current().builder
        for lane, place in reversed(self._lanes(stride, count)):
            builder.store(builder.extract_element(values.llvm, lane), place.llvm)

    def _lanes(self, stride: Integer, count: Integer) -> list[tuple[ir.Value, "Pointer"]]:
        lanes = range(current().lanes)
        return [(_INT32(lane), self + tracing.minimum(lane, count - 1) * stride) for lane in lanes]

    def _to_vector(self, lanes: int | None = None) -> ir.Value:
        stored = ir.VectorType(conversion.element_type(self.dtype), lanes or current().lanes)
        return current().builder.bitcast(self.llvm, stored.as_pointer())

    def _widened(self, values: ir.Value) -> Vector:
        return Vector(conversion.widen(current().builder, values, self.dtype, current().real))

    def _narrowed(self, values: Vector) -> ir.Value:
        return conversion.narrow(current().builder, values.llvm, self.dtype)


def _vector_type() -> ir.Type:
    return ir.VectorType(conversion.element_type(current().real), current().lanes)


def _integers(values: list[int]) -> ir.Value:
    return ir.VectorType(_INT32, len(values))(values)


def _shuffle(values: ir.Value, order: list[int]) -> ir.Value:
    if order == list(range(values.type.count)):
        return values
    return current().builder.shuffle_vector(values, values, _integers(order))


def splat(scalar: ir.Value, lanes: int | None = None) -> ir.Value:
    builder, lanes = current().builder, lanes or current().lanes
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return _shuffle(builder.insert_element(undefined, scalar, _INT32(0)), [0] * lanes)


def _mask(count: Integer) -> ir.Value:
    builder, lanes = current().builder, current().lanes
    limit = splat(builder.trunc(word(count), _INT32))
    return builder.icmp_signed("<", _integers(list(range(lanes))), limit)


def _intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = f"v{current().lanes}f{8 * current().real.itemsize}"
    return tracing.call(f"llvm.{name.format(kind)}", result, *arguments)
