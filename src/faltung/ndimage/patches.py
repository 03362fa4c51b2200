"""The short way for a Gaussian blur of a small array on a CPU, as in augmentation.

Each call there has a new sigma, and describing it as a `Filter` takes longer than its sums. So all
else is checked and planned once, and a call only makes its weights. It gives the very same bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.ndimage import terms
from faltung.ndimage.algorithms import mirrored
from faltung.ndimage.call import Call
from faltung.runtime import arrays, memory, modes
from faltung.runtime.cache import Cache
from faltung.runtime.layout import Operand

_NUMBERS = (float, int, np.float64)
_LEAST_SIGMA, _MOST_TRUNCATE = 1e-3, 15  # within which no weight underflows to zero
_plans = Cache[tuple[Callable[..., Any], int] | None]()  # each with its number of axes


def gaussian(input: Any, sigma: Any, truncate: Any, *options: Any) -> Any:
    """None unless the call is an ordinary one. `options` are mode, cval, axes and rounding."""
    if modes.needs_dispatcher() or (image := _as_small_tensor(input)) is None:
        return None
    mode, cval, axes, rounding = options
    are_plain = type(mode) is type(rounding) is str and type(cval) in _NUMBERS
    if not (are_plain and (axes is None or (type(axes) is tuple and {*map(type, axes)} == {int}))):
        return None
    if (key := (image.shape, image.stride(), image.dtype, options)) not in _plans:
        _plans.keep(key, _plan(image, *options))
    run, count = _plans.get(key) or (None, 0)
    sigmas = sigma if type(sigma) in (tuple, list) else [sigma] * count
    if not (run and len(sigmas) == count and all(_is_usual(each, truncate) for each in sigmas)):
        return None
    bells = {each: terms.bell(float(each), int(truncate * each + 0.5)) for each in set(sigmas)}
    result = memory.empty_like(image, image.dtype) if input is image else np.empty_like(input)
    target = result if input is image else torch.from_numpy(result)
    run(mirrored.table([tuple(bells[each]) for each in sigmas]), image, target)
    return result


def _is_usual(sigma: Any, truncate: Any) -> bool:
    if type(sigma) not in _NUMBERS or type(truncate) not in _NUMBERS:
        return False
    is_moderate = _LEAST_SIGMA < sigma < 1 / _LEAST_SIGMA and 0 <= truncate <= _MOST_TRUNCATE
    return is_moderate and truncate * sigma < mirrored.MOST_TAPS // 2


def _as_small_tensor(input: Any) -> Tensor | None:
    if type(input) is np.ndarray and 0 < input.size <= mirrored.MOST_ELEMENTS:
        is_ordinary = input.flags.carray and input.dtype.isnative and input.dtype.char in "fdBHhi"
        # NumPy's flags pass any stride along an axis of length 1.
        is_ordinary = is_ordinary and all(s > 0 and s % input.itemsize == 0 for s in input.strides)
        return torch.from_numpy(input) if is_ordinary and input.ndim else None
    if type(input) is not Tensor or not input.is_cpu or input.requires_grad or input.is_nested:
        return None
    is_small = modes.are_plain(input) and 0 < input.numel() <= mirrored.MOST_ELEMENTS
    return input if is_small and input.is_contiguous() and input.data_ptr() else None


def _plan(image: Tensor, mode: str, cval: float, axes: Any, rounding: str) -> Any:
    """Raises what the long way would."""
    arrays.as_tensor("input", image)
    filter = Call(terms.gaussian, (1.0, 0, mode, 4.0, None, axes), cval, rounding).filter(image)
    layout = Operand.of(image)
    is_real = not image.is_complex() and image.dtype != torch.bool
    if not (is_real and mirrored.supports(filter, layout, layout)):
        return None
    return mirrored.for_any_weights(filter, layout, layout), len(filter.factors)
