"""From the outcomes of jobs to checked rows."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from faltung.bench.models import kernels, worker
from faltung.bench.models.processes import Outcome
from faltung.bench.models.tasks import REFERENCE
from faltung.bench.results import Settings, dtype_name

_LISTED_KERNELS = 20
# A route may be this many times as far from the reference as eager is, and a little more, since
# one flipped ReLU moves a small gradient. A wrong kernel is off by about 1, whatever eager is.
_ROUNDING_MARGIN, _LEAST_EXCESS, _MOST_EXCESS = 2, 0.01, 0.3


@dataclasses.dataclass(frozen=True)
class ModelRow:
    """One task by one route. Times are in seconds, and None stands for what was not found."""

    case: str
    route: str
    layout: str
    shape: str
    dtype: str
    time: float | None  # also None if the result was wrong
    peak_bytes: int | None
    cold_start: float | None
    errors: dict[str, float]
    eager_errors: dict[str, float]
    shares: dict[str, float]
    kernels: list[kernels.Kernel]
    failure: str | None
    family: str = "models"


def checked(outcomes: Iterable[Outcome], settings: Settings) -> Iterator[ModelRow]:
    """Each row comes as soon as its job and its task's reference have both ended."""
    references: dict[str, Outcome] = {}
    waiting: list[Outcome] = []
    for outcome in outcomes:
        if outcome.job.route == REFERENCE:
            references[outcome.job.task.name] = outcome
        else:
            waiting.append(outcome)
        for each in [each for each in waiting if each.job.task.name in references]:
            waiting = [other for other in waiting if other is not each]
            yield _row(each, references[each.job.task.name], settings)


def fastest(rows: Iterable[ModelRow], case: str, routes: Iterable[str]) -> ModelRow | None:
    timed = (row for row in rows if row.case == case and row.route in routes and row.time)
    return min(timed, key=lambda row: row.time or 0, default=None)


def _row(outcome: Outcome, reference: Outcome, settings: Settings) -> ModelRow:
    job, found, failure = outcome.job, outcome.findings, outcome.failure
    exact = reference.findings.get("exact", {})
    errors = _errors(found["samples"], exact) if "samples" in found else {}
    eager_errors = _errors(reference.findings.get("rounded", {}), exact)
    is_right = bool(errors) and all(errors[name] <= _limit(eager_errors[name]) for name in errors)
    if not (is_right or failure):
        failure = "The result was wrong." if errors else f"No reference: {reference.failure}"
    shape, dtype = worker.shape_and_dtype(job, settings)
    listed = found.get("kernels", [])
    return ModelRow(
        case=job.task.name,
        route=job.route,
        layout=f"channels {job.layout}",
        shape="x".join(map(str, shape)),
        dtype=dtype_name(dtype),
        time=found.get("time") if is_right else None,
        peak_bytes=found.get("peak_bytes"),
        cold_start=found.get("cold_start"),
        errors=errors,
        eager_errors=eager_errors,
        shares=kernels.shares(listed, found["time"]) if "kernels" in found else {},
        kernels=listed[:_LISTED_KERNELS],
        failure=failure,
    )


def _errors(samples: dict[str, Any], exact: dict[str, Any]) -> dict[str, float]:
    norm = np.linalg.norm
    return {name: float(norm(samples[name] - each) / norm(each)) for name, each in exact.items()}


def _limit(eager_error: float) -> float:
    return min(_ROUNDING_MARGIN * eager_error + _LEAST_EXCESS, eager_error + _MOST_EXCESS)
