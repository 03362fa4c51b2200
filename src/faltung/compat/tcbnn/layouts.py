"""TC-BNN's three ways of packing a matrix of signs. A word holds its first element in its top bit.

"words"    [row][word]                                 columns padded to 32
"plain"    [row][word]                                 rows padded to 8, and columns to 128
"tiled"    [row / 8][word / 4][row % 8][word % 4]      likewise
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung import options
from faltung.errors import ArgumentError, one_of
from faltung.runtime.sizes import round_up

_MULTIPLES = {"plain": (8, 128), "tiled": (8, 128), "words": (1, 32)}


def pack_matrix(matrix: Tensor, layout: str) -> Tensor:
    """Flat int32 words, with a set bit where `matrix >= 0`, and clear ones for padding.

    Args:
        matrix: (rows, columns), of a signed type.
        layout: "words" pads each row to 32 columns. "plain" pads to 8 rows and 128 columns, and
            "tiled" also stores each such tile in one piece.

    Raises:
        ArgumentError: for another matrix or layout.

    >>> pack_matrix(torch.tensor([[-1.0, 1.0, 1.0]]), "words")
    tensor([1610612736], dtype=torch.int32)
    """
    matrix = torch.as_tensor(matrix)
    if matrix.dim() != 2 or not matrix.dtype.is_signed:
        raise ArgumentError(
            f"matrix must have two dimensions and a sign, not {matrix.dtype} {tuple(matrix.shape)}"
        )
    rows, cols = _padded(len(matrix), matrix.shape[1], layout)
    bits = F.pad(matrix >= 0, (0, cols - matrix.shape[1], 0, rows - matrix.shape[0]))
    words = (bits.reshape(rows, cols // 32, 32) << _places(matrix)).sum(-1, dtype=torch.int32)
    if layout == "tiled":
        words = words.view(rows // 8, 8, cols // 128, 4).transpose(1, 2)
    return words.flatten()


def unpack_matrix(words: Tensor, rows: int, columns: int, layout: str) -> Tensor:
    """The float32 matrix of +1 and -1 that `pack_matrix` would turn into `words`.

    Args:
        words: int32, with the padding that the layout needs.
        rows, columns: the shape of the result, without that padding.
        layout: as for `pack_matrix`.

    Raises:
        ArgumentError: if `words` is not int32, or its length does not fit the sizes and layout.

    >>> unpack_matrix(torch.tensor([3 << 29], dtype=torch.int32), 1, 3, "words")
    tensor([[-1.,  1.,  1.]])
    """
    words = torch.as_tensor(words)
    rows, columns = options.integer("rows", rows, 0), options.integer("columns", columns, 0)
    all_rows, cols = _padded(rows, columns, layout)
    if words.dtype not in (torch.int32, torch.uint32) or words.numel() != all_rows * cols // 32:
        raise ArgumentError(
            f"words must be {all_rows * cols // 32:,} of torch.int32 for {rows} rows and {columns} "
            f"columns in layout {layout!r}, not {words.numel():,} of {words.dtype}"
        )
    words = words.view(torch.int32)
    if layout == "tiled":
        words = words.reshape(all_rows // 8, cols // 128, 8, 4).transpose(1, 2)
    bits = words.reshape(all_rows, cols // 32, 1) >> _places(words) & 1
    return bits.flatten(1)[:rows, :columns].float() * 2 - 1


def _padded(rows: int, cols: int, layout: str) -> tuple[int, int]:
    row_multiple, col_multiple = _MULTIPLES[one_of("layout", layout, tuple(_MULTIPLES))]
    return round_up(rows, row_multiple), round_up(cols, col_multiple)


def _places(like: Tensor) -> Tensor:
    return torch.arange(31, -1, -1, dtype=torch.int32, device=like.device)
