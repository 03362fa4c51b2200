"""Fit the rates behind "auto" to the recorded sweeps, and report how well it chooses.

    python benchmarks/costs.py fit            rewrites src/faltung/conv/rates.json
    python benchmarks/costs.py report         judges "auto" on every recorded sweep

An estimate is a sum of amounts times rates, and a rate is a product of factors: see
src/faltung/conv/cost.py. The fit minimises the error of the times, more so that of the ratios
between rivals, and the wrong decisions. It draws every factor toward 1, and drops those that end
near it.
"""

import collections
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from faltung.bench.cost_sweep import FROZEN
from faltung.bench.layer import LAYOUTS, Layer
from faltung.conv import cost, planner, select
from faltung.conv.algorithms import ALGORITHMS
from faltung.conv.problem import Mode, Pass, Problem
from faltung.runtime import machines
from faltung.runtime.cpu import compiler

RESULTS = Path(__file__).with_name("results")
_SHRINKAGE, _RATIO_WEIGHT, _DECISION_WEIGHT = 0.2, 2.0, 0.3  # chosen by cross-validation
_LEAST_FACTOR = 0.15  # as a logarithm


class Contest(NamedTuple):
    """One pass of one layer, with the measured microseconds of each algorithm."""

    layer: Layer
    problem: Problem
    machine: machines.Machine
    times: dict[str, float]

    def chosen(self) -> str:
        """Among the algorithms that were timed."""
        timed = {name: each for name, each in ALGORITHMS.items() if name in self.times}
        with (
            mock.patch.object(machines, "describe", return_value=self.machine),
            mock.patch.object(select, "ALGORITHMS", timed),
        ):
            return select.select(self.problem).algorithm


def sweeps(fresh: bool = False) -> list[Path]:
    """The fresh ones have other shapes, and are never fitted to."""
    return sorted(RESULTS.glob("fresh-*.json" if fresh else "costs-*.json"))


def contests(path: Path) -> list[Contest]:
    recorded = json.loads(path.read_text())
    name, machine, device = recorded["machine"]["device"], machines.HOPPER, "meta"
    if "NVIDIA" not in name:
        processor = compiler.AVX512 if "AVX-512" in name else compiler.AVX2
        machine, device = machines.Cpu(processor, threads=2), "cpu"
    found: dict[object, Contest] = {}
    for row in recorded["rows"]:
        if row["layout"] in LAYOUTS and row["step"] in (*Pass, FROZEN) and row["time"]:
            layer = _parse(row["shape"], row["dtype"])
            problems = {(layout, p.pass_): p for layout, p in layer.problems(device)}
            for layout in LAYOUTS:
                problems[layout, FROZEN] = problems[layout, Pass.FPROP]._replace(mode=Mode.FROZEN)
            problem = problems[row["layout"], row["step"]]
            if device != "cpu" and problem.geometry.dims == 1 and problem.result.is_channels_last:
                continue  # The peer transposes these, where our "torch" gives cuDNN an image's row.
            new = Contest(layer, problem, machine, {"torch": row["peer_time"] * 1e6})
            found.setdefault(problem, new).times.setdefault(row["algorithm"], row["time"] * 1e6)
    return list(found.values())


def _parse(text: str, dtype: str) -> Layer:
    """The inverse of `str`."""

    def sizes(crossed: str) -> int | tuple[int, ...]:
        return tuple(map(int, crossed.split("x"))) if "x" in crossed else int(crossed)

    fields = {name: sizes(value) for name, value in re.findall(r"([a-z]+) ([\dx]+)", text)}
    fields |= {"taps": fields.pop("filter"), "outputs": fields.pop("to", None)}
    kind = torch.float32 if dtype == "TF32" else getattr(torch, dtype)
    options = {"dtype": kind, "allows_tf32": dtype == "TF32", "has_bias": "bias" in text}
    return Layer("", sizes(text.split()[0].rstrip(",")), **fields, **options)


def fit(data: list[Contest], steps: int = 1200) -> dict[str, dict[str, dict[str, float]]]:
    rivals = [(contest, name) for contest in data for name in contest.times]
    measured = torch.tensor([contest.times[name] for contest, name in rivals]).log()
    peers = torch.tensor([row - list(c.times).index(name) for row, (c, name) in enumerate(rivals)])
    terms = [
        (row, amount, [(each.kernel, *key) for key in cost.factors(each.traits, name)])
        for row, (contest, rival) in enumerate(rivals)
        for each in planner.costs(ALGORITHMS[rival], contest.problem, contest.machine)
        for name, amount in each.amounts.items()
        if amount
    ]
    places: dict[tuple[str, str, str], int] = collections.defaultdict(lambda: len(places))
    links = [(term, places[key]) for term, (*_, keys) in enumerate(terms) for key in keys]
    (owners, factors), rows = torch.tensor(links).T, torch.tensor([row for row, *_ in terms])
    amounts = torch.tensor([float(amount) for _, amount, _ in terms]).log()
    is_drawn = torch.tensor([traits != cost.ALWAYS for _, traits, _ in places])
    # Each amount begins as a twentieth of a typical time.
    bases, guesses = (
        torch.tensor([places[keys[0]] for *_, keys in terms]),
        measured[rows] - amounts - 3,
    )
    logarithms = torch.zeros(len(places)).scatter_reduce(
        0, bases, guesses, "mean", include_self=False
    )

    optimizer = torch.optim.Adam([logarithms.requires_grad_()], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    is_kept = torch.ones(len(places), dtype=torch.bool)
    for step in range(steps):
        if step == steps // 2:
            is_kept = ~is_drawn | (logarithms.abs() > _LEAST_FACTOR)
        parts = amounts.index_add(0, owners, (logarithms * is_kept)[factors]).exp()
        estimated = torch.zeros_like(measured).index_add(0, rows, parts).log()
        error, ratio = estimated - measured, measured - measured[peers]
        is_wrong = torch.sigmoid(-8 * ratio.sign() * (estimated - estimated[peers]))
        loss = _robust(error) + _RATIO_WEIGHT * _robust(error - error[peers])
        loss += _DECISION_WEIGHT * (is_wrong * (8 * ratio.abs()).tanh()).sum()
        loss += _SHRINKAGE * logarithms[is_drawn].square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    table: dict[str, dict[str, dict[str, float]]] = {}
    for (kernel, traits, name), place in sorted(places.items()):
        if is_kept[place]:
            factor = float(f"{logarithms[place].exp():.3g}")
            table.setdefault(kernel, {}).setdefault(traits, {})[name] = factor
    return table


def fit_all() -> dict[str, dict[str, dict[str, float]]]:
    """On a CPU, torch is so erratic on long filters that they would spoil its usual rates."""
    long, kernel = RESULTS / "costs-fft-avx2.json", "fft on a CPU"
    rates = fit([each for path in sweeps() if path != long for each in contests(path)])
    return rates | {kernel: fit(contests(long))[kernel]}


def _robust(errors: torch.Tensor) -> torch.Tensor:
    """cuDNN has kernels that take many times as long as their neighbours."""
    return (0.1 * torch.log1p(errors.square() / 0.1)).sum()


def write(table: dict[str, dict[str, dict[str, float]]]) -> None:
    lines = ",\n".join(
        f"{json.dumps(kernel)}: {json.dumps(each)}" for kernel, each in table.items()
    )
    cost.RATES.write_text(f"{{\n{lines}\n}}\n")


class Score(NamedTuple):
    passes: int
    near_the_best: int  # within 10%
    losses: int  # where ours was chosen, and was slower than torch
    time: float  # of the choices, over that of the best, as a geometric mean


def score(data: list[Contest], chosen: list[str] | None = None) -> Score:
    chosen = chosen or [contest.chosen() for contest in data]
    times = [c.times[name] for c, name in zip(data, chosen, strict=True)]
    ratios = torch.tensor(times) / torch.tensor([min(c.times.values()) for c in data])
    losses = sum(time > c.times["torch"] for c, time in zip(data, times, strict=True))
    return Score(len(data), int((ratios <= 1.1).sum()), losses, float(ratios.log().mean().exp()))


if __name__ == "__main__":
    if sys.argv[1:] == ["fit"]:
        write(fit_all())
    elif sys.argv[1:] == ["report"]:
        for path in (*sweeps(), *sweeps(fresh=True)):
            print(f"{path.stem:<28}{score(contests(path))}")
    else:
        sys.exit(__doc__)
