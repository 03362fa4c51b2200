"""The inputs of `faltung shapes`: meshes, grids, depth images and folders, read as grids."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from faltung.errors import ArgumentError
from faltung.rbm import depth
from faltung.rbm.examples import UNKNOWN
from faltung.rbm.geometry import UNIT_CUBE, Placement
from faltung.shapes import folders, grids, views
from faltung.shapes.volumes import Grids


class Reader(NamedTuple):
    """The options that say how files are read."""

    rotations: int
    up: str | None
    key: str | None
    camera: tuple[float, float, float, float] | None = None
    missing: str = "unknown"

    def whole(self, path: Path) -> Grids:
        return not_empty(path, grids.read(path, self.rotations, self.up, key=self.key))

    def partial(self, path: Path) -> tuple[Grids, Placement]:
        if path.suffix.lower() == ".json":
            seen = views.read_views(path, self.up or "z")
        elif path.suffix.lower() != ".png":
            read = grids.read(path, self.rotations, self.up, may_be_unknown=True, key=self.key)
            return read, UNIT_CUBE
        elif self.camera is None:
            raise ArgumentError(f"{path} needs --camera FX FY CX CY, or a .json file of views")
        else:
            fx, fy, cx, cy = self.camera
            intrinsics = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
            seen = [views.read_depth(path, intrinsics, missing=self.missing)]
        try:
            placement = depth.locate(*seen)
        except ArgumentError as error:
            raise ArgumentError(f"{path}: {error}") from None
        return depth.observe(*seen, placement=placement).numpy()[None, None], placement


def not_empty(path: Path, shapes: Grids) -> Grids:
    """A network names a class even for nothing, and is sure of it."""
    if shapes.max() < 1:
        hint = f"; int8 turns 255 into {UNKNOWN}" * bool(shapes.min() == UNKNOWN)
        raise ArgumentError(f"{path} shows no object, as no voxel is set{hint}")
    return shapes


def files_under(paths: Sequence[Path]) -> list[Path]:
    found = [each for p in paths for each in (folders.shapes_under(p) if p.is_dir() else [p])]
    if not found:
        raise ArgumentError(f"{paths[0]} holds no file that ends in {', '.join(grids.ENDINGS)}")
    return found
