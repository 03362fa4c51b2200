"""Traced vectors of any length, of 32-bit integers or floats. LLVM cuts them into registers."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from faltung.runtime.cpu import compiler
from faltung.runtime.cpu.simd import Pointer, splat
from faltung.runtime.cpu.tracing import WORD, Int, Integer, Value, call, current, operation, word

_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)
_TYPES = {torch.int32: _INT32, torch.float32: ir.FloatType()}


class Lanes(Value):
    @classmethod
    def load(cls, place: Pointer, count: int) -> "Lanes":
        kind = ir.VectorType(_TYPES[place.dtype], count)
        builder = current().builder
        return cls(builder.load(builder.bitcast(place.llvm, kind.as_pointer()), align=4))

    @classmethod
    def repeated(cls, place: Pointer, count: int) -> "Lanes":
        return cls(splat(current().builder.load(place.llvm), count))

    @classmethod
    def of(cls, number: Integer, count: int) -> "Lanes":
        return cls(splat(current().builder.trunc(word(number), _INT32), count))

    @classmethod
    def logic(cls, function: Callable[[Any, Any, Any], Any], *operands: "Lanes") -> "Lanes":
        """A bitwise function of three registers. On AVX-512 that is one instruction."""
        if compiler.processor() != compiler.AVX512:
            return cls(function(*operands).llvm)
        truth_table = function(0b11110000, 0b11001100, 0b10101010) & 0xFF
        arguments = [*(operand.llvm for operand in operands), _INT32(truth_table)]
        return cls(call("llvm.x86.avx512.pternlog.d.512", arguments[0].type, *arguments))

    @classmethod
    def table_at(cls, address: Int) -> "Lanes":
        """Its 16 bytes, in both halves of an AVX2 register."""
        table = cls.load(Pointer.at(address, torch.int32), 4).llvm
        twice = ir.VectorType(_INT32, 8)([0, 1, 2, 3] * 2)
        return cls(current().builder.shuffle_vector(table, table, twice)).of_bits(8)

    @staticmethod
    def byte_at(address: Int) -> Int:
        builder = current().builder
        return Int(
            builder.zext(builder.load(builder.inttoptr(address.llvm, _BYTE.as_pointer())), WORD)
        )

    def looked_up(self, indices: "Lanes") -> "Lanes":
        """Of a table: its entry for each byte of `indices`."""
        return Lanes(
            call("llvm.x86.avx2.pshuf.b", self.llvm.type, self.llvm, indices.of_bits(8).llvm)
        )

    def of_bits(self, bits: int) -> "Lanes":
        """The same register, as integers of this width."""
        count = self._count * self.llvm.type.element.width // bits
        return Lanes(current().builder.bitcast(self.llvm, ir.VectorType(ir.IntType(bits), count)))

    def widened(self) -> "Lanes":
        """From unsigned integers of fewer bits."""
        return Lanes(current().builder.zext(self.llvm, ir.VectorType(_INT32, self._count)))

    def store(self, place: Pointer) -> None:
        builder = current().builder
        builder.store(self.llvm, builder.bitcast(place.llvm, self.llvm.type.as_pointer()), align=4)

    @property
    def _count(self) -> int:
        return int(self.llvm.type.count)

    __add__, __sub__, __mul__ = operation("add"), operation("sub"), operation("mul")
    __and__, __xor__, __rshift__ = operation("and_"), operation("xor"), operation("lshr")

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def as_floats(self) -> "Lanes":
        kind = ir.VectorType(ir.FloatType(), self._count)
        return self if self.is_float else Lanes(current().builder.sitofp(self.llvm, kind))

    def where_negative(self, other: "Lanes") -> "Lanes":
        """`other` there, and elsewhere itself."""
        return Lanes(current().builder.select(self._compare("<", 0), other.llvm, self.llvm))

    def maximum(self, other: "Lanes") -> "Lanes":
        """NaN if either is."""
        builder, wins = current().builder, self._compare(">", other)
        if self.is_float:
            wins = builder.or_(wins, builder.fcmp_unordered("uno", self.llvm, self.llvm))
        return Lanes(builder.select(wins, self.llvm, other.llvm))

    def store_bits_from(self, limits: "Lanes", place: Pointer) -> None:
        """One word, with a bit for each lane that reaches its limit."""
        builder = current().builder
        bits = builder.bitcast(self._compare(">=", limits), ir.IntType(self._count))
        builder.store(builder.zext(bits, _INT32), place.llvm)

    def _compare(self, relation: str, other: "Lanes | int") -> ir.Value:
        builder = current().builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return compare(relation, self.llvm, self.operand(other))

    def plus_popcount(self, words: "Lanes", by_bytes: bool) -> "Lanes":
        """With `by_bytes`, each of a lane's four bytes keeps a count of its own."""
        builder = current().builder
        kind: Any = ir.VectorType(_BYTE, 4 * self._count) if by_bytes else self.llvm.type
        name = f"llvm.ctpop.v{kind.count}i{kind.element.width}"
        counts = call(name, kind, builder.bitcast(words.llvm, kind))
        sums = builder.add(builder.bitcast(self.llvm, kind), counts)
        return Lanes(builder.bitcast(sums, self.llvm.type))

    def total(self) -> "Lanes":
        """The sum of its integers, in one lane."""
        return Lanes(splat(call(f"llvm.vector.reduce.add.v{self._count}i32", _INT32, self.llvm), 1))

    def sum_of_bytes(self) -> "Lanes":
        halves = (self & 0x00FF00FF) + (self >> 8 & 0x00FF00FF)
        return halves + (halves >> 16) & 0xFFFF
