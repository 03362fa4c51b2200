"""Makes docs/results.md and docs/speed.svg from the files in benchmarks/results."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib.pyplot as plt

from faltung.bench.layers import ALL_PASSES, BEST_LAYOUT
from faltung.bench.results import Row
from faltung.cli.terminal import duration

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
CHARTED_LAYERS = 10
SECTIONS = {
    "depthwise-h200": "Depthwise layers on a GPU",
    "depthwise-cpu": "Depthwise layers on a CPU",
    "models-h200": "Training steps on a GPU",
    "filter-h200": "Filters on a GPU",
    "filter-cpu": "Filters on a CPU",
}
SWEEPS = {f"sweep-{taps}-h200": taps for taps in (3, 7, 15)}
HEAD = """# Results

`make docs` writes this page from `benchmarks/results`. [Benchmarks](benchmarks.md) has the method.
A speed-up below 1 is a loss, and "none" means that torch's kernel ran. float32 is without TF32.
"""


def load(name: str) -> tuple[dict[str, str], list[Row]]:
    record = json.loads((RESULTS / f"{name}.json").read_text())
    return record["machine"], [Row(**row) for row in record["rows"]]


def speedup(row: Row) -> str:
    return "none" if row.speedup is None else f"{row.speedup:.2f}x"


def times(row: Row) -> list[str]:
    return ["wrong" if row.time is None else duration(row.time), duration(row.peer_time)]


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *lines))


def layer_lines(rows: list[Row]) -> Iterator[list[str]]:
    for _, group in itertools.groupby(rows, key=lambda row: row.case):
        by_key = {(row.layout, row.step): row for row in group}
        if best := by_key.get((BEST_LAYOUT, ALL_PASSES)):
            formats = [by_key[f"channels {end}", ALL_PASSES] for end in ("first", "last")]
            ratios = map(speedup, (best, *formats, by_key[BEST_LAYOUT, "forward"]))
            yield [best.case, best.shape, best.dtype, *times(best), *ratios]


def filter_lines(rows: list[Row]) -> Iterator[list[str]]:
    by_pointer = {row.case: times(row)[0] for row in rows if row.step == "device weights"}
    for row in rows:
        if row.step == "host weights":
            time, peer_time = times(row)
            over_copy = f"{row.time / row.floor_time:.2f}x" if row.time and row.floor_time else ""
            line = [row.case, row.shape, row.dtype, row.layout, time, f"{row.peer} {peer_time}"]
            last = [by_pointer.get(row.case, "")] if by_pointer else []
            yield [*line, speedup(row), over_copy, *last]


def sweep_section() -> Iterator[str]:
    machines, sweeps = zip(*map(load, SWEEPS), strict=True)
    yield "## Register tiles on a GPU\n"
    yield (
        f"`faltung bench filter --sweep --filter N`: {machines[0]['device']}, 8192x8192 float32. "
        "Each cell has µs with plain, read-only and staged loads.\n"
    )
    cells: dict[str, dict[str, list[str]]] = {}
    for row in itertools.chain(*sweeps):
        time = "wrong" if row.time is None else f"{row.time * 1e6:,.0f}"
        cells.setdefault(row.layout, {}).setdefault(row.case, []).append(time)
    lines = [[tile, *map(" / ".join, columns.values())] for tile, columns in cells.items()]
    lines.append(["The rule's", *(f"{rows[0].peer_time * 1e6:,.0f}" for rows in sweeps)])
    yield table(("Tile", *(f"{taps}x{taps}" for taps in SWEEPS.values())), lines)


def section(name: str) -> Iterator[str]:
    machine, rows = load(name)
    family = name.split("-")[0]
    yield f"## {SECTIONS[name]}\n"
    yield f"`faltung bench {family}`: {', '.join(f'{k} {v}' for k, v in machine.items())}.\n"
    if family == "filter":
        ratios = ("Speed-up", "Time over a copy's", "With weights on the GPU")
        head = ("Case", "Input", "Type", "Mode", "faltung", "Peer", *ratios)
        lines = list(filter_lines(rows))
        yield table(head[: len(lines[0])], lines)
        return
    layers = {row.case for row in rows if row.step == ALL_PASSES}
    if layers:
        yield "Times are the three passes summed, with each side in its faster format for each.\n"
        ratios = ("Speed-up", "Channels first", "Channels last", "Forward alone")
        yield table(("Case", "Input", "Type", "faltung", "torch", *ratios), layer_lines(rows))
    if others := [row for row in rows if row.case not in layers]:
        head = ("Case", "Input", "Type", "Format", "Step", "faltung", "torch", "Speed-up")
        lines = (
            [r.case, r.shape, r.dtype, r.layout, r.step, *times(r), speedup(r)] for r in others
        )
        yield table(head, lines)


def draw_chart() -> None:
    machine, rows = load("depthwise-h200")
    best = [row for row in rows if (row.layout, row.step) == (BEST_LAYOUT, ALL_PASSES)]
    charted = sorted(best[:CHARTED_LAYERS], key=lambda row: row.speedup or 0)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "faltung", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
    bars = axes.barh([row.case for row in charted], [row.speedup or 0 for row in charted])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    title = f"Speed-up over PyTorch: forward and both gradients, bfloat16, {machine['device']}"
    axes.set(title=title, xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    parts = [HEAD, *itertools.chain.from_iterable(map(section, SECTIONS)), *sweep_section()]
    (DOCS / "results.md").write_text("\n".join(parts))
    draw_chart()
