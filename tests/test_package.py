"""The package as a whole: which way its imports point, and what a wheel of it holds."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "faltung"
FILES = [path for path in SOURCE.rglob("*.*") if "__pycache__" not in path.parts]
# From the top down. A part imports only from lower levels.
LEVELS = (
    {"__main__"},
    {"cli"},
    {"bench", "verify"},
    {"__init__"},
    {"pictures", "profiling", "shapes"},
    {"compat", "distributed", "graph", "nn", "rbm", "signal"},
    {"binary", "ndimage"},
    {"conv", "norm"},
    {"casts", "channel_norm"},
    {"fusion", "options", "pooling", "spectral"},
    {"runtime"},
    {"errors"},
)
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
FAMILIES = {"binary", "conv", "ndimage", "norm"}
OUTSIDERS = FAMILIES | LEVELS[4] | LEVELS[5]


def imports():
    """Each file, its part, and the dotted name after `faltung` of all that it takes from others."""
    for path in (path for path in FILES if path.suffix == ".py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *name in ((prefix + alias.name).split(".") for alias in node.names):
                    if package == "faltung" and name[:1] != [part]:
                        yield path, part, name or ["__init__"]


def test_imports_point_downward():
    found = list(imports())
    assert len(found) > 100
    assert [(path, name) for path, part, name in found if LEVEL_OF[name[0]] <= LEVEL_OF[part]] == []


def test_families_are_used_only_through_what_they_export():
    for path, part, (other, *inner) in imports():
        if part in OUTSIDERS and other in FAMILIES and inner:
            assert inner[0] in __import__(f"faltung.{other}", fromlist=["_"]).__all__, (path, inner)


@pytest.mark.parametrize("scheme", ["", pytest.param("git+file://", marks=pytest.mark.slow)])
def test_a_wheel_is_whole_and_runs_the_readmes_example(tmp_path, scheme):
    clone, installed = tmp_path / "clone", tmp_path / "installed"
    shutil.copytree(SOURCE, clone / "src" / "faltung")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init -q", "add .", "commit -qm all") if scheme else ():
        subprocess.run([*git, *command.split()], check=True)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "-t", installed, f"{scheme}{clone}"],
        check=True,
    )
    assert [p for p in FILES if not (installed / p.relative_to(SOURCE.parent)).exists()] == []
    assert (installed / "bin" / "faltung").exists()

    example = (ROOT / "README.md").read_text().split("```python")[1].split("```")[0]
    output = subprocess.check_output(
        [sys.executable, "-c", f"{example}print(faltung.__file__)"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installed)},
        text=True,
    )
    assert "forward: depthwise" in output
    assert str(installed) in output
