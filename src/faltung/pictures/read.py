"""Reading a picture at its full depth, and turning it the way a viewer would show it."""

import contextlib
import logging.handlers
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from faltung.errors import ArgumentError
from faltung.pictures import tiff, volumes
from faltung.pictures.picture import (
    Colours,
    Format,
    Picture,
    Pixels,
    check_size,
    of_array,
    upright,
    usual_colours,
    with_dims,
)

_PNG_DEPTH_OFFSET = 24
Image.MAX_IMAGE_PIXELS = None  # It would refuse a phone's 200 megapixels. check_size has the limit.


def read(path: Path, dims: int | None = None) -> Picture:
    """`dims` is how many axes to filter."""
    format = Format.of(path)
    with naming_errors(path), _raising_what_is_logged():
        if format == Format.NPY:
            picture = _array(path, dims)
        else:
            picture = tiff.read(path) if format == Format.TIFF else _photograph(path)
            picture = with_dims(picture, dims)
    return picture._replace(pixels=native(picture.pixels))


def native(pixels: Pixels) -> Pixels:
    """In this machine's byte order, and with truth as white."""
    if pixels.dtype == np.bool_:
        return pixels * np.uint8(255)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


@contextlib.contextmanager
def _raising_what_is_logged() -> Iterator[None]:
    """Tifffile only logs lost pages, and returns the rest."""
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.root.addHandler(log)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(log)
    if errors := [record for record in log.buffer if record.levelno >= logging.ERROR]:
        raise ValueError(errors[0].getMessage())


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Decoders raise errors of many types."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from error
    except (PermissionError, MemoryError, ModuleNotFoundError):
        raise
    except UnidentifiedImageError as error:
        raise ArgumentError(f"{path} is truncated, or is no PNG, JPEG or PGM image") from error
    except Exception as error:
        raise ArgumentError(f"{path} is truncated or damaged: {error}") from error


def _photograph(path: Path) -> Picture:
    with Image.open(path, formats=("PNG", "JPEG", "PPM")) as image:
        check_size((image.height, image.width, len(image.getbands())))
        if image.format == "PNG" and getattr(image, "is_animated", False):
            raise ArgumentError("an animated PNG cannot be filtered; save its frames as a folder")
        if image.format == "PPM" and image.mode == "RGB":
            raise ArgumentError("this is a colour PPM, not a PGM; save it as PNG or TIFF")
        pixels, exif = np.atleast_3d(_decoded(image, path)), image.getexif()
        orientation = exif.pop(ExifTags.Base.Orientation, 1)
        colours = Colours.CMYK if image.mode == "CMYK" else usual_colours(pixels)
        picture = Picture(
            pixels,
            colours,
            has_alpha=pixels.shape[-1] > colours,
            profile=image.info.get("icc_profile"),
            dpi=image.info.get("dpi"),
            exif=exif.tobytes() if exif else None,
        )
    return upright(picture, orientation)


def _decoded(image: Image.Image, path: Path) -> Pixels:
    if image.format == "PNG" and (content := path.read_bytes())[_PNG_DEPTH_OFFSET] == 16:
        return imagecodecs.png_decode(content)  # Pillow would keep 8 bits of each colour.
    if image.has_transparency_data:
        return np.asarray(image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA"))
    if image.mode == "I":
        return np.asarray(image).astype(np.uint16)
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def _array(path: Path, dims: int | None) -> Picture:
    shape, _, dtype, _ = volumes.npy_header(path)
    check_size(shape, dtype)
    return of_array(np.load(path, allow_pickle=False), dims)
