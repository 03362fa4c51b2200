"""The tables of published models, from runs of real_models.py."""

import json
import statistics
from collections.abc import Iterator
from typing import Any

from families import figures
from tables import RESULTS, described, table

from faltung.cli.terminal import duration

DEVICES = ("GPU", "CPU")
NOTES = {
    "GPU": """\
Convolutions are TF32, as by default. The host was a slow virtual machine, so the smaller models
wait for Python, and what `enable` and `convert` add to each call shows. Encodec's times vary
much, so they are medians of three runs, and of two for `freeze`. Its difference comes from a few
codes that TF32's rounding flips in its quantizer, as it also does between eager runs with and
without TF32. `freeze` refuses Mamba where transformers has it return a cache object.
""",
    "CPU": """\
Under `compile`, Dynamo breaks Encodec's graph in each layer, reaches its limit of recompilations,
and leaves most of the layers to eager torch.
`convert` does not reach Mamba's calls of `F.conv1d`. Both hold on a GPU too.
""",
}


def _record(device: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"real-models-{device.lower()}.json").read_text())


def _runs(row: dict[str, Any]) -> list[dict[str, float]]:
    return [row["times"], *row.get("repeats", ())]


def _speedup(row: dict[str, Any], route: str) -> float:
    return statistics.median(run["torch"] / run[route] for run in _runs(row) if route in run)


def section(device: str) -> Iterator[str]:
    record = _record(device)
    yield f"## Published models on a {device}\n"
    yield (
        f"`python benchmarks/real_models.py`: {described(record['machine'])}. "
        "Inference in float32, at each package's default settings, with random weights. "
        "Mamba is cut to four layers. MONAI's models get a `MetaTensor`. "
        "The columns for the routes are speed-ups over eager torch. The difference is the greatest "
        "of theirs, relative to torch's result. An empty cell is a route that refused the model.\n"
    )
    seeing, routes = ("enable", "convert", "compile"), ("enable", "convert", "freeze", "compile")
    lines = []
    for name, row in record["models"].items():
        if not (times := row.get("times")):
            lines.append([name, *[""] * (5 + len(seeing) + len(routes))])
            continue
        counts = (row["convolutions"], *(row["reached"].get(r, "") for r in seeing), row["ours"])
        speedups = (f"{_speedup(row, r):.2f}x" if r in times else "" for r in routes)
        eager = statistics.median(run["torch"] for run in _runs(row))
        figures = [duration(eager), *speedups, f"{row['difference']:.0e}"]
        lines.append([name, row["input"], *map(str, counts), *figures])
    counts = ("Convolutions", *(f"Seen by `{route}`" for route in seeing), "On our kernels")
    figures = ("Eager", *(f"`{route}`" for route in routes), "Difference")
    yield table(("Model", "Input", *counts, *figures), lines)
    yield NOTES[device]


def summary() -> Iterator[list[str]]:
    for device in DEVICES:
        ratios = {
            f"{name.split()[1]} by `{route}`": _speedup(row, route)
            for name, row in _record(device)["models"].items()
            for route in row["times"]
            if route != "torch"
        }
        page = f"results/models.md#published-models-on-a-{device.lower()}"
        yield [f"[Published models, by four routes]({page})", device, "eager", *figures(ratios, [])]
