"""What a frozen model prints."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from faltung.graph import nodes


class Table(NamedTuple):
    fused: list[tuple[str, ...]]  # the path, the steps and the algorithms of each layer
    joined: list[str]  # torch's operators for which our kernels run
    unchanged: list[str]  # the others that are no views
    notes: list[str]  # further lines, from a rewrite of the graph

    @classmethod
    def of(cls, lowered: fx.GraphModule) -> "Table":
        """The graph must have just run."""
        fused: list[tuple[str, ...]] = [
            (path, ", ".join(steps), " and ".join(layer.algorithms))
            for path, steps, layer in lowered.meta.get("fused", ())
        ]
        joined, unchanged = (
            lowered.meta.get("joined", []),
            nodes.working_operators(lowered.graph.nodes),
        )
        return cls(fused, joined, unchanged, [*lowered.meta.get("notes", ())])

    def lines(self) -> list[str]:
        widths = [max((len(row[column]) for row in self.fused), default=0) for column in range(2)]
        lines = [f"{path:{widths[0]}}  {steps:{widths[1]}}  {by}" for path, steps, by in self.fused]
        for title, names in (("on our kernels too", self.joined), ("unchanged", self.unchanged)):
            counts = collections.Counter(names).items()
            counted = [f"{name} ({count})" if count > 1 else name for name, count in counts]
            lines += [f"{title}: {', '.join(counted)}"] * bool(names)
        return [f"  {line}" for line in lines] + self.notes


def name(model: str, method: str) -> str:
    return model if method in ("forward", "__call__") else f"{model}.{method}"


def of_parts(tables: Mapping[str, Table], reason: str) -> list[str]:
    """`tables` are by the paths of the parts, and `reason` is why the whole has no graph."""
    fused = [(f"{path}.{at}", *row) for path in tables for at, *row in tables[path].fused]
    joined = [name for table in tables.values() for name in table.joined]
    unchanged = [name for table in tables.values() for name in table.unchanged]
    noted = {path: table.notes for path, table in tables.items() if table.notes}
    notes = [f"  {line}" for path in noted for line in (f"in {path}:", *noted[path])]
    return [
        *Table(fused, joined, unchanged, notes).lines(),
        f"  frozen submodules: {', '.join(tables)}",
        f"  the rest runs in torch, since the whole {reason}",
    ]
