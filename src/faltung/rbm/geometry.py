"""Where a grid and a camera stand in the world. The world's z is up, as a grid's is."""

import dataclasses
import math
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from faltung import options
from faltung.errors import ArgumentError

T = TypeVar("T")
Array = NDArray[np.float64]

SIDE = 30  # of a grid, in voxels
SHAPE_SIDE = 24  # of the shape in it
GRID = (SIDE, SIDE, SIDE)
MOST_PIXELS = 8192  # along a side of an image
_LEVEL = ((1, 0, 0, 0), (0, 0, 1, 0), (0, -1, 0, 0), (0, 0, 0, 1))  # upright, looking along y
_ORBIT_RADIUS = 2.5 * SHAPE_SIDE  # voxels
_ORBIT_PIXELS = 128  # about three for each voxel


def checked(kind: type[T], given: Any) -> T:
    if not isinstance(given, kind):
        name = kind.__name__
        raise ArgumentError(f"{name.lower()} must be a {name}, not {type(given).__name__}")
    return given


def _finite(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    try:
        array = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.shape != shape or not np.isfinite(array).all():
        raise ArgumentError(f"{name} must be finite numbers of shape {shape}, not {given!r}")
    return array


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a grid's centre lies, and how long a voxel is. The grid's axes are the world's.

    By default, a shape of 24 voxels fills the unit cube about the origin.

    Args:
        centre: x, y and z in the world, in the units of the cameras' poses.
        voxel_size: the length of a voxel's edge, in those units.

    Raises:
        ArgumentError: unless `centre` is three finite numbers and `voxel_size` is more than 0.

    >>> Placement(centre=(0, 2, 0), voxel_size=0.5).to_grid(np.array([1, 2, 0]))
    array([17., 15., 15.])
    """

    centre: Any = (0.0, 0.0, 0.0)
    voxel_size: float = 1 / SHAPE_SIDE

    def __post_init__(self) -> None:
        object.__setattr__(self, "centre", tuple(_finite("centre", self.centre, (3,)).tolist()))
        if not options.number("voxel_size", self.voxel_size, least=0):
            raise ArgumentError("voxel_size must be more than 0")

    def to_grid(self, points: Array) -> Array:
        """`points` of the world, (..., 3), in voxels from the grid's corner."""
        return (points - self.centre) / self.voxel_size + SIDE / 2

    def voxel_centres(self) -> Array:
        """The centre of each voxel in the world, (30³, 3)."""
        indices = np.indices(GRID).reshape(3, -1).T
        return (indices + 0.5 - SIDE / 2) * self.voxel_size + self.centre


UNIT_CUBE = Placement()


class Camera:
    """A pinhole camera with OpenCV's axes: x to the right, y down and z ahead.

    Args:
        intrinsics: `[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]`, in pixels.
        size: the image's height and width.
        pose: the 4x4 matrix from the camera to the world. By default the camera stands upright at
            the origin, and looks along y.

    Raises:
        ArgumentError: if a matrix has another form, or a side has more than 8192 pixels.

    >>> Camera([[525, 0, 319.5], [0, 525, 239.5], [0, 0, 1]], (480, 640)).rays().shape
    (480, 640, 3)
    """

    def __init__(self, intrinsics: Any, size: tuple[int, int], pose: Any = None) -> None:
        self.intrinsics = _finite("intrinsics", intrinsics, (3, 3))
        self.size = options.per_axis("size", size, 2, least=1)
        self.pose = _finite("pose", _LEVEL if pose is None else pose, (4, 4))
        (fx, _, _), (shear, fy, _), last_row = self.intrinsics
        if min(fx, fy) <= 0 or shear or last_row.tolist() != [0, 0, 1]:
            raise ArgumentError(
                "intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy, "
                f"not {self.intrinsics.tolist()}"
            )
        if max(self.size) > MOST_PIXELS:
            raise ArgumentError(f"size must be at most {MOST_PIXELS} a side, not {self.size}")
        rotation = self.pose[:3, :3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02)  # of two decimals
        if not is_rotation or np.linalg.det(rotation) < 0 or self.pose[3].tolist() != [0, 0, 0, 1]:
            raise ArgumentError(
                "pose must be a rotation beside a translation, over the row [0, 0, 0, 1], "
                f"not {self.pose.tolist()}"
            )

    @classmethod
    def orbiting(
        cls, azimuth: float, elevation: float = 30, placement: Placement = UNIT_CUBE
    ) -> Self:
        """An upright camera that sees a whole shape, from 2.5 times its length, in 128x128 pixels.

        Args:
            azimuth: degrees from x towards y, from -360 to 360.
            elevation: degrees above the horizon, from -90 to 90.
            placement: where the shape's grid lies.

        Raises:
            ArgumentError: if an angle is out of range, or `placement` is no `Placement`.

        >>> Camera.orbiting(azimuth=90, elevation=0).position.round(3)
        array([0. , 2.5, 0. ])
        """
        turn = math.radians(options.number("azimuth", azimuth, least=-360, most=360))
        tilt = math.radians(options.number("elevation", elevation, least=-90, most=90))
        level = math.cos(tilt)
        outward = np.array([level * math.cos(turn), level * math.sin(turn), math.sin(tilt)])
        right = np.array([-math.sin(turn), math.cos(turn), 0])
        position = (
            outward * _ORBIT_RADIUS * checked(Placement, placement).voxel_size + placement.centre
        )
        pose = np.eye(4)
        pose[:3] = np.transpose([right, np.cross(right, outward), -outward, position])
        # The image just holds the ball about the shape's cube.
        half_angle = math.asin(SHAPE_SIDE * math.sqrt(3) / 2 / _ORBIT_RADIUS)
        focal, middle = _ORBIT_PIXELS / 2 / math.tan(half_angle), (_ORBIT_PIXELS - 1) / 2
        intrinsics = [[focal, 0, middle], [0, focal, middle], [0, 0, 1]]
        return cls(intrinsics, (_ORBIT_PIXELS, _ORBIT_PIXELS), pose)

    @property
    def position(self) -> Array:
        """The camera's x, y and z in the world."""
        return self.pose[:3, 3]

    def rays(self) -> Array:
        """The step in the world for each unit of a pixel's depth, (height, width, 3)."""
        rows, columns = np.indices(self.size)
        pixels = np.stack([columns, rows, np.ones(self.size)], -1)
        return pixels @ (self.pose[:3, :3] @ np.linalg.inv(self.intrinsics)).T

    @np.errstate(all="ignore")  # for points in the camera's own plane
    def project(self, points: Array) -> tuple[NDArray[np.intp], Array]:
        """Each point's pixel, as an index into the flat image or -1 outside it, and its depth.

        `points` are in the world, (n, 3). Both results are (n,).

        >>> Camera(np.eye(3), size=(1, 2)).project(np.array([[2.0, 2.0, 0.0]]))
        (array([1]), array([2.]))
        """
        local = np.linalg.solve(self.pose[:3, :3], (points - self.position).T)
        x, y, depth = self.intrinsics @ local
        row, column, (height, width) = np.round(y / depth), np.round(x / depth), self.size
        is_seen = (depth > 0) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        return np.where(is_seen, row * width + column, -1).astype(np.intp), depth

    def __repr__(self) -> str:
        return f"Camera({self.intrinsics.tolist()}, {self.size}, {self.pose.tolist()})"
