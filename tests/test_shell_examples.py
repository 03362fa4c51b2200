"""The `sh` blocks of the README and the manual work as written. Python examples are doctests."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import trimesh
import typer
from PIL import Image

from faltung import cli, rbm

ROOT = Path(__file__).parent.parent
# These are parsed, but not run.
TOO_LONG = (
    "make demo",
    "make test",
    "faltung bench",
    "faltung bench models --json models.json",
    "faltung bench models --case 'infer:*' --route torch.compile --route freeze --time-limit 300",
    "faltung profile torchvision/convnext_tiny --shape 32x3x224x224 --backward --dtype bfloat16"
    " --channels-last",
    "faltung shapes train ModelNet10 net.safetensors",
)


def shell_lines(page):
    """Without their comments."""
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r" +# .*", "", line) for block in blocks for line in block.splitlines()]


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if shell_lines(page)
]
LINES = sorted({line for page in PAGES for line in shell_lines(page)})


def starting_with(start):
    return [line for line in LINES if line.startswith(start)]


@pytest.mark.parametrize("line", starting_with("faltung "))
def test_the_command_takes_these_options(line):
    command, (name, *words) = typer.main.get_command(cli.app), shlex.split(line)
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    command.make_context(name, words)


@pytest.mark.parametrize("line", starting_with("make "))
def test_make_has_this_target(line):
    subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, check=True)


def test_pip_is_given_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = re.findall(r"(?<=[\[,])\w+", "\n".join(starting_with("pip install ")))
    assert set(named) <= set(project["optional-dependencies"])


def test_the_lines_that_are_too_long_are_still_in_the_manual():
    assert set(TOO_LONG) <= set(LINES)


def write_images():
    volume = np.random.default_rng(0).integers(0, 256, (5, 2, 24, 32), np.uint8)
    stack, slice = volume[:, 0], volume[0, 0]
    Path("scans").mkdir()
    for name in ("photo.jpg", "scans/1.png", "scans/2.tif"):
        Image.fromarray(slice).convert("RGB").save(name)
    spacing = {"PhysicalSizeZ": 0.5, "PhysicalSizeY": 0.125, "PhysicalSizeX": 0.125}
    tifffile.imwrite("cells.ome.tif", volume, metadata={"axes": "ZCYX", **spacing})
    for name, axes in (("cells.tif", "ZCYX"), ("movie.tif", "TCYX")):
        tifffile.imwrite(name, volume, imagej=True, metadata={"axes": axes})
    tifffile.imwrite("stack.tif", stack, metadata={"axes": "ZYX"})
    tifffile.imwrite("pages.tif", stack, metadata=None)
    pixels_of_30 = (33550, "d", 3, (30, 30, 0))
    in_metres = (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3076, 0, 1, 9001))
    tifffile.imwrite("terrain.tif", slice, extratags=[pixels_of_30, in_metres])
    nibabel.Nifti1Image(stack, np.eye(4)).to_filename("brain.nii.gz")
    cli.app(["filter", "cells.ome.tif", "cells.ome.zarr", "--box", "1"], standalone_mode=False)


def write_shapes():
    for name in ("chair.obj", "chair.off", "scans/1.ply", "ModelNet10/chair/train/1.off"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box((2, 2, 3)).export(name)
    millimetres = np.zeros((480, 640), np.uint16)
    millimetres[160:320, 260:380] = 2000
    Image.fromarray(millimetres).save("depth.png")
    rbm.shapenets(2, class_names=["chair", "table"], width=0.02).save("net.safetensors")


def write_package():
    Path("my_package").mkdir()
    source = "import torch\ndef build(): return torch.nn.Conv3d(1, 2, 3)\n"
    Path("my_package/models.py").write_text(source)


# What a page takes its reader to have. The tutorial and the guides start from nothing.
INPUTS = {
    "README": write_images,
    "image-files": write_images,
    "models": write_package,
    "rbm": write_shapes,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs(page, tmp_path, monkeypatch):
    lines = shell_lines(page)
    if any("[models]" in line for line in lines):
        pytest.importorskip("monai")
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    monkeypatch.setenv(
        "PET_LOCAL_ADDR", "127.0.0.1"
    )  # for torchrun; the host's name may not resolve
    Path("examples").symlink_to(ROOT / "examples")
    if page.stem in INPUTS:
        INPUTS[page.stem]()
    script = [line for line in lines if line not in TOO_LONG and not line.startswith("pip ")]
    subprocess.run(["bash", "-euxc", "\n".join(script)], check=True)
