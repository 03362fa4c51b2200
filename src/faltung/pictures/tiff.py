"""TIFF files, of one page or many."""

import io
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage

from faltung.errors import ArgumentError
from faltung.pictures.picture import (
    Colours,
    Picture,
    Pixels,
    check_size,
    full_scale,
    rounded,
    upright,
    without_coverage,
)

_KINDS = {
    Colours.GREY: PHOTOMETRIC.MINISBLACK,
    Colours.RGB: PHOTOMETRIC.RGB,
    Colours.CMYK: PHOTOMETRIC.SEPARATED,
}
_COLOURS = {
    **{kind: colours for colours, kind in _KINDS.items()},
    PHOTOMETRIC.MINISWHITE: Colours.GREY,
    PHOTOMETRIC.PALETTE: Colours.RGB,
}
_LARGEST_RATIONAL = 2**32 - 1


def read(path: Path) -> Picture:
    with TiffFile(path) as file:
        pixels, page = _stack(file)
        picture = _coloured(pixels, page)._replace(
            profile=page.iccprofile,
            is_planar=page.shaped[0] > 1,
            imagej=page.description if page.is_imagej else None,
        )
        if page.is_imagej:
            picture = picture._replace(dpi=page.get_resolution())
        elif "XResolution" in page.tags and page.resolutionunit != RESUNIT.NONE:
            picture = picture._replace(dpi=page.get_resolution(RESUNIT.INCH))
        return upright(picture, page.tags.valueof("Orientation", 1))


def _stack(file: TiffFile) -> tuple[Pixels, TiffPage]:
    """The pixels of all pages, with palettes looked up, and the page that describes them."""
    series = [one for one in file.series if not one.keyframe.is_reduced] or file.series
    if not series:
        raise ValueError("it has no pages")
    first, page = series[0], series[0].keyframe
    if len({(one.shape, one.dtype, one.keyframe.photometric) for one in series}) > 1:
        raise ArgumentError("its pages differ in size or kind; save each as a file")
    check_size((len(series), *first.shape), first.dtype)
    pages = [each for one in series for each in one.pages if each is not None]
    for each in pages:  # The JPEG decoder would fill in what is missing.
        if max(map(int.__add__, each.dataoffsets, each.databytecounts)) > file.filehandle.size:
            raise ValueError("its pixels go on past its end")

    # A series may have any shape that a program gave it. Only a page knows rows and columns.
    planes, _, rows, cols, samples = page.shaped
    pixels = np.stack([one.asarray() for one in series]).reshape(-1, *page.shaped)
    pixels = np.moveaxis(pixels, 1, -1).reshape(-1, rows, cols, planes * samples)
    if page.photometric == PHOTOMETRIC.PALETTE:
        palettes = np.stack([each.aspage().colormap.T for each in pages])  # type: ignore[union-attr]
        numbers = np.arange(len(pixels))[:, None, None] % len(pages)
        colours = (palettes >> 8).astype(np.uint8)[numbers, pixels[..., 0].astype(int)]
        pixels = np.concatenate([colours, pixels[..., 1:]], axis=-1)
    stack = first.shape[: -len(page.shape)]
    if np.prod(stack) != len(pixels):
        stack = (len(pixels),) if len(pixels) > 1 else ()
    return pixels.reshape(*stack, *pixels.shape[1:]), page


def _coloured(pixels: Pixels, page: TiffPage) -> Picture:
    kind = PHOTOMETRIC(page.photometric)
    if kind == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
        kind = PHOTOMETRIC.RGB  # as the decoder returns it
    if kind not in _COLOURS:
        raise ArgumentError(f"its colours are {kind.name}; save it as grey, RGB or CMYK")
    if kind != PHOTOMETRIC.PALETTE and page.bitspersample in (2, 4):
        pixels *= 255 // (2**page.bitspersample - 1)
    if kind == PHOTOMETRIC.MINISWHITE:
        grey = pixels[..., 0]
        grey[...] = 1 - grey if grey.dtype.kind == "f" else ~grey
    if not page.extrasamples:  # OpenCV does not say that its fourth channel is alpha.
        return Picture(pixels, _COLOURS[kind], kind == PHOTOMETRIC.RGB and pixels.shape[-1] == 4)
    if page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
        coverage = pixels[..., -1:] / full_scale(pixels.dtype)
        pixels[..., :-1] = rounded(without_coverage(pixels[..., :-1], coverage), pixels.dtype)
    return Picture(pixels, _COLOURS[kind], page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED)


def write(file: io.BytesIO, picture: Picture) -> None:
    unknown = picture.channels - picture.colours - picture.has_alpha
    order = "separate" if picture.is_planar else "contig"
    tifffile.imwrite(
        file,
        np.moveaxis(picture.pixels, -1, -3) if picture.is_planar else picture.array,
        photometric=_KINDS[picture.colours],
        planarconfig=order if picture.channels > 1 else None,
        extrasamples=["unspecified"] * unknown + ["unassalpha"] * picture.has_alpha,
        iccprofile=picture.profile,
        resolution=picture.dpi if max(picture.dpi or [0]) <= _LARGEST_RATIONAL else None,
        resolutionunit=RESUNIT.NONE if picture.imagej else None,
        description=picture.imagej,
        metadata=None if picture.imagej else {},
    )
