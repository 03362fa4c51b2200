"""A page for each family of `faltung bench`, and its lines in the summary."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tables import RESULTS, described, load, table, times

from faltung.bench import local
from faltung.bench.depthwise import HOST_TIME
from faltung.bench.layer import LAYOUTS
from faltung.bench.layers import ALL_PASSES, BEST_LAYOUT
from faltung.bench.results import Row
from faltung.conv.problem import Pass

MACHINES = {"h200": "GPU", "avx2": "CPU"}
_FORMATS = ("Speed-up", *map(str.capitalize, LAYOUTS))
_MOST_NAMED_LOSSES = 3


def layers(rows: list[Row]) -> Iterator[str]:
    yield "Times are the three passes summed, with each side in its faster format for each.\n"
    head = ("Case", "Input", "Type", "faltung", "torch", *_FORMATS, *map(str.capitalize, Pass))
    yield table(head, _layer_lines(rows))
    whole = {row.case for row in rows if row.step == ALL_PASSES}
    if others := [row for row in rows if row.case not in whole]:
        yield from calls(others)


def _layer_lines(rows: list[Row]) -> Iterator[list[str]]:
    for _, group in itertools.groupby(rows, key=lambda row: row.case):
        by_key = {(row.layout, row.step): row for row in group}
        if best := by_key.get((BEST_LAYOUT, ALL_PASSES)):
            formats = [by_key[layout, ALL_PASSES] for layout in LAYOUTS]
            passes = [by_key[BEST_LAYOUT, pass_] for pass_ in Pass]
            ratios = [each.speedup_text for each in (best, *formats, *passes)]
            yield [best.case, best.shape, best.dtype, *times(best), *ratios]


def steps(rows: list[Row]) -> Iterator[str]:
    yield "Times are with each side in its faster format.\n"
    head = ("Case", "Input", "Type", "Step", "faltung", "Peer", *_FORMATS)
    yield table(head, _step_lines(rows))


def _step_lines(rows: list[Row]) -> Iterator[list[str]]:
    by_key = {(row.case, row.layout, row.step): row for row in rows}
    best = (row for row in rows if row.layout == BEST_LAYOUT)
    for case, group in itertools.groupby(best, key=lambda row: row.case):
        for index, row in enumerate(group):
            formats = [by_key[case, layout, row.step] for layout in LAYOUTS]
            names = [""] * 3 if index else [case, row.shape, row.dtype]
            time, peer_time = times(row)
            ratios = (each.speedup_text for each in (row, *formats))
            yield [*names, row.step, time, f"{row.peer} {peer_time}", *ratios]


def calls(rows: list[Row]) -> Iterator[str]:
    def line(row: Row) -> list[str]:
        time, peer_time = times(row)
        names = (row.case, row.shape, row.dtype, row.step, row.algorithm)
        return [*names, time, f"{row.peer} {peer_time}", row.speedup_text]

    head = ("Case", "Input", "Type", "Step", "Algorithm", "faltung", "Peer", "Speed-up")
    yield table(head, map(line, rows))


def filters(rows: list[Row]) -> Iterator[str]:
    ratios = ("Speed-up", "Time over a copy's", "With weights on the GPU")
    head = ("Case", "Input", "Type", "Mode", "faltung", "Peer", *ratios)
    lines = list(_filter_lines(rows))
    yield table(head[: len(lines[0])], lines)


def _filter_lines(rows: list[Row]) -> Iterator[list[str]]:
    by_pointer = {row.case: times(row)[0] for row in rows if row.step == "device weights"}
    for row in rows:
        if row.step == "host weights":
            time, peer_time = times(row)
            over_copy = f"{row.time / row.floor_time:.2f}x" if row.time and row.floor_time else ""
            line = [row.case, row.shape, row.dtype, row.layout, time, f"{row.peer} {peer_time}"]
            last = [by_pointer.get(row.case, "")] if by_pointer else []
            yield [*line, row.speedup_text, over_copy, *last]


def binary(rows: list[Row]) -> Iterator[str]:
    head = ("Case", "Input", "From", "faltung", "Peer", "Speed-up", "Images a second")
    yield table(head, map(_binary_line, rows))


def _binary_line(row: Row) -> list[str]:
    time, peer_time = times(row)
    is_network = row.layout == "logits" and row.time
    rate = f"{int(row.shape.split('x')[0]) / row.time:,.0f}" if is_network else ""
    return [row.case, row.shape, row.dtype, time, f"{row.peer} {peer_time}", row.speedup_text, rate]


class Family(NamedTuple):
    name: str
    title: str
    tables: Callable[[list[Row]], Iterator[str]]
    summed: tuple[str, ...]  # the steps whose rows make the summary

    @property
    def runs(self) -> Iterator[tuple[str, dict[str, str], list[Row]]]:
        for suffix, kind in MACHINES.items():
            if (RESULTS / f"{self.name}-{suffix}.json").exists():
                yield kind, *load(f"{self.name}-{suffix}")

    def sections(self) -> Iterator[str]:
        for kind, machine, rows in self.runs:
            yield f"## On a {kind}\n"
            yield f"`faltung bench {self.name}`: {described(machine)}.\n"
            yield from self.tables(rows)

    def summary(self) -> Iterator[list[str]]:
        for kind, _, rows in self.runs:
            chosen = [row for row in rows if row.step in self.summed and _is_summed(row, rows)]
            peers = ", ".join(dict.fromkeys(row.peer for row in chosen))
            floors = [row.floor_time / row.time for row in chosen if row.floor_time and row.speedup]
            ratios = {row.case: row.speedup for row in chosen}
            link = f"[{self.title}](results/{self.name}.md)"
            yield [link, kind, peers, *figures(ratios, floors)]


def _is_summed(row: Row, rows: list[Row]) -> bool:
    """What "auto" runs, in the better format if there are several."""
    has_formats = any(other.layout == BEST_LAYOUT for other in rows)
    is_usual = row.case != HOST_TIME and not row.case.endswith("-own")
    return is_usual and (row.layout == BEST_LAYOUT or not has_formats)


def figures(ratios: dict[str, float | None], floors: list[float]) -> list[str]:
    """The cases, their range and median of speed-ups, the share of the floor, and the losses."""
    ours = {case: ratio for case, ratio in ratios.items() if ratio}
    count = f"{len(ours)} of {len(ratios)}" if len(ours) < len(ratios) else str(len(ours))
    losses = sorted((ratio, case) for case, ratio in ours.items() if round(ratio, 2) < 1)
    named = [f"{case} {ratio:.2f}x" for ratio, case in losses[:_MOST_NAMED_LOSSES]]
    named += [f"{len(losses) - len(named)} more"] * (len(losses) > len(named))
    least, most = (f"{extreme(ours.values()):.2f}x" for extreme in (min, max))
    return [
        count,
        least if least == most else f"{least} to {most}",
        f"{statistics.median(ours.values()):.2f}x",
        f"{statistics.median(floors):.0%}" if floors else "",
        ", ".join(named) or "none",
    ]


FAMILIES = (
    Family("nets", "Frozen networks", steps, ("inference",)),
    Family("depthwise", "Depthwise layers", layers, (ALL_PASSES,)),
    Family("dense", "Dense, grouped and 3D layers", layers, (ALL_PASSES,)),
    Family("winograd", "Winograd", steps, (Pass.FPROP,)),
    Family("fft", "Long convolutions", calls, (ALL_PASSES, "call")),
    Family("local", "Locally connected layers", steps, (local.TRAINING,)),
    Family("norms", "Norms", steps, (local.TRAINING,)),
    Family("binary", "Binary layers and networks", binary, (Pass.FPROP,)),
    Family("rbm", "A step of 3D ShapeNets", calls, ("all three",)),
    Family("filter", "Filters", filters, ("host weights",)),
)
