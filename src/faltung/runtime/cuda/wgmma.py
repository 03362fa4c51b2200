"""Spelling out a wgmma for include/wgmma.cuh, since C++ cannot make an `asm` of any length."""

import torch

from faltung.runtime.cuda.nvrtc import Program

WARPGROUP_SIZE = 128
ROWS, MOST_COLS = 64, 256  # of a product
CHUNK_BYTES = 16  # of a row of a core matrix
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "tf32"}


def with_products(program: Program, dtype: torch.dtype, *widths: int) -> Program:
    """The program, with a `start_product` for factors of `dtype` and sums of each of the widths."""
    products = " ".join(f"DO({', '.join(_arguments(dtype, cols))})" for cols in widths)
    macro = f"#define EACH_WIDE_PRODUCT(DO) {products}"
    return program._replace(declarations=f"{program.declarations}\n{macro}")


def _arguments(dtype: torch.dtype, cols: int) -> list[str]:
    """Those of DEFINE_WIDE_PRODUCT."""
    sums, depth, name = range(cols // 2), 2 * CHUNK_BYTES // dtype.itemsize, _TYPES[dtype]
    instruction = f"wgmma.mma_async.sync.aligned.m{ROWS}n{cols}k{depth}.f32.{name}.{name}"
    texts = [f"{instruction} {{{', '.join(f'%{i}' for i in sums)}}}"]
    texts += [", 0, 0", ", 1"] if dtype.itemsize == 2 else ["", ""]
    texts += [f"%{len(sums) + i}" for i in range(5)]
    return [str(cols), *(f'"{text}"' for text in texts), *(f'"+f"(sums[{i}])' for i in sums)]
