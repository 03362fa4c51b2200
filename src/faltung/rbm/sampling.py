"""Drawing units. Nothing here waits for the device."""

import torch
from torch import Generator, Tensor

from faltung.errors import ArgumentError


def sample_bernoulli(probabilities: Tensor, generator: Generator | None) -> Tensor:
    """1 where a probability exceeds a uniform draw. The result is channels last."""
    draws = draw_uniforms(probabilities.movedim(1, -1).shape, probabilities, generator)
    return draws.movedim(-1, 1).lt_(probabilities).to(probabilities.dtype)


def sample_multinomial(
    probabilities: Tensor, uniforms: Tensor | None = None, *, generator: Generator | None = None
) -> Tensor:
    """One class from each row of `probabilities`, (..., classes), as a one-hot row.

    It is the class i with `cum[i - 1] <= u < cum[i]`, where u is the row's element of `uniforms` or
    a fresh draw. If rounding leaves none, it is the last class that has any probability.

    Args:
        probabilities: floats, with rows that sum to 1. The result has their shape and type.
        uniforms: a number from 0 to 1 for each row, shaped (...) or (..., 1).
        generator: draws those if they are not given.

    Raises:
        ArgumentError: if there are no classes, or `uniforms` has another shape or device.

    >>> sample_multinomial(torch.tensor([[0.2, 0.5, 0.3]]), torch.tensor([0.6]))
    tensor([[0., 1., 0.]])
    """
    if not isinstance(probabilities, Tensor) or not probabilities.is_floating_point():
        raise ArgumentError("probabilities must be a torch.Tensor of floats")
    if probabilities.dim() == 0 or probabilities.shape[-1] == 0:
        raise ArgumentError(
            f"probabilities needs classes on its last axis, not {tuple(probabilities.shape)}"
        )
    rows, device = tuple(probabilities.shape[:-1]), probabilities.device
    if uniforms is None:
        uniforms = draw_uniforms(rows, probabilities, generator)
    elif not isinstance(uniforms, Tensor) or uniforms.shape not in (rows, (*rows, 1)):
        raise ArgumentError(f"uniforms must be a torch.Tensor with one value for each row, {rows}")
    elif uniforms.device != device:
        raise ArgumentError(f"uniforms is on {uniforms.device}, and probabilities on {device}")
    classes = torch.arange(probabilities.shape[-1], device=device)
    # A parallel scan can round upward at a class of probability 0.
    is_possible = probabilities > 0
    is_past = uniforms.reshape(*rows, 1) < probabilities.cumsum(-1, dtype=_wide(probabilities))
    last = torch.where(is_possible, classes, 0).amax(-1, keepdim=True)
    chosen = torch.where(is_possible & is_past, classes, last).amin(-1, keepdim=True)
    return (classes == chosen).to(probabilities.dtype)


def device_of(generator: Generator | None, otherwise: torch.device | str) -> torch.device | str:
    if generator is not None and not isinstance(generator, Generator):
        raise ArgumentError(f"generator must be a torch.Generator or None, not {generator!r}")
    return otherwise if generator is None else generator.device


def draw_uniforms(shape: tuple[int, ...], like: Tensor, generator: Generator | None) -> Tensor:
    """From a generator on any device. One on another device costs a copy."""
    device = device_of(generator, like.device)
    return torch.rand(shape, generator=generator, dtype=_wide(like), device=device).to(like.device)


def _wide(tensor: Tensor) -> torch.dtype:
    """16-bit draws would be too coarse for rare units."""
    return torch.promote_types(tensor.dtype, torch.float32)
