"""Makes docs/results.md and the charts in docs from the files in benchmarks/results."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import costs
import filter_sizes
import matplotlib
import whole_models
from tables import RESULTS, described, table

from faltung.bench import local
from faltung.bench.layer import LAYOUTS
from faltung.bench.layers import ALL_PASSES, BEST_LAYOUT
from faltung.bench.results import Row
from faltung.cli.terminal import duration
from faltung.conv.problem import Pass

DOCS = Path(__file__).parent.parent / "docs"
GPU = "h200"
# Each file is from one machine, with the rows that `faltung bench` gave there.
DEVICES = {GPU: "a GPU", "epyc-avx512": "a CPU with AVX-512", "epyc-avx2": "a CPU with AVX2"}
FAMILIES = {
    "depthwise": "Depthwise layers",
    "dense": "Dense, grouped and 3D layers",
    "local": "Locally connected layers",
    "winograd": "Winograd",
    "nets": "Frozen networks",
    "binary": "Binary layers and networks",
    "rbm": "A CD-1 step of 3D ShapeNets",
    "filter": "Filters",
}
# The title, the file, and the family.
SECTIONS = (
    ("Layers of few channels on a GPU", "direct-h200", "dense"),
    *(
        (f"{subject} on {device}", name, family)
        for family, subject in FAMILIES.items()
        for name, device in DEVICES.items()
    ),
    ("A volume from disk to disk", "stream-cpu", "stream"),
)
RUNTIMES = ("runtimes-avx2", "runtimes-xeon")
SWEEPS = {f"sweep-{taps}-h200": taps for taps in (3, 7, 15)}
HEAD = """# Results

`make docs` writes this page from `benchmarks/results`. [Benchmarks](benchmarks.md) has the method.
A speed-up below 1 is a loss, and "none" means that torch's kernel ran. float32 is without TF32,
on both sides. TF32 is what PyTorch runs for float32 by default.

Both sides of a row are always from one run. Some tables are still those of release 0.1.0: on the
H200 the dense layers other than those of few channels, frozen networks, binary layers, 3D ShapeNets
and register tiles, and with AVX2 Winograd and 3D ShapeNets. Those with AVX-512 lack the CPU's dense
kernels, its plans and its own Fourier transforms. That EPYC has a vector popcount. The CPUs are
shared, and speed-ups there vary from run to run. Each filter with AVX2 is the median of three runs.
"""


def load(name: str, family: str = "") -> tuple[dict[str, str], list[Row]]:
    """The rows of one family, from a file that has several."""
    record = json.loads((RESULTS / f"{name}.json").read_text())
    rows = [Row(**row) for row in record["rows"]]
    if name in DEVICES:
        rows = [row for row in rows if row.family == family]
    return record["machine"], rows


def times(row: Row) -> list[str]:
    return ["wrong" if row.time is None else duration(row.time), duration(row.peer_time)]


def layer_lines(rows: list[Row]) -> Iterator[list[str]]:
    for _, group in itertools.groupby(rows, key=lambda row: row.case):
        by_key = {(row.layout, row.step): row for row in group}
        if best := by_key.get((BEST_LAYOUT, ALL_PASSES)):
            formats = [by_key[layout, ALL_PASSES] for layout in LAYOUTS]
            passes = [by_key[BEST_LAYOUT, pass_] for pass_ in Pass]
            ratios = [each.speedup_text for each in (best, *formats, *passes)]
            yield [best.case, best.shape, best.dtype, *times(best), *ratios]


def step_lines(rows: list[Row]) -> Iterator[list[str]]:
    by_key = {(row.case, row.layout, row.step): row for row in rows}
    for row in rows:
        if row.layout == BEST_LAYOUT:
            formats = [by_key[row.case, layout, row.step] for layout in LAYOUTS]
            is_first = row.step in (local.FORWARD, "inference")
            names = [row.case, row.shape, row.dtype] if is_first else [""] * 3
            step = row.peer if row.step == "inference" else row.step
            yield [*names, step, *times(row), *(each.speedup_text for each in (row, *formats))]


def filter_lines(rows: list[Row]) -> Iterator[list[str]]:
    by_pointer = {row.case: times(row)[0] for row in rows if row.step == "device weights"}
    for row in rows:
        if row.step == "host weights":
            time, peer_time = times(row)
            over_copy = f"{row.time / row.floor_time:.2f}x" if row.time and row.floor_time else ""
            line = [row.case, row.shape, row.dtype, row.layout, time, f"{row.peer} {peer_time}"]
            last = [by_pointer.get(row.case, "")] if by_pointer else []
            yield [*line, row.speedup_text, over_copy, *last]


def binary_line(row: Row) -> list[str]:
    time, peer_time = times(row)
    is_network = row.layout == "logits" and row.time
    rate = f"{int(row.shape.split('x')[0]) / row.time:,.0f}" if is_network else ""
    return [row.case, row.shape, row.dtype, time, f"{row.peer} {peer_time}", row.speedup_text, rate]


def choice_section() -> Iterator[str]:
    yield '## How well "auto" chooses\n'
    yield (
        "`python benchmarks/costs.py report`. Each pass of a layer, in one format, counts once. "
        "The estimates were fitted to the sweeps named costs, and never to those named fresh. "
        "These choices are those without `torch.backends.cudnn.benchmark`. The last column is "
        "the time of the choices over that of the best algorithms, as a geometric mean.\n"
    )
    lines = []
    for path in (*costs.sweeps(), *costs.sweeps(fresh=True)):
        passes, near, losses, time = costs.score(costs.contests(path))
        shares = (f"{near / passes:.1%}", f"{losses / passes:.1%}", f"{time:.3f}x")
        lines.append([path.stem, load(path.stem)[0]["device"], f"{passes:,}", *shares])
    head = ("Sweep", "Device", "Passes", "Within 10% of the best", "Slower than torch", "Time")
    yield table(head, lines)


def real_models_section(device: str) -> Iterator[str]:
    if not (path := RESULTS / f"real-models-{device.lower()}.json").exists():
        return
    record = json.loads(path.read_text())
    yield f"## Published models on a {device}\n"
    yield (
        f"`python benchmarks/real_models.py`: {described(record['machine'])}. "
        "Inference in float32, at each package's default settings, with random weights. "
        "Mamba is cut to four layers. MONAI's models get a `MetaTensor`. "
        "The columns for the routes are speed-ups over eager torch. The difference is the greatest "
        "of theirs, relative to torch's result. An empty cell was not measured.\n"
    )
    seeing, routes = ("enable", "convert", "compile"), ("enable", "convert", "freeze", "compile")
    lines = []
    for name, row in record["models"].items():
        if not (times := row.get("times")):
            lines.append([name, *[""] * (5 + len(seeing) + len(routes))])
            continue
        counts = (row["convolutions"], *(row["reached"].get(r, "") for r in seeing), row["ours"])
        speedups = (f"{times['torch'] / times[r]:.2f}x" if r in times else "" for r in routes)
        figures = [duration(times["torch"]), *speedups, f"{row['difference']:.0e}"]
        lines.append([name, row["input"], *map(str, counts), *figures])
    counts = ("Convolutions", *(f"Seen by `{route}`" for route in seeing), "On our kernels")
    figures = ("Eager", *(f"`{route}`" for route in routes), "Difference")
    yield table(("Model", "Input", *counts, *figures), lines)


def tile_sweep_section() -> Iterator[str]:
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


def section(title: str, name: str, family: str) -> Iterator[str]:
    machine, rows = load(name, family)
    if not rows:
        return
    yield f"## {title}\n"
    command = "python benchmarks/streaming.py" if family == "stream" else f"faltung bench {family}"
    yield f"`{command}`: {described(machine)}.\n"
    if family == "stream":
        lines = (
            [
                r.case,
                r.shape,
                f"{r.time:.1f} s",
                f"{r.peer_time:.1f} s",
                r.speedup_text,
                f"{r.extra_bytes / 1e9:.2f} GB",
            ]
            for r in rows
        )
        yield table(("Format", "Input", "faltung", "dask-image", "Speed-up", "Our peak"), lines)
        return
    if family == "filter":
        ratios = ("Speed-up", "Time over a copy's", "With weights on the GPU")
        head = ("Case", "Input", "Type", "Mode", "faltung", "Peer", *ratios)
        lines = list(filter_lines(rows))
        yield table(head[: len(lines[0])], lines)
        return
    if family == "binary":
        lines = map(binary_line, rows)
        yield table(
            ("Case", "Input", "From", "faltung", "Peer", "Speed-up", "Images a second"), lines
        )
        return
    formats = ("Speed-up", *map(str.capitalize, LAYOUTS))
    if family in ("local", "winograd", "nets"):
        yield "Times are with each side in its faster format.\n"
        head = ("Case", "Input", "Type", "Peer" if family == "nets" else "Step", "faltung", "torch")
        yield table((*head, *formats), step_lines(rows))
        return
    layers = {row.case for row in rows if row.step == ALL_PASSES}
    if layers:
        yield "Times are the three passes summed, with each side in its faster format for each.\n"
        ratios = (*formats, *map(str.capitalize, Pass))
        yield table(("Case", "Input", "Type", "faltung", "torch", *ratios), layer_lines(rows))
    if others := [row for row in rows if row.case not in layers]:
        head = ("Case", "Input", "Type", "Format", "Step", "faltung", "torch", "Speed-up")
        lines = (
            [r.case, r.shape, r.dtype, r.layout, r.step, *times(r), r.speedup_text] for r in others
        )
        yield table(head, lines)


def runtimes_section() -> Iterator[str]:
    yield "## Frozen networks beside ONNX Runtime and OpenVINO\n"
    yield "`faltung bench nets --case '*-runtimes'`, in float32. An empty cell was not measured.\n"
    peers = ("ONNX Runtime", "OpenVINO")
    for name in RUNTIMES:
        machine, rows = load(name)
        lines = []
        for case, group in itertools.groupby(rows, key=lambda row: row.case):
            by_peer = {row.peer: row for row in group}
            best = min(by_peer.values(), key=lambda row: row.peer_time)
            theirs = (times(by_peer[peer])[1] if peer in by_peer else "" for peer in peers)
            network = case.partition("-")[0]
            lines.append([network, best.shape, times(best)[0], *theirs, best.speedup_text])
        yield f"On {described(machine)}:\n"
        yield table(("Network", "Input", "faltung", *peers, "Speed-up over the faster"), lines)


if __name__ == "__main__":
    sweeps = (choice_section(), tile_sweep_section())
    models = map(real_models_section, ("GPU", "CPU"))
    sections = (whole_models.section(), runtimes_section(), *models)
    sections = (*sections, *itertools.starmap(section, SECTIONS), *sweeps)
    parts = [HEAD, *itertools.chain.from_iterable(sections)]
    (DOCS / "results.md").write_text("\n".join(parts))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "faltung", "font.size": 9})
    whole_models.draw_chart(DOCS / "speed.svg")
    machine, rows = load("epyc-avx2", "filter")
    filter_sizes.draw_chart(machine["device"], rows, DOCS / "filter-sizes.svg")
