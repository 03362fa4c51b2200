"""A problem is a short program, so that what is printed for a miss is just what ran."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch

from faltung.conv import reference

Names = dict[str, Any]


class Trial(NamedTuple):
    source: str  # It leaves a `result`.
    error: Callable[[Names], float]  # of that, given all that the program has named
    limit: float

    def miss(self) -> str | None:
        """Runs it, and says what is wrong, if anything is."""
        names: Names = {}
        try:
            with torch.backends.cudnn.flags(enabled=True):
                exec(self.source, names)
                error = self.error(names)
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"
        return None if error <= self.limit else f"error {error:.1e}, over {self.limit:.1e}"


class Script:
    """A program while it is drawn."""

    def __init__(self, random: Random, device: torch.device) -> None:
        self.random, self.device, self.is_gpu = random, device, device.type == "cuda"
        self.usual_axis = self.pick(-1, 1)
        self.lines = ["import torch, faltung", f"torch.manual_seed({random.getrandbits(31)})"]

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def tensor(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, values: str = "torch.randn({})"
    ) -> None:
        """Names a tensor that has any axis innermost, and may be a misaligned part of another."""
        axis = self.pick(*[self.usual_axis] * 5, -1, 1, 0) % len(shape)
        spare = self.pick(0, 0, 0, 1)
        sizes = [*shape[:axis], *shape[axis + 1 :], shape[axis] + spare]
        view = "[..., 1:]" * spare + f".movedim(-1, {axis})" * (axis < len(shape) - 1)
        self.lines.append(f'{name} = {values.format(sizes)}.to("{self.device}", {dtype}){view}')

    def trial(self, result: str, error: Callable[[Names], float], limit: float) -> Trial:
        return Trial("\n".join([*self.lines, f"result = {result}"]), error, limit)


def call(function: str, *names: str, **options: Any) -> str:
    return f"faltung.{function}({', '.join([*names, *(f'{k}={v!r}' for k, v in options.items())])})"


def check_kind(result: torch.Tensor, dtype: torch.dtype, shape: torch.Size) -> None:
    if (result.dtype, result.shape) != (dtype, shape):
        raise ValueError(f"the result is {result.dtype} of {result.shape}, not {dtype} of {shape}")


def relative_error(
    result: torch.Tensor, dtype: torch.dtype, expected: torch.Tensor, typical: float
) -> float:
    check_kind(result, dtype, expected.shape)
    return reference.error(result, expected, typical)
