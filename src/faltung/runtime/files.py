"""Writing files."""

import shutil
import tempfile
from pathlib import Path

from faltung.errors import ArgumentError


def check_writable(name: str, path: Path) -> None:
    """Refuse, before any work, a path that `write_atomically` could not or should not replace."""
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise ArgumentError(f"{name} must name a file in a folder that exists, not {path}")


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, and a failure leaves the old one."""
    path = path.resolve()  # A link stays a link.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
