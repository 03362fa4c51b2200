"""Layers that follow each other, a tile at a time, so that what lies between them stays in L2.

    1x1, to six times the channels ──► depthwise ──► 1x1, back to few channels

The feature maps inside such an inverted residual block take longer to move than to compute. A tile
is a few samples, or a band of one sample's rows, for which the earlier layers also compute a halo.
"""

import itertools
import math
from typing import Any, NamedTuple

from faltung.conv import PreparedConv, Problem
from faltung.fusion import stages
from faltung.graph.plans.builder import Builder
from faltung.runtime.borders import Border
from faltung.runtime.plan import Buffer
from faltung.runtime.sizes import ceil_div, even_patch

_TILE_BYTES = 512 * 1024  # of the largest feature map, for each thread
_MOST_STAGES = 3
_ROWS_FOR_A_HALO = 4  # the least in a band, for each row that is computed twice


class Stage(NamedTuple):
    layer: PreparedConv
    problem: Problem
    algorithm: str
    others: tuple[Any, ...]  # the residual and the prologue's terms

    @property
    def has_tiles(self) -> bool:
        geometry, problem = self.problem.geometry, self.problem
        is_plain = problem.prologue.beside is None and problem.epilogue.statistics is None
        is_plain &= self.layer.options.output_padding is None and geometry.border == Border.CONSTANT
        is_cheap = self.algorithm == "depthwise" or max(geometry.filter_size) == 1
        has_data = max(geometry.before[0], geometry.after[0]) < geometry.reach[0]
        return is_plain and is_cheap and has_data and self.algorithm != "torch"


class Chain(NamedTuple):
    source: Buffer
    stages: tuple[Stage, ...]

    def takes(self, stage: Stage) -> bool:
        """Whether it reads the result as that is, and the chain has not narrowed again."""
        last = self.stages[-1].problem
        follows = stage.problem.source == last.result and len(self.stages) < _MOST_STAGES
        is_wide = last.result.bytes > last.source.bytes or last.geometry.is_depthwise
        return follows and is_wide and stage.has_tiles and self.stages[-1].has_tiles


def plan(builder: Builder, chain: Chain, target: Buffer, *statistics: Buffer) -> None:
    target = target.view(chain.stages[-1].problem.result)
    samples, rows = _tile(chain, builder.cpu.threads)
    all_samples, _, all_rows, *_ = target.layout.shape
    if (samples, rows) == (all_samples, all_rows):
        maps = [Buffer.new("feature map", stage.problem.result) for stage in chain.stages[:-1]]
        ends = zip(chain.stages, [chain.source, *maps], [*maps, target], strict=True)
        for stage, source, result in ends:
            _add(builder, stage, source, result, *statistics)
        return
    for sample, row in itertools.product(range(0, all_samples, samples), range(0, all_rows, rows)):
        tile = (range(all_samples)[sample : sample + samples], range(all_rows)[row : row + rows])
        _plan_tile(builder, chain, _part(target, *tile), *tile)


def _tile(chain: Chain, threads: int) -> tuple[int, int]:
    """Its samples, and its rows of the last result. Each tile reads all the weights again."""
    problems = [stage.problem for stage in chain.stages]
    samples, _, rows, *_ = problems[-1].result.shape
    largest = max((problem.result.bytes // samples for problem in problems[:-1]), default=0)
    room = max(_TILE_BYTES * threads, sum(problem.weight.bytes for problem in problems))
    if largest <= room:
        return even_patch(samples, room // largest if largest else samples), rows
    geometries = [problem.geometry for problem in problems[1:]]
    halo = sum(max(each.reach[0] - each.stride[0], 0) for each in geometries)
    least = ceil_div(halo * _ROWS_FOR_A_HALO, math.prod(each.stride[0] for each in geometries))
    return 1, even_patch(rows, max(ceil_div(rows * room, largest), least))


def _plan_tile(builder: Builder, chain: Chain, target: Buffer, samples: range, rows: range) -> None:
    """The target is that tile of the last stage's result."""
    *earlier, stage = chain.stages
    geometry, (axis, *_) = stage.problem.geometry, stage.problem.geometry.axes
    first = rows.start * axis.stride - axis.padding
    end = first + (len(rows) - 1) * axis.stride + axis.reach
    read = range(max(first, 0), min(end, axis.size))
    shape = (len(samples), geometry.input_shape[1], len(read), *geometry.input_shape[3:])
    if earlier:
        source = Buffer.new("tile", stage.problem.source.dense(True, shape))
        _plan_tile(builder, chain._replace(stages=tuple(earlier)), source, samples, read)
    else:
        source = _part(chain.source, samples, read)
    before = (read.start - first, *geometry.before[1:])
    after = (end - read.stop, *geometry.after[1:])
    geometry = geometry._replace(input_shape=shape, before=before, after=after)
    problem = stage.problem._replace(geometry=geometry)
    residual, *terms = stage.others
    if residual:
        whole = residual.layout.broadcast(stage.problem.result.shape)
        residual = _part(residual.view(whole), samples, rows)
    terms = [_part(term, samples, read) for term in terms]
    layouts: Any = iter([term.layout for term in terms])
    problem = problem.with_layouts(source.layout, target.layout)._replace(
        prologue=stages.filled(problem.prologue, layouts),
        epilogue=problem.epilogue._replace(residual=residual and residual.layout),
    )
    _add(builder, stage._replace(problem=problem, others=(residual, *terms)), source, target)


def _part(buffer: Buffer, samples: range, rows: range) -> Buffer:
    """An axis of length 1 broadcasts, and so stays as it is."""
    for axis, part in ((0, samples), (2, rows)):
        if buffer.layout.shape[axis] > 1:
            buffer = buffer.narrow(axis, part.start, len(part))
    return buffer


def _add(builder: Builder, stage: Stage, source: Buffer, *results: Buffer) -> None:
    steps, weights = stage.layer.plan(stage.problem, stage.algorithm)
    places = {key: builder.constant(tensor) for key, tensor in weights.items()}
    names = (name for name in stage.problem.arguments if name not in ("weight", "bias"))
    places |= dict(zip(names, (source, *stage.others), strict=True))
    places |= {old.name: new for old, new in zip(stage.problem.results, results, strict=True)}
    builder.add(steps, places)
