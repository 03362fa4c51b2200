"""Padding an axis with torch's operators, and the derivative of that."""

import torch
from torch import Tensor

from faltung.ndimage.problem import Span
from faltung.runtime import borders
from faltung.runtime.borders import Border


def pad(image: Tensor, span: Span, cval: float) -> Tensor:
    """All that the span's taps read: `span.taps - 1` more positions."""
    before, after = span.anchor, span.taps - 1 - span.anchor
    if span.border == Border.CONSTANT:
        inner_axes = image.dim() - 1 - span.axis
        return torch.constant_pad_nd(image, [0, 0] * inner_axes + [before, after], cval)
    size = image.shape[span.axis]
    positions = torch.arange(-before, size + after, device=image.device)
    return image.index_select(span.axis, borders.resolve(positions, size, span.border))


def fold(padded: Tensor, span: Span) -> Tensor:
    """The gradient of `pad`."""
    size = padded.shape[span.axis] - span.taps + 1
    image = padded.narrow(span.axis, span.anchor, size).clone()
    return borders.fold(padded, image, span.axis, span.anchor, span.border)
