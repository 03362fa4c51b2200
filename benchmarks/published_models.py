"""The tables of published models, from runs of real_models.py."""

import json
from collections.abc import Iterator
from typing import Any

from families import figures
from tables import RESULTS, described, table

from faltung.cli.terminal import duration

DEVICES = ("GPU", "CPU")
NOTES = {
    "GPU": """\
Convolutions are TF32, as by default. The host was a slow virtual machine, so the smaller models
wait for Python, and what `enable` and `convert` add to each call shows. Encodec's row is from
another run, on a faster host. Its difference is probably a code that flips in its quantizer.
""",
    "CPU": """\
Under `compile`, Dynamo breaks Encodec's graph, and leaves most of its layers to eager torch.
`convert` does not reach Mamba's calls of `F.conv1d`. Both hold on a GPU too.
""",
}


def _record(device: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"real-models-{device.lower()}.json").read_text())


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
        speedups = (f"{times['torch'] / times[r]:.2f}x" if r in times else "" for r in routes)
        figures = [duration(times["torch"]), *speedups, f"{row['difference']:.0e}"]
        lines.append([name, row["input"], *map(str, counts), *figures])
    counts = ("Convolutions", *(f"Seen by `{route}`" for route in seeing), "On our kernels")
    figures = ("Eager", *(f"`{route}`" for route in routes), "Difference")
    yield table(("Model", "Input", *counts, *figures), lines)
    yield NOTES[device]


def summary() -> Iterator[list[str]]:
    for device in DEVICES:
        ratios = {
            f"{name.split()[1]} by `{route}`": row["times"]["torch"] / time
            for name, row in _record(device)["models"].items()
            for route, time in row["times"].items()
            if route != "torch"
        }
        page = f"results/models.md#published-models-on-a-{device.lower()}"
        yield [f"[Published models, by four routes]({page})", device, "eager", *figures(ratios, [])]
