"""The chart of a filter's time over its size, from rows of `faltung bench filter` on a CPU."""

from pathlib import Path

import matplotlib.pyplot as plt

from faltung.bench.results import Row

_KINDS = {"filter": "Dense filters, beside filter2D", "box": "Boxes, beside blur"}


def draw_chart(device: str, rows: list[Row], path: Path) -> None:
    figure, both = plt.subplots(1, 2, figsize=(7.5, 2.8), layout="constrained")
    for axes, (kind, title) in zip(both, _KINDS.items(), strict=True):
        start = f"4096x4096, {kind} "
        own = [row for row in rows if row.shape.startswith(start)]
        sizes = [int(row.shape.removeprefix(start)) for row in own]
        axes.semilogx(sizes, [1e3 * row.time for row in own], "o-", label="faltung")
        axes.semilogx(sizes, [1e3 * row.peer_time for row in own], "s--", label=own[0].peer)
        axes.set(title=title, xlabel="Side of the filter", ylabel="ms", ylim=(0, None))
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    both[0].legend(frameon=False)
    figure.suptitle(f"An image of 4096x4096 in float32, {device}")
    figure.savefig(path, metadata={"Date": None})
