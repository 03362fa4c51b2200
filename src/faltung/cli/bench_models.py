"""`faltung bench models`"""

import itertools
import statistics
from collections.abc import Callable, Sequence

from faltung.bench.models import kernels, processes, rows, tasks
from faltung.bench.models.rows import ModelRow
from faltung.bench.results import Settings
from faltung.cli import terminal
from faltung.cli.terminal import duration

_KINDS = (*kernels.KINDS, "idle")
_PEER = "torch.compile"


def measure(
    jobs: Sequence[tasks.Job],
    settings: Settings,
    most_at_once: int,
    seconds: float,
    record: Callable[[list[ModelRow]], None],
) -> bool:
    """Prints and records each row as it comes, and then the tables. Are all rows whole?"""
    measured: list[ModelRow] = []
    for row in rows.checked(processes.run(jobs, settings, most_at_once, seconds), settings):
        measured.append(row)
        record(measured)
        news = [duration(row.time)] if row.time else []
        news += row.failure.splitlines()[-1:] if row.failure else []
        print(f"{row.case}, {row.route}, {row.layout}: {'; '.join(news)}", flush=True)
    print()
    _show(measured)
    return not any(row.failure for row in measured)


def _show(measured: list[ModelRow]) -> None:
    cases = [task.name for task in tasks.TASKS]
    pairs = itertools.product(cases, tasks.ROUTES)
    best = [row for case, route in pairs if (row := rows.fastest(measured, case, [route]))]
    if not best:
        return
    terminal.print_table(
        f"Each route in its faster format. The speed-up is over {_PEER}.",
        ("task", "route", "channels"),
        ("time", "speed-up", "peak", "cold start", "error", *_KINDS),
        (_cells(row, _speedup(row, measured)) for row in best),
    )
    ours = (rows.fastest(best, case, ("faltung.compile", "freeze")) for case in cases)
    if speedups := [ratio for row in ours if row and (ratio := _speedup(row, measured))]:
        mean = f"{statistics.geometric_mean(speedups):.2f}x"
        print(f"Geometric mean of {len(speedups)}, by faltung.compile or freeze: {mean} {_PEER}.")


def _speedup(row: ModelRow, measured: list[ModelRow]) -> float | None:
    peer = rows.fastest(measured, row.case, [_PEER])
    return peer.time / row.time if peer and peer.time and row.time else None


def _cells(row: ModelRow, speedup: float | None) -> list[str]:
    return [
        *(row.case, row.route, row.layout.removeprefix("channels "), duration(row.time or 0)),
        f"{speedup:.2f}x" if speedup else "",
        f"{row.peak_bytes / 1e9:.2f} GB" if row.peak_bytes else "",
        f"{row.cold_start:.0f} s",
        f"{max(row.errors.values()):.0e}",
        *(f"{row.shares[kind]:.0%}" if row.shares else "" for kind in _KINDS),
    ]
