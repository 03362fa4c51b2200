"""The section and the chart of whole models, from runs of `faltung bench models`."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from families import figures
from tables import RESULTS, described, table

from faltung.bench.models.rows import ModelRow, fastest
from faltung.bench.models.tasks import TASKS
from faltung.cli.terminal import duration

# The first run has every task and route. The others repeat both compilers on host-bound tasks.
_NAMES = ("models", "models-second", "models-third")
RECORDS = [json.loads((RESULTS / f"{name}-h200.json").read_text()) for name in _NAMES]
RUNS = [[ModelRow(**row) for row in record["rows"]] for record in RECORDS]
MACHINE = RECORDS[0]["machine"]
PEER, OURS = "torch.compile", ("faltung.compile", "freeze")
CASES = [task.name for task in TASKS]
USUAL = [case for case in CASES if not case.startswith("extra")]
NOTES = """\
"Idle" is the share of a step in which the GPU ran no kernel. It is rough, since the kernels' times
come from one further step under the profiler. Up to 18 jobs compiled at once on 16 cores, which
lengthens each cold start several times. Under both compilers, Dynamo breaks Wan's decoder into many
graphs, and much of ours ran in eager mode.

The host is a virtual machine that is slow to launch kernels, so a step of some hundred launches
waits for Python, and its time varies widely. Four such tasks have two more runs. Those shared
a second host, where their jobs compiled side by side and were timed one at a time. The tables above
have the compilers' run with the median speed-up. Their `eager` and `convert` are always from the
first run, so compare those two only with each other.
"""


def speedup_in(run: list[ModelRow], case: str) -> float:
    return fastest(run, case, [PEER]).time / fastest(run, case, OURS).time


def runs_of(case: str) -> list[list[ModelRow]]:
    return [run for run in RUNS if fastest(run, case, [PEER])]


def median_run(case: str) -> list[ModelRow]:
    runs = sorted(runs_of(case), key=lambda run: speedup_in(run, case))
    return runs[(len(runs) - 1) // 2]


def best(case: str, route: str) -> ModelRow | None:
    """In the route's faster memory format, and in the median run if that has the route."""
    return fastest(median_run(case), case, [route]) or fastest(RUNS[0], case, [route])


def speedup(case: str) -> float:
    return speedup_in(median_run(case), case)


def summary() -> Iterator[list[str]]:
    for route, peer in (*((route, PEER) for route in OURS), ("convert", "eager")):
        rows = {case: best(case, route) for case in CASES}
        ratios = {c: best(c, peer).time / row.time for c, row in rows.items() if row}
        link = f"[Whole models, by `{route.removeprefix('faltung.')}`](results/models.md)"
        yield [link, "GPU", peer, *figures(ratios, [])]


def section() -> Iterator[str]:
    def time(case: str, route: str) -> str:
        return duration(row.time) if (row := best(case, route)) else ""

    mean = statistics.geometric_mean(map(speedup, USUAL))
    yield "## Beside torch.compile, on a GPU\n"
    yield (
        f"`faltung bench models`: {described(MACHINE)}. Wall times of a step in "
        f"bfloat16. The speed-up is that of the faster of `faltung.compile` and `freeze` over "
        f"`{PEER}`. Its geometric mean is {mean:.2f}x, without the extra tasks. `freeze` does not "
        "train.\n"
    )
    routes = (PEER, *OURS, "eager", "convert")
    lines = ([case, f"{speedup(case):.2f}x", *(time(case, r) for r in routes)] for case in CASES)
    yield table(("Task", "Speed-up", *(f"`{route}`" for route in routes)), lines)
    yield f"Each cell below has `{PEER}`'s figure, and then `faltung.compile`'s.\n"
    yield table(("Task", "Peak memory, GB", "Cold start, s", "Idle"), map(_costs, CASES))
    yield NOTES
    repeated = (case for case in CASES if len(runs_of(case)) > 1)
    yield table(("Task", f"`{PEER}` / `{OURS[0]}`, by run", "Speed-ups"), map(_repeats, repeated))


def _repeats(case: str) -> list[str]:
    runs = runs_of(case)
    pairs = ([fastest(run, case, [route]).time for route in (PEER, OURS[0])] for run in runs)
    times = "; ".join(" / ".join(map(duration, pair)) for pair in pairs)
    return [case, times, "; ".join(f"{speedup_in(run, case):.2f}x" for run in runs)]


def _costs(case: str) -> list[str]:
    both = [best(case, route) for route in (PEER, OURS[0])]
    columns = (
        [f"{row.peak_bytes / 1e9:.2f}" for row in both],
        [f"{row.cold_start:.0f}" for row in both],
        [f"{row.shares['idle']:.0%}" for row in both],
    )
    return [case, *map(" / ".join, columns)]


def draw_chart(path: Path) -> None:
    figure, both = plt.subplots(1, 2, figsize=(7.5, 2.6), sharex=True, layout="constrained")
    for axes, kind, title in zip(
        both, ("train:", "infer:"), ("Training", "Inference"), strict=True
    ):
        cases = sorted((case for case in USUAL if case.startswith(kind)), key=speedup)
        bars = axes.barh([case.removeprefix(kind) for case in cases], [*map(speedup, cases)])
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.5, linestyle=":")
        axes.set(title=title, xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Speed-up over {PEER}, bfloat16, {MACHINE['device']}")
    figure.savefig(path, metadata={"Date": None})
