"""Reading a picture at its full depth, and turning it the way a viewer would show it."""

import contextlib
import logging.handlers
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from faltung.errors import ArgumentError
from faltung.pictures.picture import (
    Colours,
    Format,
    Picture,
    Pixels,
    full_scale,
    rounded,
    without_coverage,
)

MOST_VALUES = 2**32
_MOST_ARRAY_CHANNELS = 4
_PNG_DEPTH_OFFSET = 24
_TIFF_COLOURS = {
    PHOTOMETRIC.MINISBLACK: Colours.GREY,
    PHOTOMETRIC.MINISWHITE: Colours.GREY,
    PHOTOMETRIC.RGB: Colours.RGB,
    PHOTOMETRIC.PALETTE: Colours.RGB,
    PHOTOMETRIC.SEPARATED: Colours.CMYK,
}
Image.MAX_IMAGE_PIXELS = None  # It would refuse a phone's 200 megapixels. MOST_VALUES is the limit.


def read(path: Path) -> Picture:
    reader = {Format.NPY: _array, Format.TIFF: _tiff}.get(Format.of(path), _photograph)
    with _naming_the_cause(path):
        picture = reader(path)
    if picture.pixels.dtype == np.bool_:
        return picture._replace(pixels=picture.pixels * np.uint8(255))
    return picture


@contextlib.contextmanager
def _naming_the_cause(path: Path) -> Iterator[None]:
    """Decoders raise errors of many types. Tifffile only logs lost pages, and returns the rest."""
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.root.addHandler(log)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
        if errors := [record for record in log.buffer if record.levelno >= logging.ERROR]:
            raise ValueError(errors[0].getMessage())
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from error
    except (PermissionError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise ArgumentError(f"{path} is truncated, or is no PNG, JPEG or PGM image") from error
    except Exception as error:
        raise ArgumentError(f"{path} is truncated or damaged: {error}") from error
    finally:
        logging.root.removeHandler(log)


def _photograph(path: Path) -> Picture:
    with Image.open(path, formats=("PNG", "JPEG", "PPM")) as image:
        _check((image.height, image.width, len(image.getbands())))
        if image.format == "PNG" and getattr(image, "is_animated", False):
            raise ArgumentError("an animated PNG cannot be filtered; save its frames as a folder")
        if image.format == "PPM" and image.mode == "RGB":
            raise ArgumentError("this is a colour PPM, not a PGM; save it as PNG or TIFF")
        pixels, exif = np.atleast_3d(_decoded(image, path)), image.getexif()
        orientation = exif.pop(ExifTags.Base.Orientation, 1)
        colours = Colours.CMYK if image.mode == "CMYK" else _usual_colours(pixels)
        picture = Picture(
            pixels,
            colours,
            has_alpha=pixels.shape[-1] > colours,
            profile=image.info.get("icc_profile"),
            dpi=image.info.get("dpi"),
            exif=exif.tobytes() if exif else None,
        )
    return _upright(picture, orientation)


def _decoded(image: Image.Image, path: Path) -> Pixels:
    if image.format == "PNG" and (content := path.read_bytes())[_PNG_DEPTH_OFFSET] == 16:
        return imagecodecs.png_decode(content)  # Pillow would keep 8 bits of each colour.
    if image.has_transparency_data:
        return np.asarray(image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA"))
    if image.mode == "I":
        return np.asarray(image).astype(np.uint16)
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def _array(path: Path) -> Picture:
    """Every axis is filtered, but for a short last one of three or more, which holds channels."""
    with path.open("rb") as file:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = header(file)
    _check(shape, dtype)
    pixels = np.load(path, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
    if len(shape) < 3 or shape[-1] > _MOST_ARRAY_CHANNELS:
        pixels = pixels[..., None]
    return Picture(pixels, _usual_colours(pixels), dims=pixels.ndim - 1)


def _tiff(path: Path) -> Picture:
    with tifffile.TiffFile(path) as file:
        series = [one for one in file.series if not one.keyframe.is_reduced] or file.series
        if not series:
            raise ValueError("it has no pages")
        first, page = series[0], series[0].keyframe
        if len({(one.shape, one.dtype, one.keyframe.photometric) for one in series}) > 1:
            raise ArgumentError("its pages differ in size or kind; save each as a file")
        _check((len(series), *first.shape), first.dtype)
        pixels = np.stack([one.asarray() for one in series])
        samples = first.axes.find("S") + 1
        pixels = np.moveaxis(pixels, samples, -1) if samples else pixels[..., None]
        picture = _tiff_colours(pixels if len(series) > 1 else pixels[0], page)
        has_dpi = "XResolution" in page.tags and page.resolutionunit != RESUNIT.NONE
        dpi = page.get_resolution(RESUNIT.INCH) if has_dpi else None
        picture = picture._replace(profile=page.iccprofile, dpi=dpi)
        return _upright(picture, page.tags.valueof("Orientation", 1))


def _tiff_colours(pixels: Pixels, page: tifffile.TiffPage) -> Picture:
    kind = PHOTOMETRIC(page.photometric)
    if kind == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG:
        kind = PHOTOMETRIC.RGB  # as the decoder returns it
    if kind not in _TIFF_COLOURS:
        raise ArgumentError(f"its colours are {kind.name}; save it as grey, RGB or CMYK")
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = (page.colormap.T >> 8).astype(np.uint8)
        pixels = np.concatenate([palette.take(pixels[..., 0], axis=0), pixels[..., 1:]], axis=-1)
    elif page.bitspersample in (2, 4):
        pixels *= 255 // (2**page.bitspersample - 1)
    if kind == PHOTOMETRIC.MINISWHITE:
        grey = pixels[..., 0]
        grey[...] = 1 - grey if grey.dtype.kind == "f" else ~grey
    alpha = page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
    if alpha == EXTRASAMPLE.ASSOCALPHA:
        coverage = pixels[..., -1:] / full_scale(pixels.dtype)
        pixels[..., :-1] = rounded(without_coverage(pixels[..., :-1], coverage), pixels.dtype)
    return Picture(pixels, _TIFF_COLOURS[kind], has_alpha=alpha != EXTRASAMPLE.UNSPECIFIED)


def _usual_colours(pixels: Pixels) -> Colours:
    return Colours.GREY if pixels.shape[-1] < Colours.RGB else Colours.RGB


def _check(shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> None:
    if dtype is not None and (dtype.kind not in "buif" or dtype.itemsize > 8):
        raise ArgumentError(f"it must hold real numbers of up to 64 bits, not {dtype}")
    if not shape or not 0 < math.prod(shape) <= MOST_VALUES:
        raise ArgumentError(
            f"it must be an array of 1 to {MOST_VALUES:,} values, but has shape {shape}"
        )


def _upright(picture: Picture, orientation: int) -> Picture:
    """`orientation` is the tag of that name in TIFF and Exif."""
    pixels, dpi = picture.pixels, picture.dpi
    if orientation in (5, 6, 7, 8):
        pixels, dpi = pixels.swapaxes(-3, -2), dpi and (dpi[1], dpi[0])
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, -3)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, -2)
    return picture._replace(pixels=np.ascontiguousarray(pixels), dpi=dpi)
