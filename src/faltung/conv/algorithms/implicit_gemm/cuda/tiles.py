"""The rule that chooses how a problem is tiled and shared out.

Times in comments are for the cases of `faltung bench dense` on an H200, in bfloat16 unless said.
Sizes decide only between a few tiles, so that other batches and images seldom compile anything.
"""

import math
from typing import NamedTuple

import torch

from faltung.conv.algorithms.implicit_gemm.cuda.packing import Packing, Product
from faltung.conv.algorithms.implicit_gemm.cuda.params import FeatureMap
from faltung.conv.problem import Geometry, Pass, Problem
from faltung.runtime.borders import Border
from faltung.runtime.machines import Gpu
from faltung.runtime.sizes import ceil_div, power_of_two, round_up

_SECTOR_BYTES = 32
_WARP_GROUP_ROWS = 64  # A tile with fewer cannot use Hopper's faster instructions.
_STEPS_FOR_A_SPLIT = 8  # that take as long as storing its sums and adding them up
_SUMS_TO_KEEP_BUSY = 128 * 256  # in the blocks on one multiprocessor, so that latencies overlap
_MOST_ROWS_IN_A_SPLIT = 2**17  # Longer sums would lose wgrad's accuracy.


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int


class Tiling(NamedTuple):
    packing: Packing
    tile: Tile
    precision: str
    warps: int
    stages: int  # of the pipeline: tiles that are being loaded or multiplied at one time
    splits: int  # of split-K, into which each sum is cut
    by_position: bool = False
    useful_share: float = 1.0  # of the taps, which blocks of one position do not skip


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    packing = Packing.of(problem)
    choose_for_pass = _for_wgrad if problem.pass_ == Pass.WGRAD else _for_fprop
    return choose_for_pass(problem, gpu, packing, packing.product(problem))


def precision(problem: Problem) -> str:
    """How float32 is multiplied, in Triton's words. Narrower types ignore it.

    Tensor cores take TF32 only with the summed axis innermost, but bfloat16 either way. So the
    wgrad of unet3d-128 takes 1,043 µs in six bfloat16 products, and 1,248 in three of TF32.
    """
    if problem.dtype != torch.float32:
        return "tf32"
    geometry, is_wgrad = problem.geometry, problem.pass_ == Pass.WGRAD
    is_turned = is_wgrad or (geometry.is_local and problem.pass_ == Pass.DGRAD)
    if problem.allows_tf32:
        return "bf16x3" if is_turned else "tf32"
    if is_wgrad and has_rows_innermost(problem):
        return "tf32x3"
    return "bf16x6" if is_turned and geometry.outputs_per_group > 32 else "tf32x3"


def has_rows_innermost(problem: Problem) -> bool:
    """Whether wgrad can read grad_output channels first, in wide accesses."""
    output = problem.output
    view = FeatureMap.of(output, problem.geometry.outputs_per_group, rows_are_positions=True).view
    return not problem.geometry.is_local and view.run * output.dtype.itemsize >= 8


def _for_fprop(problem: Problem, gpu: Gpu, packing: Packing, product: Product) -> Tiling:
    geometry, has_several_products = problem.geometry, precision(problem) != "tf32"
    cols, depth = _fitting(product.cols, (16, 32, 64, 128)), _depth(product, problem.dtype)
    rows = 64 if has_several_products and cols < 128 and depth > 16 else 128
    if problem.dtype.itemsize == 2 and cols <= 32 and depth == 32:
        rows = 256  # resnext-56 takes 155 µs, against 168.

    samples = geometry.input_shape[0]
    by_sample = min(max(power_of_two(samples), 16), rows, 128)
    by_position = geometry.is_local or (
        not packing.is_spread and _skipping_pays(problem, samples, by_sample)
    )
    if by_position:
        rows = by_sample

    def blocks(rows: int, cols: int) -> int:
        row_blocks = ceil_div(product.rows, rows)
        if by_position:
            row_blocks = product.rows // samples * ceil_div(samples, rows)
        return row_blocks * product.groups * ceil_div(product.cols, cols)

    def waves(cols: int) -> int:
        return ceil_div(blocks(rows, cols), gpu.multiprocessors)

    if waves(cols) == 1:
        cols = min(cols, 64)
        if 2 * blocks(rows, cols) < gpu.multiprocessors:
            rows = min(rows, _WARP_GROUP_ROWS)
    elif rows == cols == 128 and _may_be_256_wide(problem, gpu, product) and not by_position:
        cols = 256 if 1.8 * waves(256) < waves(128) else 128

    if rows < _WARP_GROUP_ROWS:  # The older instructions take a weight in either order.
        packing = packing._replace(outputs_innermost=False)
    warps = 8 if rows * cols >= 128 * 128 else 2 if rows < _WARP_GROUP_ROWS and cols <= 64 else 4
    stages = _stages(problem, gpu, product, (rows + cols) * depth)
    splits, share = 1, _useful_share(geometry, problem.pass_) if by_position else 1.0
    if waves(cols) <= (3 if has_several_products else 1) and not geometry.is_local:
        splits = _splits(
            gpu, blocks(rows, cols), rows * cols, math.ceil(product.depth * share / depth)
        )
    tile = Tile(rows, cols, depth)
    return Tiling(packing, tile, precision(problem), warps, stages, splits, by_position, share)


def _for_wgrad(problem: Problem, gpu: Gpu, packing: Packing, product: Product) -> Tiling:
    is_half = problem.dtype.itemsize == 2
    cols = _fitting(product.cols, (16, 32, 64, 128))
    depth = _fitting(product.depth, (32, 64, 128), 16 if is_half or cols == 64 else 32)
    if cols == depth == 128 and is_half and _may_be_256_wide(problem, gpu, product):
        cols = 256
    sums = cols * depth
    rows = 32 if not is_half else 128 if sums <= 2048 else 64 if sums >= 128 * 128 else 32
    splits = 1
    if problem.geometry.is_local:
        rows = min(max(power_of_two(problem.geometry.input_shape[0]), 16), 32)
    else:
        tiles = product.groups * ceil_div(product.cols, cols) * ceil_div(product.depth, depth)
        splits = _splits(gpu, tiles, sums, ceil_div(product.rows, rows))
        splits = max(splits, ceil_div(product.rows, _MOST_ROWS_IN_A_SPLIT))
    warps = 8 if sums * problem.dtype.itemsize >= 128 * 128 * 4 else 4
    stages = _stages(problem, gpu, product, rows * (cols + depth))
    return Tiling(packing, Tile(rows, cols, depth), precision(problem), warps, stages, splits)


def _may_be_256_wide(problem: Problem, gpu: Gpu, product: Product) -> bool:
    """Such a tile takes 1.8 times as long as one of 128, on the cards that have room for it."""
    has_room = gpu.shared_bytes >= 3 * (128 + 256) * 128
    return has_room and product.cols % 256 == 0 and precision(problem) == "tf32"


def _splits(gpu: Gpu, tiles: int, sums: int, steps: int) -> int:
    """The number that lets the busiest multiprocessor finish first, for tiles of so many `sums`."""
    enough = min(_SUMS_TO_KEEP_BUSY // sums, 6)

    def cost(splits: int) -> float:
        blocks = max(ceil_div(tiles * splits, gpu.multiprocessors), enough)
        return blocks * (steps / splits + _STEPS_FOR_A_SPLIT * (splits > 1))

    filling = (waves * gpu.multiprocessors // tiles for waves in range(enough, 3 * enough + 4))
    choices = {1, *(min(splits, steps // _STEPS_FOR_A_SPLIT) for splits in filling)} - {0}
    return min(sorted(choices), key=cost)


def _fitting(size: int, choices: tuple[int, ...], overhead: int = 64) -> int:
    """The tile that covers `size` cheapest, if each costs its length and an overhead."""
    return min(choices, key=lambda tile: ceil_div(size, tile) * (tile + overhead))


def _depth(product: Product, dtype: torch.dtype) -> int:
    """Steps that stay within one tap need the least arithmetic for their addresses."""
    if dtype == torch.float32:
        return 16 if product.channels == 1 else 32
    if product.channels % 32 == 0:
        return math.gcd(product.channels, 64)
    return 64 if product.depth >= 1024 else 32


def _stages(problem: Problem, gpu: Gpu, product: Product, elements: int) -> int:
    """Loads that run ahead bypass L1. That costs more than it gains if they fetch half sectors."""
    pixel_bytes = product.channels * problem.dtype.itemsize
    if 16 <= pixel_bytes < 64 and pixel_bytes % _SECTOR_BYTES:
        return 1  # regnet-28 takes 67 µs, against 88.
    room = gpu.shared_bytes // (elements * problem.dtype.itemsize)
    return min(3, room - (precision(problem) != "tf32"))


def _skipping_pays(problem: Problem, samples: int, rows: int) -> bool:
    """Whether blocks of one position, which skip taps in the padding, waste less than others."""
    if problem.geometry.border != Border.CONSTANT:
        return False
    waste = round_up(samples, rows) / samples * (1 if rows >= _WARP_GROUP_ROWS else 1.5)
    return waste * _useful_share(problem.geometry, problem.pass_) < 0.85


def _useful_share(geometry: Geometry, pass_: Pass) -> float:
    """Of the products in a pass, those that have an element of both feature maps."""
    share = 1.0
    for axis in geometry.axes:
        useful = 0
        for tap in range(axis.taps):
            shift = tap * axis.dilation - axis.padding
            first, end = ceil_div(-shift, axis.stride), ceil_div(axis.size - shift, axis.stride)
            useful += max(min(end, axis.length) - max(first, 0), 0)
        positions = axis.length if pass_ == Pass.FPROP else axis.size / axis.stride
        share *= useful / axis.taps / positions
    return share
