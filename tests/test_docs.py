"""The manual's reference is complete, and its shell examples run. Python examples are doctests."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import faltung

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
LESSONS = [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]


def public(module):
    """Each public name below `module`, with its value."""
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    listed = []
    for path in re.findall(r"^::: (\S+)$", text, re.MULTILINE):
        module, name = path.rsplit(".", 1)
        value = getattr(importlib.import_module(module), name)
        listed += dict(public(value)).values() if inspect.ismodule(value) else [value]
    assert [name for name, value in public(faltung) if value not in listed] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", LESSONS, ids=lambda page: page.stem)
def test_shell_examples_run(page, tmp_path):
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    assert script
    if "[models]" in script:
        pytest.importorskip("monai")
        pytest.importorskip("transformers")
    script = re.sub(r"^pip install .*", "", script, flags=re.MULTILINE)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    subprocess.run(["bash", "-euxc", script], cwd=tmp_path, env=environment, check=True)
