"""A filter call in the tests' terms, and its definition by `numpy.pad` and a float64 sum."""

import dataclasses

import numpy as np
import torch

from faltung import ndimage

PAD_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
ERROR_LIMITS = {
    torch.float64: 1e-14,
    torch.float32: 2e-6,
    torch.float16: 1e-3,
    torch.bfloat16: 5e-3,
}


def as_float64(values):
    return torch.as_tensor(values).detach().cpu().double().numpy()


def define(image, weights, mode="reflect", cval=0.0, origin=0):
    image, weights = as_float64(image), as_float64(weights)
    anchors = np.array(weights.shape, int) // 2 + origin
    margins = [(a, taps - 1 - a) for a, taps in zip(anchors, weights.shape, strict=True)]
    options = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(image, margins, PAD_MODES[mode], **options)
    total = np.zeros(image.shape)
    for tap in np.ndindex(weights.shape):
        total += weights[tap] * padded[tuple(map(slice, tap, np.add(tap, image.shape)))]
    return total


def define_gaussian(image, sigmas, mode="reflect", cval=0.0):
    for axis, sigma in enumerate(sigmas):
        if sigma:
            radius = int(4 * sigma + 0.5)
            bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
            shape = [-1 if other == axis else 1 for other in range(len(sigmas))]
            image = define(image, (bell / bell.sum()).reshape(shape), mode, cval)
    return image


def assert_close(result, expected):
    """Floats within the limit for their type, and integers as truncation would leave them."""
    result = torch.as_tensor(result)
    assert result.shape == expected.shape
    difference = as_float64(result) - expected
    if result.is_floating_point():
        scale = max(np.linalg.norm(expected), 4 if expected.size < 32 else 0)
        assert np.linalg.norm(difference) <= ERROR_LIMITS[result.dtype] * scale
    else:
        assert np.abs(difference).max() < 1.01


@dataclasses.dataclass
class Filtering:
    """A dense filter of shape `taps`, or else a Gaussian."""

    shape: tuple
    taps: tuple | None = None
    sigmas: tuple | None = None
    mode: str = "reflect"
    origin: int | tuple = 0
    dtype: torch.dtype = torch.float32
    order: tuple | None = None  # of the axes in memory
    margin: int = 0  # elements around the image in each axis of a larger one
    device_weights: bool = False

    def empty(self, device):
        """An image inside a larger array, and that array."""
        order = self.order or range(len(self.shape))
        sizes = [self.shape[axis] + 2 * self.margin for axis in order]
        filler = torch.nan if self.dtype.is_floating_point else 111
        whole = torch.full(sizes, filler, dtype=self.dtype, device=device)
        inner = whole[tuple(slice(self.margin, size - self.margin) for size in sizes)]
        return inner.permute(np.argsort(order).tolist()), whole

    def image(self, device):
        values = (
            torch.randn(self.shape) if self.dtype.is_floating_point else 99 * torch.rand(self.shape)
        )
        return self.empty(device)[0].copy_(values)

    def run(self, image, output=None):
        """The result, and a function that defines it."""
        options = {"mode": self.mode, "cval": 2.5}
        if self.sigmas:
            result = ndimage.gaussian_filter(image, self.sigmas, output=output, **options)
            return result, lambda: define_gaussian(image, self.sigmas, **options)
        weights = torch.rand(self.taps, dtype=torch.float64) + 0.1
        weights /= weights.sum()
        if self.device_weights:
            # A CPU tensor goes by address, as weights on a GPU do, if it requires a gradient.
            weights = weights.to(image.device).requires_grad_()
        with torch.no_grad():
            result = ndimage.correlate(image, weights, output, origin=self.origin, **options)
        return result, lambda: define(image, weights, origin=self.origin, **options)

    def check(self, device):
        output, whole = self.empty(device)
        before = whole.clone()
        result, definition = self.run(self.image(device), output)
        assert_close(result, definition())
        output.copy_(self.empty(device)[0])
        assert np.array_equal(as_float64(whole), as_float64(before), equal_nan=True)


# Between them, these take every path of both kernels. The larger have blocks in the interior.
HARD = {
    "aligned": Filtering((70, 400), (3, 3)),
    "even, off centre": Filtering((100, 400), (6, 7), mode="mirror", origin=(-3, 2)),
    "odd width": Filtering((37, 261), (5, 4), mode="wrap"),
    "inside a larger array": Filtering((2, 37, 132), (1, 5, 4), mode="constant", margin=1),
    "overhanging patches": Filtering((40, 140), (19, 21), mode="constant"),
    "weights by address": Filtering((70, 400), (3, 2), mode="nearest", device_weights=True),
    "transposed": Filtering((132, 40), (2, 3), order=(1, 0), device_weights=True),
    "longer than the image": Filtering((3, 5), (19, 21), mode="mirror"),
    "one signal": Filtering((2100,), (41,), mode="wrap", origin=7),
    "down only": Filtering((90, 24, 8), (41, 1, 1)),
    "volume": Filtering((14, 52, 200), (3, 3, 3), mode="constant"),
    "deep volume": Filtering((37, 9, 21), (11, 4, 5), mode="mirror", origin=(2, 0, -1)),
    "colour": Filtering((37, 92, 3), (3, 5, 1), mode="mirror", dtype=torch.uint8),
    "wide colour filter": Filtering((9, 51, 5), (2, 23, 1), mode="constant"),
    "many channels": Filtering((2, 9, 11, 20), (1, 3, 3, 1)),
    "small pictures": Filtering((50, 5, 6), (1, 3, 3)),
    "five axes": Filtering((3, 4, 2, 5, 17), (2, 3, 2, 1, 3), mode="constant"),
    "separable": Filtering((100, 400), sigmas=(1, 0.7), mode="constant"),
    "separable colour": Filtering((37, 91, 3), sigmas=(1, 2, 0), dtype=torch.uint8),
    "separable volume": Filtering((20, 21, 23), sigmas=(1, 0.5, 0.5), mode="wrap"),
    "across channels": Filtering((20, 24, 3), sigmas=(0.5, 0.5, 0.5)),
    "long Gaussian": Filtering((50, 70), sigmas=(5, 40), mode="nearest"),
    "float64": Filtering((70, 200), (3, 3), dtype=torch.float64),
    "float16": Filtering((20, 140), (3, 3), dtype=torch.float16),
    "bfloat16": Filtering((20, 141), sigmas=(0.5, 0.5), dtype=torch.bfloat16),
    "int16": Filtering((20, 140), (2, 2), dtype=torch.int16),
}
