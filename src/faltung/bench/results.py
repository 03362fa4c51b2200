"""What a benchmark is asked, and what it answers."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faltung.runtime import files

FORMAT = 1


class Settings(NamedTuple):
    device: torch.device
    quick: bool = False


@dataclasses.dataclass(frozen=True)
class Row:
    """One comparison with the peer. Times are in seconds."""

    case: str
    shape: str
    dtype: str
    layout: str
    step: str
    algorithm: str
    time: float | None  # None if the result was wrong
    peer_time: float
    floor_time: float | None = None
    error: float | None = None
    extra_bytes: int | None = None  # peak GPU memory, without the operands and the result
    peer: str = "torch"
    family: str = ""

    @property
    def speedup(self) -> float | None:
        """None if there is none to claim: the result was wrong, or torch computed it.

        The step of an RBM is ours whoever runs its convolutions, and so is any loss in it.
        """
        if self.time is None or (self.algorithm == "torch" and self.family != "rbm"):
            return None
        return self.peer_time / self.time

    @property
    def speedup_text(self) -> str:
        return "none" if self.speedup is None else f"{self.speedup:.2f}x"


class Task(NamedTuple):
    """A case, ready to be measured."""

    name: str
    measure: Callable[[], list[Row]]
    family: str = ""


def dtype_name(dtype: torch.dtype, allows_tf32: bool = False) -> str:
    return "TF32" if allows_tf32 else str(dtype).removeprefix("torch.")


def save(path: Path, machine: dict[str, Any], settings: Settings, rows: Iterable[Any]) -> None:
    """`rows` are dataclasses."""
    head = json.dumps({"format": FORMAT, "quick": settings.quick, "machine": machine})
    lines = ",\n".join(json.dumps(dataclasses.asdict(row)) for row in rows)
    # A row to a line keeps the difference between two runs readable.
    files.write_atomically(path, f'{head[:-1]}, "rows": [\n{lines}\n]}}\n'.encode())
