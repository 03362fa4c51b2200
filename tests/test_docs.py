"""The manual's reference is complete."""

import importlib
import inspect
import re
from pathlib import Path

import faltung

DOCS = Path(__file__).parent.parent / "docs"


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
