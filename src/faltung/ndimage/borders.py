"""Padding an axis with torch's operators, and the derivative of that."""

import torch
from torch import Tensor

from faltung.ndimage.problem import Border, Span


def resolve(positions: Tensor, size: int, border: Border) -> Tensor:
    """The element that each position shows. As in gpu/window.cuh and cpu/lines.py."""
    if border in (Border.NEAREST, Border.CONSTANT):
        return positions.clamp(0, size - 1)
    if border == Border.WRAP:
        return positions % size
    repeats_edge = int(border == Border.REFLECT)
    period = max(2 * (size - 1 + repeats_edge), 1)
    folded = positions % period
    return torch.where(folded < size, folded, period - repeats_edge - folded)


def pad(image: Tensor, span: Span, cval: float) -> Tensor:
    """All that the span's taps read: `span.taps - 1` more positions."""
    before, after = span.anchor, span.taps - 1 - span.anchor
    if span.border == Border.CONSTANT:
        inner_axes = image.dim() - 1 - span.axis
        return torch.constant_pad_nd(image, [0, 0] * inner_axes + [before, after], cval)
    size = image.shape[span.axis]
    positions = torch.arange(-before, size + after, device=image.device)
    return image.index_select(span.axis, resolve(positions, size, span.border))


def fold(padded: Tensor, span: Span) -> Tensor:
    """The gradient of `pad`: each position of the margins is added to the element that it shows."""
    axis, anchor, border = span.axis, span.anchor, span.border
    size = padded.shape[axis] - span.taps + 1
    image = padded.narrow(axis, anchor, size).clone()
    if border == Border.CONSTANT:
        return image
    # A stretch of this length shows no element twice, so the order of the sums is fixed.
    stretch = max(size - int(border == Border.MIRROR), 1)
    for start, stop in ((-anchor, 0), (size, padded.shape[axis] - anchor)):
        while start < stop:
            end = stop if border == Border.NEAREST else min((start // stretch + 1) * stretch, stop)
            margin = padded.narrow(axis, start + anchor, end - start)
            shown = resolve(torch.arange(start, end, device=padded.device), size, border)
            if border == Border.NEAREST:
                margin, shown = margin.sum(axis, keepdim=True), shown[:1]
            image.index_add_(axis, shown, margin)
            start = end
    return image
