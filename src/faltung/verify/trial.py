"""A problem is a short program, so that what is printed for a miss is just what ran."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch

Names = dict[str, Any]
Errors = dict[str, tuple[float, float]]  # by what is measured: the value, and its limit


class Trial(NamedTuple):
    source: str  # It leaves a `result`.
    errors: Callable[[Names], Errors]  # of that, given all that the program has named

    def miss(self) -> str | None:
        """Runs it, and says what is wrong, if anything is."""
        names: Names = {}
        try:
            with torch.backends.cudnn.flags(enabled=True):
                exec(self.source, names)
                errors = self.errors(names)
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"
        for name, (error, limit) in errors.items():
            if not error <= limit:
                return f"{name} {error:.1e}, over {limit:.1e}"
        return None


class Script:
    """A program while it is drawn."""

    def __init__(self, random: Random, device: torch.device) -> None:
        self.random, self.device, self.is_gpu = random, device, device.type == "cuda"
        # Those that most kernels take there.
        self.dtypes = (torch.float32, torch.float16, torch.bfloat16)[: 3 if self.is_gpu else 1]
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

    def vary(self, name: str, axes: Sequence[int], kinds: Sequence[Callable[..., Any]]) -> Any:
        """Turns a tensor into one of the `kinds` of data.py, half the time. Returns which."""
        kind = self.pick(*kinds, *[None] * len(kinds))
        if kind is not None:
            self.lines[0] = "import torch, faltung, faltung.verify.data"
            self.lines.append(f"faltung.verify.data.{kind.__name__}({name}, {tuple(axes)})")
        return kind

    def trial(self, result: str, errors: Callable[[Names], Errors]) -> Trial:
        return Trial("\n".join([*self.lines, f"result = {result}"]), errors)


def call(function: str, *names: str, **options: Any) -> str:
    return f"faltung.{function}({', '.join([*names, *(f'{k}={v!r}' for k, v in options.items())])})"


def check_kind(result: torch.Tensor, dtype: torch.dtype, shape: torch.Size) -> None:
    if (result.dtype, result.shape) != (dtype, shape):
        raise ValueError(f"the result is {result.dtype} of {result.shape}, not {dtype} of {shape}")
