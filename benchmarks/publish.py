"""Makes docs/results.md, docs/results and the charts from the files in benchmarks/results."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import costs
import filter_sizes
import matplotlib
import published_models
import whole_models
from families import FAMILIES, figures
from tables import described, load, table, times

from faltung.bench.results import Row

DOCS = Path(__file__).parent.parent / "docs"
RUNTIMES = ("runtimes-avx2", "runtimes-xeon")
SWEEPS = {f"sweep-{taps}-h200": taps for taps in (3, 7, 15)}
HEAD = """# Results

Speed-ups on an NVIDIA H200, and on two AVX2 cores of a shared AMD EPYC, whose times vary from run
to run. Each link has the full tables. [Benchmarks](benchmarks.md) has the method.
"""
FOOT = """\
A speed-up below 1 is a loss. Where only some of the cases count, the others went to torch. The
floor is the least time that memory and arithmetic allow; the table has its median share of ours.
Layers and norms count with their gradients, except Winograd's and binary layers. On a GPU, torch's
convolutions are cuDNN's. See also [how well "auto" chooses](results/choice.md).
"""
NOTE = """\
[Results](../results.md) has the summary, and [Benchmarks](../benchmarks.md) the method. Both sides
of a row are from one run. A speed-up below 1 is a loss, and "none" means that torch's kernel ran.
float32 is without TF32 on both sides; TF32 is what PyTorch runs for float32 by default.
"""


def summary() -> str:
    head = ("Work", "On", "Peer", "Cases", "Speed-up", "Median", "Of the floor", "Losses")
    _, rows = load(RUNTIMES[0])
    ratios = {row.case.removesuffix("-runtimes"): row.speedup for row in _best_peers(rows)}
    link = "[Frozen networks](results/nets.md#beside-onnx-runtime-and-openvino)"
    runtimes = [link, "CPU", "ONNX Runtime, OpenVINO", *figures(ratios, [])]
    families = itertools.chain.from_iterable(family.summary() for family in FAMILIES)
    return table(head, [*whole_models.summary(), *published_models.summary(), runtimes, *families])


def _best_peers(rows: list[Row]) -> Iterator[Row]:
    for _, group in itertools.groupby(rows, key=lambda row: row.case):
        yield min(group, key=lambda row: row.peer_time)


def runtimes_section() -> Iterator[str]:
    yield "## Beside ONNX Runtime and OpenVINO\n"
    yield "`faltung bench nets --case '*-runtimes'`, in float32. An empty cell was not measured.\n"
    peers = ("ONNX Runtime", "OpenVINO")
    for machine, rows in map(load, RUNTIMES):
        theirs = {(row.case, row.peer): times(row)[1] for row in rows}
        lines = (
            [
                *(best.case.partition("-")[0], best.shape, times(best)[0]),
                *(theirs.get((best.case, peer), "") for peer in peers),
                best.speedup_text,
            ]
            for best in _best_peers(rows)
        )
        yield f"On {described(machine)}:\n"
        yield table(("Network", "Input", "faltung", *peers, "Speed-up over the faster"), lines)


def stream_section() -> Iterator[str]:
    machine, rows = load("stream-cpu")
    yield "## A volume from disk to disk\n"
    yield f"`python benchmarks/streaming.py`: {described(machine)}.\n"
    lines = (
        [
            *(row.case, row.shape, f"{row.time:.1f} s", f"{row.peer_time:.1f} s"),
            *(row.speedup_text, f"{row.extra_bytes / 1e9:.2f} GB"),
        ]
        for row in rows
    )
    yield table(("Format", "Input", "faltung", "dask-image", "Speed-up", "Our peak"), lines)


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


def choice_section() -> Iterator[str]:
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


def write_page(name: str, title: str, *sections: Iterable[str]) -> None:
    parts = (f"# {title}\n", *itertools.chain(*sections))
    (DOCS / "results" / f"{name}.md").write_text("\n".join(parts))


if __name__ == "__main__":
    (DOCS / "results.md").write_text("\n".join((HEAD, summary(), FOOT)))
    published = map(published_models.section, published_models.DEVICES)
    write_page("models", "Whole models", [NOTE], whole_models.section(), *published)
    more = {"nets": [runtimes_section()], "filter": [stream_section(), tile_sweep_section()]}
    for family in FAMILIES:
        write_page(family.name, family.title, [NOTE], family.sections(), *more.get(family.name, ()))
    write_page("choice", 'How well "auto" chooses', choice_section())

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "faltung", "font.size": 9})
    whole_models.draw_chart(DOCS / "speed.svg")
    runs = {name: load(f"filter-{name}") for name in ("avx2", "h200")}
    filter_sizes.draw_chart(runs["avx2"], runs["h200"], DOCS / "filter-sizes.svg")
