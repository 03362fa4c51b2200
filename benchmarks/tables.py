"""What the pages of results share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from faltung.bench.results import Row
from faltung.cli.terminal import duration

RESULTS = Path(__file__).parent / "results"


def load(name: str) -> tuple[dict[str, str], list[Row]]:
    """The machine and the rows of one run."""
    record = json.loads((RESULTS / f"{name}.json").read_text())
    return record["machine"], [Row(**row) for row in record["rows"]]


def described(machine: dict[str, str]) -> str:
    libraries = (f"{name} {machine[name]}" for name in ("torch", "cuDNN") if name in machine)
    return ", ".join((machine["device"], *libraries))


def times(row: Row) -> list[str]:
    return ["wrong" if row.time is None else duration(row.time), duration(row.peer_time)]


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *lines))
