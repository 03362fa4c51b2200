"""Writing a picture. A format that would lose depth, channels or pages is refused."""

import io
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from faltung.errors import ArgumentError
from faltung.pictures import tiff
from faltung.pictures.picture import Colours, Format, Picture
from faltung.runtime import files

_JPEG_QUALITY = 95
_LONGEST_JPEG_SIDE = 65_500
_PNG_HEADER_BYTES = 33  # the signature and IHDR
_MOST_DPI = 2**16 - 1  # in a JPEG


def check(path: Path, picture: Picture) -> None:
    format = Format.of(path)
    if not _holds(format, picture):
        others = [other.value[0] for other in Format if _holds(other, picture)]
        raise ArgumentError(
            f"{path}: {format.name} cannot hold {picture}; name it {' or '.join(others)}"
        )


def _holds(format: Format, picture: Picture) -> bool:
    sizes, dtype = picture.pixels.shape[:-1], picture.pixels.dtype
    is_plain = len(sizes) == 2 and dtype in (np.uint8, np.uint16)
    extra_channels = picture.channels - picture.colours
    match format:
        case Format.PNG:
            is_known = extra_channels == picture.has_alpha
            return is_plain and is_known and picture.colours != Colours.CMYK
        case Format.JPEG:
            is_small = max(sizes) <= _LONGEST_JPEG_SIDE
            return is_plain and is_small and dtype == np.uint8 and not extra_channels
        case Format.PGM:
            return is_plain and picture.channels == 1
        case Format.TIFF:
            return len(sizes) >= 2
        case Format.NPY:
            return True


def write(path: Path, picture: Picture) -> None:
    check(path, picture)
    try:
        content = _encoded(Format.of(path), picture)
    except ValueError as error:  # such as more Exif than a JPEG holds
        raise ArgumentError(f"{path} cannot be written: {error}") from error
    files.write_atomically(path, content)


def _encoded(format: Format, picture: Picture) -> bytes:
    file = io.BytesIO()
    match format:
        case Format.PNG:
            file.write(_png(picture))
        case Format.JPEG:
            mode = "CMYK" if picture.colours == Colours.CMYK else None
            options = {"quality": _JPEG_QUALITY, "subsampling": "4:4:4", **_notes(picture)}
            Image.fromarray(picture.array, mode).save(file, "JPEG", **options)
        case Format.PGM:
            Image.fromarray(picture.array).save(file, "PPM")
        case Format.TIFF:
            tiff.write(file, picture)
        case Format.NPY:
            np.save(file, picture.array, allow_pickle=False)
    return file.getvalue()


def _notes(picture: Picture) -> dict[str, Any]:
    has_dpi = not picture.imagej and max(picture.dpi or [0]) <= _MOST_DPI
    notes = {"icc_profile": picture.profile, "dpi": has_dpi and picture.dpi, "exif": picture.exif}
    return {name: value for name, value in notes.items() if value}


def _png(picture: Picture) -> bytes:
    """Pillow cannot write 16-bit colour, and imagecodecs writes no notes, so each does a part."""
    blank = io.BytesIO()
    Image.new("L", (1, 1)).save(blank, "PNG", **_notes(picture))
    notes = blank.getvalue()[_PNG_HEADER_BYTES : blank.getvalue().rindex(b"IDAT") - 4]
    content = bytes(imagecodecs.png_encode(np.ascontiguousarray(picture.array)))
    return content[:_PNG_HEADER_BYTES] + notes + content[_PNG_HEADER_BYTES:]
