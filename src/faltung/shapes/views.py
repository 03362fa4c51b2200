"""Depth images as 16-bit PNG files, and the JSON file that gives their cameras."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from faltung import options
from faltung.errors import ArgumentError, ArgumentTypeError, one_of
from faltung.rbm.depth import View
from faltung.rbm.geometry import MOST_PIXELS, Camera
from faltung.runtime import files
from faltung.runtime.tensor_files import PathLike

_SATURATED = 65535
_MOST_JSON_BYTES = 1 << 24
_MOST_DEGREES = 85  # between a pinhole camera's axis and its outermost ray
_DEPTH_SCALE = 1000  # millimetres
_KEYS = ("depth", "intrinsics", "pose", "mask", "depth_scale", "missing")


def read_depth(
    path: PathLike,
    intrinsics: Any,
    pose: Any = None,
    *,
    mask: PathLike | None = None,
    depth_scale: float = _DEPTH_SCALE,
    missing: str = "unknown",
) -> View:
    """A 16-bit PNG image as a view.

    Args:
        path: an image with one channel, of distances along the camera's z.
        intrinsics: `[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]`, in this image's pixels.
        pose: the 4x4 matrix from the camera to the world, as in `Camera`.
        mask: the file of an image that is black or transparent outside the object. An image that
            also shows a floor or a wall needs one.
        depth_scale: the pixel value of one unit of length. The default reads millimetres as metres.
        missing: what 0, 65535 and a transparent value mean: "unknown", as a sensor's holes, or
            "empty", as the background of a rendering.

    Raises:
        ArgumentError: for a file that is absent, damaged or over 8192 pixels a side; a depth image
            with 8 bits, colours or an alpha channel; a mask of another size, in JPEG or without a
            background; and matrices that are not a camera's.

    >>> import pathlib, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(folder.name, "depth.png")
    >>> Image.fromarray(np.array([[1500, 0]], np.uint16)).save(path)
    >>> read_depth(path, [[525, 0, 0.5], [0, 525, 0], [0, 0, 1]], missing="empty").depth.tolist()
    [[1.5, inf]]
    >>> folder.cleanup()
    """
    if not options.number("depth_scale", depth_scale, least=0):
        raise ArgumentError("depth_scale must be more than 0")
    is_empty = one_of("missing", missing, ("unknown", "empty")) == "empty"
    image = _open("path", path)
    if not image.mode.startswith("I"):
        raise ArgumentError(
            f"{path} must have one channel of 16 bits, not the mode {image.mode}; save the "
            "distances themselves as uint16, without colours or alpha"
        )
    values = np.asarray(image)
    is_missing = np.isin(values, (0, _SATURATED, image.info.get("transparency", 0)))
    depth = np.where(is_missing, np.inf if is_empty else 0, values / depth_scale)
    camera = Camera(intrinsics, values.shape, pose)
    _check_field_of_view(path, camera)
    return View(depth, camera, None if mask is None else _mask(mask, image.size))


def _open(name: str, path: PathLike) -> Image.Image:
    path = existing_file(name, path)
    try:
        with Image.open(path) as image:
            if max(image.size) > MOST_PIXELS:
                raise ArgumentError(f"{path} has more than {MOST_PIXELS} pixels a side, the limit")
            image.load()
            return image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"{path} cannot be read as an image: {error}") from None


def existing_file(name: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must name a file, not be a {type(path).__name__}")
    if not Path(path).is_file():
        raise ArgumentError(f"there is no file {path}")
    return Path(path)


def _check_field_of_view(path: PathLike, camera: Camera) -> None:
    """Focal lengths in millimetres or in widths of the image would give a nearly flat fan."""
    halves = np.divide(camera.size[::-1], 2)
    if np.degrees(np.arctan2(halves, camera.intrinsics.diagonal()[:2])).max() > _MOST_DEGREES:
        raise ArgumentError(
            f"{path} would span more than {2 * _MOST_DEGREES}° with the intrinsics "
            f"{camera.intrinsics.tolist()}; give them in pixels"
        )


def _mask(path: PathLike, size: tuple[int, int]) -> NDArray[np.bool_]:
    image = _open("mask", path)
    if image.size != size:
        raise ArgumentError(
            f"{path} must have the camera's size, {size[::-1]}, not {image.size[::-1]}"
        )
    if image.format == "JPEG":
        raise ArgumentError(f"{path} is JPEG, which blurs a mask's edge; export the mask as PNG")
    pixels = np.asarray(image.convert("RGBA"))
    is_opaque = pixels[..., 3] > 0
    is_object = pixels[..., :3].any(-1) & is_opaque
    if is_object.all() and (pixels != pixels[0, 0]).any():
        raise ArgumentError(f"{path} must be black or transparent outside the object")
    is_silhouette = not is_object.any() and not is_opaque.all()  # black on transparent
    return is_opaque if is_silhouette else is_object


def read_views(path: PathLike, up: str = "z") -> list[View]:
    """The views of one object that a JSON file lists.

    Args:
        path: a file with the list `views`. Each entry has the file `depth`, relative to `path`, and
            the other arguments of `read_depth`. Those may stand beside the list instead, for all
            views. Where there are several, each needs a `pose`.
        up: the vertical axis of the poses' world. They are turned so that it becomes z.

    Raises:
        ArgumentError: for a file that is absent, no JSON or over 16 MiB; a key that is unknown or
            lacking; and all that `read_depth` refuses. The message gives the view's number.

    >>> import pathlib, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(folder.name, "views.json")
    >>> Image.fromarray(np.array([[1500, 0]], np.uint16)).save(path.with_name("1.png"))
    >>> entry = {"depth": "1.png", "intrinsics": [[525, 0, 0.5], [0, 525, 0], [0, 0, 1]]}
    >>> _ = path.write_text(json.dumps({"depth_scale": 5000, "views": [entry]}))
    >>> [view.depth.tolist() for view in read_views(path)]
    [[[0.3, 0.0]]]
    >>> folder.cleanup()
    """
    path, turns = existing_file("path", path), turns_to_z(up)
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ArgumentError(f"{path} is larger than {_MOST_JSON_BYTES >> 20} MiB, the limit")
    try:
        shared = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} cannot be read as JSON: {error}") from None
    entries = shared.pop("views", None) if isinstance(shared, dict) else None
    if not isinstance(entries, list) or {type(entry) for entry in entries} != {dict}:
        raise ArgumentError(f'{path} must be like {{"views": [{{"depth": "1.png", ...}}]}}')
    views = []
    for number, entry in enumerate(entries, start=1):
        try:
            views.append(_view(path.parent, shared | entry, turns, len(entries) > 1))
        except ArgumentError as error:
            raise ArgumentError(f"{path} has a fault in view {number}: {error}") from None
    return views


def _view(folder: Path, entry: dict[str, Any], turns: int, needs_pose: bool) -> View:
    for key in entry:
        one_of("a key", key, _KEYS)
    for key in ("depth", "intrinsics", *["pose"] * needs_pose):
        if entry.get(key) is None:
            raise ArgumentError(f"{key} must be given")
    for key in ("depth", "mask"):
        if entry.get(key) is not None:
            entry[key] = folder / str(entry[key]).replace("\\", "/")
    view = read_depth(entry.pop("depth"), **entry)
    if entry.get("pose") is not None:
        view.camera.pose[:3] = np.roll(view.camera.pose[:3], turns, 0)
    return view


def turns_to_z(up: str) -> int:
    """How far to roll the axes. A cyclic change mirrors nothing."""
    return 2 - "xyz".index(one_of("up", up, ("x", "y", "z")))


def write_renderings(path: Path, views: Sequence[View]) -> None:
    """A JSON file for `read_views`, and beside it the images, which have no holes."""
    if path.suffix.lower() != ".json":
        raise ArgumentError(f"OUT must end in .json, not {path}")
    images = [path.with_name(f"{path.name}.{number}.png") for number in range(1, len(views) + 1)]
    for each in (path, *images):
        files.check_writable("OUT", each)
    entries = []
    for image, view in zip(images, views, strict=True):
        values = (view.depth.nan_to_num(posinf=0) * _DEPTH_SCALE).round().numpy(force=True)
        Image.fromarray(values.astype(np.uint16)).save(content := io.BytesIO(), "PNG")
        files.write_atomically(image, content.getvalue())
        matrices = {name: getattr(view.camera, name).tolist() for name in ("intrinsics", "pose")}
        entries.append({"depth": image.name, **matrices})
    document = {"depth_scale": _DEPTH_SCALE, "missing": "empty", "views": entries}
    files.write_atomically(path, json.dumps(document).encode())
