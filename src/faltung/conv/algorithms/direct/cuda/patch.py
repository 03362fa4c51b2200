"""The host side of patch.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from faltung.conv.algorithms.direct.correlation import Line, Span
from faltung.conv.algorithms.direct.cuda import operands
from faltung.conv.algorithms.direct.cuda.model import SECTOR_BYTES
from faltung.conv.algorithms.direct.cuda.operands import Access, Accesses, Stage, Tensor
from faltung.fusion.stages import Prologue
from faltung.runtime.cuda.wgmma import CHUNK_BYTES, WARPGROUP_SIZE
from faltung.runtime.plan import Buffer
from faltung.runtime.sizes import ceil_div, round_up

_BANKS = 8  # of shared memory, each as wide as a chunk


class Source(NamedTuple):
    """A feature map that is read in patches, with its prologue."""

    own: Tensor
    beside: Tensor
    prologue: Stage
    channels: int
    own_channels: int
    spans: Sequence[Span]
    dtype: torch.dtype  # of the products

    @classmethod
    def of(
        cls,
        buffer: Buffer,
        prologue: Prologue,
        spans: Sequence[Span],
        longest_run: int,
        dtype: torch.dtype,
    ) -> "Source":
        prologue = operands.as_buffers(prologue, "prologue_")
        run = operands.run_along(spans[2], longest_run)
        samples, channels, *size = buffer.layout.shape
        own, beside, all_channels = Tensor.of(buffer, buffer.layout.shape, run), Tensor(), channels
        if prologue.beside:
            beside = Tensor.of(prologue.beside, prologue.beside.layout.shape, run)
            own = own._replace(
                access=own.access._replace(pack=min(own.access.pack, beside.access.pack))
            )
            all_channels += prologue.beside.layout.shape[1]
        stage = Stage.of(prologue, (samples, all_channels, *size), run)
        return cls(own, beside, stage, all_channels, channels, spans, dtype)

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.dtype.itemsize

    @property
    def run(self) -> int:
        """The pixels that are loaded together."""
        return 1 if self.own.access.is_last else self.own.access.pack

    @property
    def lead(self) -> int:
        """The columns by which a patch begins early, for its runs to be aligned."""
        return self.spans[2].first % self.run

    @property
    def is_copied(self) -> bool:
        """Whether chunks reach shared memory just as they are loaded."""
        access = self.own.access
        is_whole = access.is_last and access.pack == self.chunk and access.Scalar == self.dtype
        return is_whole and self.prologue.is_plain and self.dtype != torch.float32

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row is one aligned range of memory."""
        access, size = self.own.access, self.own.access.Scalar.itemsize
        is_dense = access.is_last and self.own.map.pixel_stride == self.own_channels * size
        return is_dense and access.pack * size == CHUNK_BYTES

    @property
    def argument(self) -> dict[str, object]:
        maps = {"own": self.own.map, "beside": self.beside.map, "prologue": self.prologue.maps}
        return maps | {"grid": operands.grid((*self.spans[:2], self.spans[2].after(-self.lead)))}


class Layout(NamedTuple):
    """Of a patch. Pitches and the size count chunks."""

    access: Access
    prologue: Accesses
    is_plain: bool
    is_copied: bool
    channels: int
    own_channels: int
    chunks: int
    rows: int
    cols: int
    lead: int
    phases: int
    row_pitch: int
    phase_pitch: int
    chunk_pitch: int
    size: int

    @classmethod
    def of(cls, source: Source, chunks: int, rows: int, cols: int, phases: int = 1) -> "Layout":
        """With such pitches that the eight threads which store together meet in no bank."""
        access, prologue = source.own.access, source.prologue
        cols = round_up(source.lead + cols, source.run)
        row_pitch = ceil_div(cols, phases)
        phase_bank = max(_BANKS // chunks // phases, 1) if access.is_last else 2
        phase_pitch = _in_bank(rows * row_pitch, phase_bank)
        chunk_pitch = _in_bank((phases - 1) * phase_pitch + rows * row_pitch, _chunk_bank(chunks))
        return cls(
            *(access, prologue.accesses, prologue.is_plain, source.is_copied),
            *(source.channels, source.own_channels, chunks, rows, cols, source.lead, phases),
            *(row_pitch, phase_pitch, chunk_pitch, round_up(chunks * chunk_pitch, _BANKS)),
        )

    @classmethod
    def row_by_row(cls, source: Source, chunks: int, rows: int, cols: int) -> "Layout":
        """[row][8 channels][column], so that a product's columns run on from row to row."""
        pitch = _in_bank(cols * 8 // source.chunk, _chunk_bank(chunks))
        row_pitch = chunks * source.chunk // 8 * pitch
        layout, size = cls.of(source, chunks, rows, cols), round_up(rows * row_pitch, _BANKS)
        return layout._replace(chunk_pitch=pitch, row_pitch=row_pitch, size=size)

    def loads(self, source: Source) -> int:
        """Of the busiest threads."""
        return ceil_div(self.rows * self.cols // source.run, WARPGROUP_SIZE // self.chunks)

    def registers(self, source: Source) -> int:
        """For what a thread has loaded, where it lies, and the coefficients."""
        size = (source.run, source.chunk)
        each = 1 + self.access.registers(*size) + source.prologue.registers(*size)
        addresses = 0 if self.access.is_last else 2 * source.chunk
        return self.loads(source) * each + addresses + source.prologue.tabled * source.chunk

    def instructions(self, source: Source) -> float:
        """With which a thread loads and stages its part, roughly."""
        values = source.run * source.chunk
        each = 4.0 + 5 * values // min(self.access.pack, values) + source.run * min(self.phases, 2)
        each += 0 if self.is_copied else values * (source.prologue.instructions + 1.5)
        mean_loads = self.chunks * self.rows * self.cols / (source.run * WARPGROUP_SIZE)
        return 30 + each * (self.loads(source) + mean_loads) / 2

    def loaded_bytes(self, source: Source) -> float:
        """With the rest of the sectors that it touches."""
        channels, size = self.chunks * source.chunk, self.access.Scalar.itemsize
        if self.access.is_last:
            return (
                self.rows
                * self.cols
                * (channels * size + SECTOR_BYTES / 2 * (channels * size < 64))
            )
        return self.rows * channels * (self.cols * size + 2 * SECTOR_BYTES)


def _chunk_bank(chunks: int) -> int:
    """In which the second of a pixel's chunks is to begin."""
    return _BANKS // chunks if chunks in (2, 4) else 1


def _in_bank(least: int, bank: int) -> int:
    return least + (bank - least) % _BANKS


class Filter(NamedTuple):
    """What a kernel knows of a line at compile time."""

    taps: int
    stride: int
    dilation: int

    @classmethod
    def along(cls, lines: Sequence[Line]) -> dict[str, "Filter"]:
        filters = (cls(line.taps, line.stride, line.dilation) for line in lines)
        return dict(zip(("Planes", "Rows", "Cols"), filters, strict=True))
