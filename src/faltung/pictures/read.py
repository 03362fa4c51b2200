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
from faltung.pictures import tiff
from faltung.pictures.picture import Colours, Format, Picture, Pixels, check_size, upright

_MOST_ARRAY_CHANNELS = 4
_PNG_DEPTH_OFFSET = 24
Image.MAX_IMAGE_PIXELS = None  # It would refuse a phone's 200 megapixels. check_size has the limit.


def read(path: Path) -> Picture:
    reader = {Format.NPY: _array, Format.TIFF: tiff.read}.get(Format.of(path), _photograph)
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
        check_size((image.height, image.width, len(image.getbands())))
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
    return upright(picture, orientation)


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
    check_size(shape, dtype)
    pixels = np.load(path, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
    has_channels = len(shape) >= 3 and shape[-1] <= _MOST_ARRAY_CHANNELS
    pixels = pixels if has_channels else pixels[..., None]
    return Picture(pixels, _usual_colours(pixels), dims=pixels.ndim - 1)


def _usual_colours(pixels: Pixels) -> Colours:
    return Colours.GREY if pixels.shape[-1] < Colours.RGB else Colours.RGB
