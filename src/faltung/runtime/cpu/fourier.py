"""Fourier transforms in place, one in each lane. This is traced: see tracing.py.

A strip is a power of two of points, each a vector of real parts and then one of imaginary parts.
Its spectrum is left in bit-reversed order, which a product of spectra does not mind.
"""

from typing import NamedTuple

import numpy as np

from faltung.runtime.cpu.simd import Pointer, Vector
from faltung.runtime.cpu.tracing import Integer, current, loop

_LEVELS_IN_A_PASS = 2  # Four points and their twiddle factors fill 16 registers.


def twiddle_factors(size: int) -> bytes:
    return np.exp(-2j * np.pi * np.arange(size // 2) / size).tobytes()


def bit_reversal(size: int) -> list[int]:
    """The frequency at each point of a spectrum."""
    digits = size.bit_length() - 1
    return [int(f"{point:0{digits}b}"[::-1], 2) for point in range(size)]


class Complex(NamedTuple):
    real: Vector
    imag: Vector

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: "Complex") -> "Complex":
        real = (self.real * other.real).plus(-self.imag, other.imag)
        return Complex(real, (self.real * other.imag).plus(self.imag, other.real))


class Strip(NamedTuple):
    start: Pointer
    size: int

    def at(self, point: Integer, part: int) -> Pointer:
        return self.start + (2 * point + part) * current().lanes

    def load(self, point: Integer) -> Complex:
        return Complex(self.at(point, 0).load(), self.at(point, 1).load())

    def store(self, point: Integer, value: Complex) -> None:
        for part, values in enumerate(value):
            self.at(point, part).store(values)

    def transform(self, twiddles: Pointer, is_inverse: bool = False) -> None:
        """By decimation in frequency, or back by decimation in time. Neither scales."""
        levels = range(self.size.bit_length() - 1)
        passes = [levels[at : at + _LEVELS_IN_A_PASS] for at in levels[::_LEVELS_IN_A_PASS]]
        for each in passes if is_inverse else reversed(passes):
            self._pass(twiddles, 2 ** each[0], len(each), is_inverse)

    def _pass(self, twiddles: Pointer, apart: int, levels: int, is_inverse: bool) -> None:
        """Some levels of butterflies in registers. The lowest joins points that lie `apart`."""
        count, halves = 2**levels, [2**level for level in range(levels)]

        def twiddle(position: Integer, half: int) -> Complex:
            place = twiddles + position * (self.size // (half * apart))
            real, imag = place.load_one(), (place + 1).load_one()
            return Complex(real, -imag if is_inverse else imag)

        for offset in loop(0, apart):
            factors = {h: [twiddle(offset + n * apart, h) for n in range(h)] for h in halves}
            for first in loop(offset, self.size, count * apart):
                points = [self.load(first + n * apart) for n in range(count)]
                for half in halves if is_inverse else reversed(halves):
                    for n in (n for n in range(count) if not n & half):
                        low, high, factor = points[n], points[n + half], factors[half][n % half]
                        high = high.times(factor) if is_inverse else high
                        points[n], high = low.plus(high), low.minus(high)
                        points[n + half] = high if is_inverse else high.times(factor)
                for n, point in enumerate(points):
                    self.store(first + n * apart, point)
