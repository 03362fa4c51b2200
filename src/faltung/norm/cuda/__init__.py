"""The launches of a norm on a GPU. Each direction is sums, a small kernel and a pointwise pass."""

import math
import struct
from pathlib import Path
from typing import Any

import torch

from faltung.fusion.activations import Activation
from faltung.fusion.languages import CUDA
from faltung.norm.arguments import VECTORS
from faltung.norm.cuda import walks
from faltung.norm.cuda.walks import THREADS, Access, Walk
from faltung.norm.matrix import Matrix, Partials
from faltung.norm.problem import Norm, Table
from faltung.runtime.cuda import nvrtc
from faltung.runtime.layout import WIDEST_ACCESS
from faltung.runtime.machines import Gpu
from faltung.runtime.plan import Buffer, Plan
from faltung.runtime.sizes import ceil_div, power_of_two

_PARTS_PER_THREAD = 4  # kPartsInFlight
# That a multiprocessor holds at once, by each kernel's launch bounds. Sums run as one wave.
_MOMENT_BLOCKS, _GRADIENT_BLOCKS = 4, 2


class Kernels:
    """Each method adds a step to the plan. Feature maps are dense, and in one format."""

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self._plan, self._gpu = plan, gpu

    def moments(self, input: Buffer, is_per_sample: bool) -> Partials:
        matrix, access = _view(is_per_sample, input)
        walk = walks.for_sums(matrix, access, _MOMENT_BLOCKS * self._gpu.multiprocessors)
        partials = Partials.new(matrix, walk.splits, input.layout.device)
        pointers = {"input": input, "partials": _pointers(partials)}
        self._walk("norm_moments", matrix, access, walk, pointers)
        return partials

    def apply(
        self, activation: Activation, input: Buffer, table: Table, residual: Any, output: Buffer
    ) -> None:
        matrix, access = _view(table.is_per_sample, input, residual, output)
        pointers = {"input": input, "table": _rows(table), "residual": residual, "output": output}
        self._walk(
            "norm_apply",
            *(matrix, access, walks.pointwise(matrix, access, self._gpu), pointers),
            Output=output.layout.dtype,
            activation=CUDA.of_x(activation.value),
            kHasResidual=residual is not None,
        )

    def gradient_sums(
        self,
        norm: Norm,
        grad_output: Buffer,
        input: Buffer,
        table: Table,
        kept: Buffer | None,
        grad_residual: Buffer | None,
    ) -> Partials:
        matrix, access = _view(table.is_per_sample, input, grad_output, kept)
        walk = walks.for_sums(matrix, access, _GRADIENT_BLOCKS * self._gpu.multiprocessors)
        partials = Partials.new(matrix, walk.splits, input.layout.device)
        pointers: dict[str, Any] = {"grad_output": grad_output, "input": input}
        pointers |= {"table": _rows(table), "kept": kept, "grad_residual": grad_residual}
        self._walk(
            "norm_gradient_sums",
            *(matrix, access, walk, pointers | {"partials": _pointers(partials)}),
            Output=grad_output.layout.dtype,
            slope=CUDA.of_x(norm.activation.slope),
            kHasKept=kept is not None,
            kKeepsOutput=norm.keeps_output,
        )
        return partials

    def grad_input(
        self,
        activation: Activation,
        grad_output: Buffer,
        input: Buffer,
        table: Table,
        terms: tuple[Any, Any],
        grad_input: Buffer,
    ) -> None:
        matrix, access = _view(table.is_per_sample, input, grad_output)
        pointers: dict[str, Any] = {"grad_output": grad_output, "input": input}
        pointers |= {"table": _rows(table), "factor": terms[0], "offset": terms[1]}
        walk = walks.pointwise(matrix, access, self._gpu)
        self._walk(
            "norm_grad_input",
            *(matrix, access, walk, pointers | {"grad_input": grad_input}),
            Output=grad_output.layout.dtype,
            slope=CUDA.of_x(activation.slope),
            kUsesInputStats=terms[0] is not None,
        )

    def merge(self, partials: Partials, are_moments: bool, first: Buffer, second: Buffer) -> None:
        blocks, team = _teams(partials, math.prod(first.layout.shape))
        pointers = {"partials": _pointers(partials), "first": first, "second": second}
        params = {"parts": _parts(partials), "team": team}
        self._launch("norm_merge", blocks, pointers, params, kAreMoments=are_moments)

    def coefficients(
        self, norm: Norm, partials: Partials, vectors: tuple[Any, ...], table: Table
    ) -> None:
        """`vectors` are the weight, the bias, and the running mean and variance."""
        samples, channels = table.mean.layout.shape[:2]
        set_channels = norm.set_channels(channels)
        blocks, team = _teams(partials, samples * channels // set_channels)
        given = dict(zip(VECTORS, vectors, strict=True))
        params = {"parts": _parts(partials), "team": team, "set_channels": set_channels}
        self._launch(
            "norm_coefficients",
            blocks,
            {"partials": _pointers(partials), **given, "table": table},
            params | {"momentum_bits": _bits(norm.momentum), "eps_bits": _bits(norm.eps)},
            kUsesInputStats=norm.uses_input_stats,
            **_types(given),
        )

    def gradient_coefficients(
        self,
        norm: Norm,
        partials: Partials,
        set_elements: int,
        weight: Buffer | None,
        variance: Buffer,
        terms: tuple[Any, Any],
        gradients: tuple[Any, Any],
    ) -> None:
        """Fills those of `terms`, and of the `gradients` of weight and bias, that are not None."""
        samples, channels = variance.layout.shape[:2]
        set_channels = norm.set_channels(channels)
        set_blocks, set_team = _teams(partials, samples * channels // set_channels)
        channel_blocks, channel_team = _teams(partials, channels)
        set_blocks *= any(terms)
        results = {"grad_weight": gradients[0], "grad_bias": gradients[1]}
        pointers = {"partials": _pointers(partials), "weight": weight, "variance": variance}
        params = {"parts": _parts(partials), "set_blocks": set_blocks, "set_team": set_team}
        params |= {"channel_team": channel_team, "set_channels": set_channels}
        self._launch(
            "norm_gradient_coefficients",
            set_blocks + channel_blocks * any(gradients),
            pointers | {"factor": terms[0], "offset": terms[1], **results},
            params | {"set_elements": set_elements, "eps_bits": _bits(norm.eps)},
            **_types({"weight": weight, **results}),
        )

    def _walk(
        self, name: str, matrix: Matrix, access: Access, walk: Walk, pointers: Any, **constants: Any
    ) -> None:
        self._launch(
            *(name, walk.blocks, pointers, walk),
            Input=pointers["input"].layout.dtype,
            kPack=access.pack,
            kLoads=access.loads,
            kIsRowMajor=matrix.is_row_major,
            kHasOwnEntries=matrix.is_row_major and matrix.columns == matrix.period,
            **constants,
        )

    def _launch(self, name: str, blocks: int, pointers: Any, params: Any, **constants: Any) -> None:
        path = Path(__file__).with_name(f"{name}.cu")
        program = nvrtc.Program.of(path, kThreads=THREADS, **constants)
        self._plan.append(program.launch(blocks, THREADS, pointers=pointers, params=params))


def _view(is_per_sample: bool, input: Buffer, *others: Buffer | None) -> tuple[Matrix, Access]:
    layouts = [each.layout for each in (input, *others) if each]
    itemsize = max(layout.dtype.itemsize for layout in layouts)
    matrix = Matrix.of(input.layout, is_per_sample).widened(WIDEST_ACCESS // itemsize)
    adjacent = matrix.columns if matrix.is_row_major else matrix.rows
    pack = min(layout.pack(adjacent) for layout in layouts)
    return matrix, Access(pack, pack * itemsize)


def _teams(partials: Partials, count: int) -> tuple[int, int]:
    """The blocks, and the threads of a team, with which `count` teams share the partial sums."""
    parts = math.prod(partials.shape) // count
    team = min(power_of_two(ceil_div(parts, _PARTS_PER_THREAD)), THREADS)
    return ceil_div(count * team, THREADS), team


def _pointers(partials: Partials) -> dict[str, Buffer | None]:
    counts = None if isinstance(partials.counts, int) else partials.counts
    return {"first": partials.first, "second": partials.second, "counts": counts}


def _parts(partials: Partials) -> dict[str, int]:
    samples, repeats, channels, spread, splits = partials.shape
    count = partials.counts if isinstance(partials.counts, int) else 0
    sizes = {"samples": samples, "repeats": repeats, "channels": channels}
    return sizes | {"run": spread * splits, "splits": splits, "count": count}


def _rows(table: Table) -> dict[str, Buffer]:
    return {"mean": table.mean, "scale": table.scale, "shift": table.shift}


def _types(vectors: dict[str, Any]) -> dict[str, torch.dtype | None]:
    """By names such as RunningMean."""
    return {k.title().replace("_", ""): v and v.layout.dtype for k, v in vectors.items()}


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
