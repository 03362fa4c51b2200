"""An image file's content, whatever its format."""

import enum
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faltung.errors import ArgumentError

Pixels = np.ndarray[Any, Any]
MOST_VALUES = 2**32
_MOST_ARRAY_CHANNELS = 4


class Format(enum.Enum):
    PNG = (".png",)
    JPEG = (".jpg", ".jpeg")
    PGM = (".pgm",)
    TIFF = (".tif", ".tiff")
    NPY = (".npy",)

    @classmethod
    def of(cls, path: Path) -> "Format":
        if path.suffix.lower() not in FORMATS:
            raise ArgumentError(f"{path}: the name must end in one of {', '.join(FORMATS)}")
        return FORMATS[path.suffix.lower()]


FORMATS = {suffix: format for format in Format for suffix in format.value}


class Colours(enum.IntEnum):
    """The value is the number of channels."""

    GREY = 1
    RGB = 3
    CMYK = 4


class Picture(NamedTuple):
    pixels: Pixels  # upright; the last axis holds the channels, even if there is only one
    colours: Colours
    has_alpha: bool = False  # as the last channel; the colours are not multiplied by it
    dims: int = 2  # the axes to filter, ahead of the channels; any earlier ones count pages
    profile: bytes | None = None  # ICC
    dpi: tuple[float, float] | None = None  # with `imagej`, in the unit that it names
    exif: bytes | None = None
    is_planar: bool = False  # whether a TIFF had each channel apart
    imagej: str | None = None  # a TIFF's description, with which ImageJ finds its axes and unit

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.pixels.ndim - 1))[-self.dims :]

    @property
    def array(self) -> Pixels:
        """The pixels as image libraries hold them, where plain grey has no axis of channels."""
        return self.pixels[..., 0] if self.channels == 1 else self.pixels

    def __str__(self) -> str:
        colours = "grey" if self.colours == Colours.GREY else self.colours.name
        if self.channels > self.colours + self.has_alpha:
            colours = f"in {self.channels} channels"
        sizes = "x".join(map(str, self.pixels.shape[:-1]))
        return f"{sizes} {self.pixels.dtype.name} {colours}{' with alpha' * self.has_alpha}"


def full_scale(dtype: np.dtype[Any]) -> int:
    """The value that stands for white, or for opaque."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def rounded(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    """Floats as `dtype`. Integers are the nearest that it holds."""
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        # The float just above a wide type's maximum would wrap around.
        highest = np.nextafter(values.dtype.type(limits.max + 1), 0)
        values = np.rint(values).clip(limits.min, highest)
    return values.astype(dtype)


def without_coverage(colours: Pixels, coverage: Pixels) -> Pixels:
    """Undoes the multiplication by alpha. What is wholly transparent becomes black."""
    return colours / np.where(coverage > 0, coverage, np.inf)


def usual_colours(pixels: Pixels) -> Colours:
    return Colours.GREY if pixels.shape[-1] < Colours.RGB else Colours.RGB


def of_array(array: Pixels, dims: int | None) -> Picture:
    """A short last axis of three or more holds channels. Of the others, the last `dims` count."""
    has_channels = array.ndim >= 3 and array.shape[-1] <= _MOST_ARRAY_CHANNELS
    pixels = array if has_channels else array[..., None]
    return with_dims(Picture(pixels, usual_colours(pixels), dims=pixels.ndim - 1), dims)


def with_dims(picture: Picture, dims: int | None) -> Picture:
    if dims is not None and dims > (most := picture.pixels.ndim - 1):
        raise ArgumentError(f"--dims must be at most {most} for {picture}")
    return picture._replace(dims=dims or picture.dims)


def check_kind(shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> None:
    if dtype is not None and (dtype.kind not in "buif" or dtype.itemsize > 8):
        raise ArgumentError(f"it must hold real numbers of up to 64 bits, not {dtype}")
    if not shape or 0 in shape:
        raise ArgumentError(f"it must be an array with values, but has shape {shape}")


def check_size(shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> None:
    """For what is read whole."""
    check_kind(shape, dtype)
    if math.prod(shape) > MOST_VALUES:
        raise ArgumentError(f"it may have {MOST_VALUES:,} values, but has shape {shape}")


def upright(picture: Picture, orientation: int) -> Picture:
    """`orientation` is the tag of that name in TIFF and Exif."""
    pixels, dpi = picture.pixels, picture.dpi
    if orientation in (5, 6, 7, 8):
        pixels, dpi = pixels.swapaxes(-3, -2), dpi and (dpi[1], dpi[0])
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, -3)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, -2)
    return picture._replace(pixels=np.ascontiguousarray(pixels), dpi=dpi)
