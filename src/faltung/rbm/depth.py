"""From grids to depth images, and from those to grids with unknown voxels."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from faltung.errors import ArgumentError
from faltung.rbm import examples
from faltung.rbm.examples import UNKNOWN
from faltung.rbm.geometry import (
    GRID,
    SHAPE_SIDE,
    SIDE,
    UNIT_CUBE,
    Array,
    Camera,
    Placement,
    checked,
)

_MOST_CROSSINGS = 1 << 23  # of a ray and a voxel, at a time
# A voxel is occupied if its centre lies this far behind the surface. The band is one voxel thick.
# Its ends keep clear of 0.5 and -0.5, where the voxels on both sides of a rendered face lie.
_BAND = (-0.25, 0.75)
_RIM = 0.05  # of a voxel: a point so near to a face may belong to either side
_STRAY_SHARE = 0.02


class View:
    """A depth image, (height, width), or a stack of them from one camera.

    Args:
        depth: the distance along the camera's z, in the units of its pose. Infinity means that the
            ray met nothing, and 0 or NaN that there is no measurement, as in a sensor's holes.
        camera: the `Camera` that took it.
        mask: true at the object's pixels. The others only show that the space before them is free.

    Raises:
        ArgumentError: if a depth is negative, or `depth` or `mask` has not the camera's size.

    >>> camera = Camera([[1, 0, 0], [0, 1, 0], [0, 0, 1]], size=(1, 2))
    >>> View([[2.0, 0.0]], camera).points()[1]
    array([[0., 2., 0.]])
    """

    def __init__(self, depth: Any, camera: Camera, mask: Any = None) -> None:
        self.depth, self.camera = examples.real("depth", depth).double(), checked(Camera, camera)
        self.mask = torch.ones(camera.size) if mask is None else examples.real("mask", mask)
        self.mask = self.mask.to(self.depth.device, torch.bool)
        if self.depth.shape[-2:] != camera.size or self.mask.shape != camera.size:
            raise ArgumentError(
                f"depth and mask must have the camera's size, {camera.size}, not "
                f"{tuple(self.depth.shape)} and {tuple(self.mask.shape)}"
            )
        if (self.depth < 0).any():
            raise ArgumentError("depth must not be negative; the camera looks along its +z")

    def points(self) -> tuple[NDArray[np.intp], Array]:
        """For each measured pixel of the object: its image in the stack, and its point."""
        depth = self.depth.reshape(-1, *self.camera.size)
        is_measured = depth.isfinite() & (depth > 0) & self.mask
        image, row, column = is_measured.cpu().numpy().nonzero()
        steps = self.camera.rays()[row, column]
        return image, self.camera.position + steps * depth[is_measured].cpu().numpy()[:, None]


def render(voxels: Any, camera: Camera, placement: Placement = UNIT_CUBE) -> Tensor:
    """The depth images of grids, with infinity where a ray meets no voxel.

    Args:
        voxels: (..., 30, 30, 30). Those over 0.5 are solid cubes.
        camera: where they are seen from.
        placement: where the grid lies in the camera's world.

    Returns:
        float32 distances along the camera's z, (..., height, width), on the device of `voxels`.

    Raises:
        ArgumentError: if `voxels` has another shape, or another argument has the wrong type.

    >>> wall = torch.zeros(30, 30, 30)
    >>> wall[:15] = 1
    >>> render(wall, Camera.orbiting(azimuth=0, elevation=0))[64, 64]
    tensor(2.5000)
    """
    grids = examples.real("voxels", voxels)
    if grids.shape[-3:] != GRID:
        raise ArgumentError(f"voxels must end in the shape {GRID}, not {tuple(grids.shape)}")
    # An empty margin takes the stretches of a ray that lie outside the grid.
    solid = torch.nn.functional.pad(grids.float() > 0.5, (1, 1) * 3).reshape(-1, (SIDE + 2) ** 3)
    on_device = functools.partial(torch.tensor, dtype=torch.float32, device=grids.device)
    origin = on_device(checked(Placement, placement).to_grid(checked(Camera, camera).position))
    rays = on_device(camera.rays().reshape(-1, 3) / placement.voxel_size)
    at_a_time = max(_MOST_CROSSINGS // (3 * SIDE * (len(solid) + 8)), 1)
    depth = rays.new_full((len(solid), len(rays)), torch.inf)
    for part in _near(solid, origin, rays).split(at_a_time):
        depth[:, part] = _first_hits(solid, origin, rays[part])
    return depth.reshape(*grids.shape[:-3], *camera.size)


def _near(solid: Tensor, origin: Tensor, rays: Tensor) -> Tensor:
    """The indices of the rays that meet the box about all solid voxels."""
    cells = solid.any(0).view(SIDE + 2, SIDE + 2, SIDE + 2).nonzero() - 1
    if not len(cells):
        return cells[:, 0]
    corners = torch.stack([cells.amin(0) - _RIM, cells.amax(0) + 1 + _RIM])
    entries, exits = ((corners - origin)[:, None] / rays).aminmax(dim=0)
    return (entries.amax(1) < exits.amin(1)).nonzero()[:, 0]


def _first_hits(solid: Tensor, origin: Tensor, rays: Tensor) -> Tensor:
    """Between two crossings of the grid's planes, a ray stays in one voxel."""
    planes = torch.arange(SIDE + 1, device=rays.device)
    crossings = ((planes - origin[:, None]) / rays[..., None]).nan_to_num(0, 0, 0).clamp(min=0)
    crossings = crossings.flatten(1).sort().values
    entries, exits = crossings[:, :-1], crossings[:, 1:]
    middles = origin + rays[:, None] * (entries + exits)[..., None] / 2
    x, y, z = (middles + 1).clamp(0, SIDE + 1).int().unbind(-1)
    is_hit, first = (solid[:, (x * (SIDE + 2) + y) * (SIDE + 2) + z] & (exits > entries)).max(-1)
    return torch.where(is_hit, entries.gather(1, first.T).T, torch.inf)


def locate(*views: View) -> Placement:
    """The placement in which the points of all views are centred, and span 24 voxels.

    Stray points, far from nearly all the others, are left out.

    Args:
        *views: one `View` of the object or more, with poses in the same world.

    Raises:
        ArgumentError: if an argument is no `View`, or too few of the object's pixels have a depth.

    >>> camera = Camera([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]], size=(1, 2))
    >>> locate(View([[2.0, 2.0]], camera)).centre
    (0.0, 2.0, 0.0)
    """
    points = np.concatenate([view.points()[1] for view in _all_checked(views)])
    if len(points):
        low, high = np.quantile(points, [_STRAY_SHARE, 1 - _STRAY_SHARE], axis=0)
        reach = (high - low).max() / 2
        points = points[((points >= low - reach) & (points <= high + reach)).all(1)]
    if not len(points) or not (length := np.ptp(points, axis=0).max()):
        raise ArgumentError("the views show no object: too few of its pixels have a depth")
    # The outermost points come a quarter of a voxel inside.
    return Placement((points.min(0) + points.max(0)) / 2, float(length) / (SHAPE_SIDE - 0.5))


def observe(*views: View, placement: Placement | None = None) -> Tensor:
    """An int8 grid (..., 30, 30, 30): 0 before the surface, 1 on it, and -1 where it is unknown.

    Args:
        *views: one `View` or more. Where they differ, occupied beats free, and both beat unknown.
        placement: where the grid lies in their world. The default is `locate(*views)`.

    Raises:
        ArgumentError: as `locate` does, and if the views hold stacks of different shapes.

    >>> camera = Camera.orbiting(azimuth=0, elevation=0)
    >>> box = torch.zeros(30, 30, 30)
    >>> box[13:17, 3:27, 3:27] = 1
    >>> observe(View(render(box, camera), camera), placement=Placement())[13:19, 15, 15]
    tensor([-1, -1, -1,  1,  0,  0], dtype=torch.int8)
    """
    placement = locate(*views) if placement is None else checked(Placement, placement)
    return functools.reduce(torch.maximum, (_carve(v, placement) for v in _all_checked(views)))


def _carve(view: View, placement: Placement) -> Tensor:
    camera, centres = view.camera, placement.voxel_centres()
    pixel, depth = camera.project(centres)
    # The depth in which each voxel's ray advances by one layer of voxels.
    layer = placement.voxel_size / np.abs(camera.rays()).max(-1).ravel()[pixel]
    pixels, depths, layers = (
        torch.from_numpy(x).to(view.depth.device) for x in (pixel, depth, layer)
    )

    measured = view.depth.reshape(-1, view.mask.numel())[:, pixels]
    behind = (depths - measured) / layers
    is_seen = (pixels >= 0) & (measured > 0)
    grids = torch.full_like(measured, UNKNOWN, dtype=torch.int8)
    grids[is_seen & (behind <= _BAND[1]) & view.mask.flatten()[pixels]] = 1
    grids[is_seen & (behind <= _BAND[0])] = 0
    grids = grids.reshape(-1, *GRID)

    # A part that is thinner than a voxel may lie between the rays through their centres.
    image, points = view.points()
    cell, within = np.divmod(placement.to_grid(points), 1)
    is_inside = ((cell >= 0) & (cell < SIDE) & (within > _RIM) & (within < 1 - _RIM)).all(1)
    grids[torch.from_numpy(np.c_[image, cell][is_inside]).long().unbind(1)] = 1
    return grids.reshape(*view.depth.shape[:-2], *GRID)


def _all_checked(views: tuple[Any, ...]) -> tuple[View, ...]:
    if not views or not all(isinstance(view, View) for view in views):
        raise ArgumentError("views must be one View(depth, camera) or more, each an argument")
    if len(stacks := {tuple(view.depth.shape[:-2]) for view in views}) > 1:
        raise ArgumentError(f"views must have equal stacks of images, not {sorted(stacks)}")
    return views
