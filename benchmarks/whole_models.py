"""The section and the chart of whole models, from a run of `faltung bench models`."""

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

RECORD = json.loads((RESULTS / "models-h200.json").read_text())
ROWS = [ModelRow(**row) for row in RECORD["rows"]]
PEER, OURS = "torch.compile", ("faltung.compile", "freeze")
KINDS = {"train:": "Training", "infer:": "Inference"}
CASES = [task.name for task in TASKS if fastest(ROWS, task.name, OURS)]
USUAL = [case for case in CASES if not case.startswith("extra")]
NOTES = """\
The host is a virtual machine that is slow to launch kernels, so a training step of some
hundred launches waits for Python on both sides. "Idle" is the share of a step in which the GPU ran
no kernel. Up to 22 jobs compiled at once on 16 cores, which lengthens each cold start several
times. `torch.compile` ran in both memory formats on nnunet and segresnet, channels first on
mednext and hifigan, and channels last on the rest. Under both compilers, Dynamo breaks Wan's
decoder into many graphs, and much of ours ran in eager mode.

Six rows are from a separate run, with a faster host and older cost rates for `"auto"`: esrgan, and
the training of nnunet, segresnet, sd-vae, convnext_tiny and unet2d.
"""


def speedup(case: str) -> float:
    return fastest(ROWS, case, [PEER]).time / fastest(ROWS, case, OURS).time


def summary() -> Iterator[list[str]]:
    for route in OURS:
        rows = {case: fastest(ROWS, case, [route]) for case in USUAL}
        ratios = {c: fastest(ROWS, c, [PEER]).time / row.time for c, row in rows.items() if row}
        link = f"[Whole models, by `{route.removeprefix('faltung.')}`](results/models.md)"
        yield [link, "GPU", PEER, *figures(ratios, [])]


def section() -> Iterator[str]:
    def time(case: str, route: str) -> str:
        return duration(row.time) if (row := fastest(ROWS, case, [route])) else ""

    mean = statistics.geometric_mean(map(speedup, USUAL))
    yield "## Beside torch.compile, on a GPU\n"
    yield (
        f"`faltung bench models`: {described(RECORD['machine'])}. Wall times of a step in "
        f"bfloat16. The speed-up is that of the faster of `faltung.compile` and `freeze` over "
        f"`{PEER}`. Its geometric mean is {mean:.2f}x, without the extra tasks. An empty cell was "
        "not measured.\n"
    )
    routes = (PEER, *OURS, "eager", "convert")
    lines = ([case, f"{speedup(case):.2f}x", *(time(case, r) for r in routes)] for case in CASES)
    yield table(("Task", "Speed-up", *(f"`{route}`" for route in routes)), lines)
    yield f"Each cell below has `{PEER}`'s figure, and then `faltung.compile`'s.\n"
    yield table(("Task", "Peak memory, GB", "Cold start, s", "Idle"), map(_costs, CASES))
    yield NOTES


def _costs(case: str) -> list[str]:
    both = [fastest(ROWS, case, [route]) for route in (PEER, OURS[0])]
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
    figure.suptitle(f"Speed-up over {PEER}, bfloat16, {RECORD['machine']['device']}")
    figure.savefig(path, metadata={"Date": None})
