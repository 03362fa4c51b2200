"""The checks of ../error_model.py, with a vector across channels. This is traced."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from faltung.conv.algorithms.winograd import error_model as rule
from faltung.runtime.cpu.simd import Accumulator, Mask, Pointer, Vector
from faltung.runtime.cpu.tracing import Bool, Integer

_CORE_OF_PLACE = (None, 0, 0, 1, 1, None)  # along either axis of a patch
_Vectors = TypeVar("_Vectors", "Summary", "Limits")


def store_all(vectors: Iterable[Vector], place: Pointer, pitch: Integer) -> None:
    for vector in vectors:
        place.store(vector)
        place += pitch


def load_all(kind: type[_Vectors], place: Pointer, pitch: Integer) -> _Vectors:
    return kind._make((place + index * pitch).load() for index in range(len(kind._fields)))


class Summary(NamedTuple):
    """Of some of a filter's taps, w."""

    magnitude: Vector  # Σ|w|
    squares: Vector
    total: Vector
    repeated: Vector  # Σ|w| of the inputs whose taps are those of an input just before
    zeros: Vector  # how many there are

    @classmethod
    def empty(cls) -> "Summary":
        return cls._make([Vector.zeros()] * len(cls._fields))

    @classmethod
    def of(cls, taps: Sequence[Vector], is_repeated: Mask) -> "Summary":
        zero, one = Vector.zeros(), Vector.full(1)
        terms = [(abs(tap), tap * tap, tap, tap.equals(zero).choose(one, zero)) for tap in taps]
        magnitude, squares, total, zeros = (
            functools.reduce(operator.add, column) for column in zip(*terms, strict=True)
        )
        return cls(magnitude, squares, total, is_repeated.choose(magnitude, zero), zeros)

    def merged(self, other: "Summary") -> "Summary":
        return Summary._make(map(operator.add, self, other))


class Limits(NamedTuple):
    """Each is multiplied by a patch's peak."""

    slack: Vector
    floor: Vector
    growth: Vector

    @classmethod
    def of(cls, filter: Summary, taps: Integer, planes: Integer) -> "Limits":
        full, zeros = Vector.full, Vector.zeros()
        spread = (filter.squares * Vector.of(planes)).sqrt() / filter.magnitude
        drift = full(rule.DRIFT) * abs(filter.total) / filter.magnitude
        slack = (spread * full(rule.NOISE).plus(rule.SPIKE, spread)).maximum(drift)
        slack = slack.maximum(full(rule.LEAST_SLACK))  # which also serves a filter of zeros
        repeats = filter.magnitude < filter.repeated + filter.repeated
        is_tiny = (zeros < filter.magnitude) & (filter.magnitude < rule.LEAST_MAGNITUDE)
        slack = (repeats | is_tiny).choose(full(rule.NEVER_TRUSTED), slack)
        is_dense = filter.zeros <= full(rule.MOST_ORDINARY_ZEROS) * Vector.of(taps)
        is_ordinary = is_dense & (slack <= full(rule.MOST_ORDINARY_SLACK))
        floor = is_ordinary.choose(zeros, full(2 * rule.EPSILON) * slack * filter.magnitude)
        return cls(slack, floor, full(rule.GROWTH).plus(rule.GROWTH, filter.magnitude))

    def hold(self, peak: Vector, quiet: Vector, smallest: Vector) -> Mask:
        is_accurate = (self.slack * peak <= quiet) & (self.floor * peak <= smallest)
        return is_accurate & (self.growth * peak).is_finite()


class Levels:
    """The largest magnitudes in a patch: of each core, and of the rim around them."""

    def __init__(self) -> None:
        self._rim = Accumulator(Vector.zeros())
        self._cores = {(r, c): Accumulator(Vector.zeros()) for r in range(2) for c in range(2)}

    def note(self, row: int, col: int, values: Vector) -> Vector:
        """Returns the values."""
        down, right = _CORE_OF_PLACE[row], _CORE_OF_PLACE[col]
        level = self._rim if down is None or right is None else self._cores[down, right]
        level.set(level.value.larger_magnitude(abs(values)))
        return values

    def peak_and_quiet(self, has_lower_half: Bool, has_right_half: Bool) -> tuple[Vector, Vector]:
        """The cores of outputs that the target lacks do not count as quiet."""
        larger = Vector.larger_magnitude
        peak = functools.reduce(larger, [c.value for c in self._cores.values()], self._rim.value)
        quiet = self._cores[0, 0].value.reduce(larger)
        counts = {(0, 1): has_right_half, (1, 0): has_lower_half}
        counts[1, 1] = has_lower_half & has_right_half
        for place, condition in counts.items():
            level = self._cores[place].value.reduce(larger)
            quiet = Mask(condition.llvm).choose(quiet.minimum(level), quiet)
        return peak.reduce(larger), quiet
