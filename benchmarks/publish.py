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
}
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


def section(name: str) -> Iterator[str]:
    machine, rows = load(name)
    family = name.split("-")[0]
    yield f"## {SECTIONS[name]}\n"
    yield f"`faltung bench {family}`: {', '.join(f'{k} {v}' for k, v in machine.items())}.\n"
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
    parts = [HEAD, *itertools.chain.from_iterable(map(section, SECTIONS))]
    (DOCS / "results.md").write_text("\n".join(parts))
    draw_chart()
