"""The chart of a filter's time over its size, from runs of `faltung bench filter`."""

from pathlib import Path

import matplotlib.pyplot as plt

from faltung.bench.results import Row

Run = tuple[dict[str, str], list[Row]]


def draw_chart(cpu: Run, gpu: Run, path: Path) -> None:
    panels = (
        (cpu, "filter", "Dense filters", "OpenCV's filter2D"),
        (cpu, "box", "Boxes", "OpenCV's blur"),
        (gpu, "filter", "Dense filters", "CuPy, direct or FFT"),
    )
    figure, each = plt.subplots(1, 3, figsize=(9.5, 2.8), layout="constrained")
    for axes, ((machine, rows), kind, title, peer) in zip(each, panels, strict=True):
        start = f"4096x4096, {kind} "
        own = [row for row in rows if row.shape.startswith(start) and row.step == "host weights"]
        sizes = [int(row.shape.removeprefix(start)) for row in own]
        axes.semilogx(sizes, [1e3 * row.time for row in own], "o-", label="faltung")
        axes.semilogx(sizes, [1e3 * row.peer_time for row in own], "s--", label=peer)
        title = f"{title}, {machine['device'].partition(',')[0]}"
        axes.set(title=title, xlabel="Side of the filter", ylabel="ms", ylim=(0, None))
        axes.set_xticks(sizes[::2], map(str, sizes[::2]))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.suptitle("An image of 4096x4096 in float32")
    figure.savefig(path, metadata={"Date": None})
