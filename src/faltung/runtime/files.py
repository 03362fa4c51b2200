"""Writing files."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from faltung.errors import ArgumentError


def check_writable(name: str, path: Path) -> None:
    """Refuse, before any work, a path that `write_atomically` could not or should not replace."""
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise ArgumentError(f"{name} must name a file in a folder that exists, not {path}")


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the place for a new file or folder, which takes that of `path` once it is whole.

    Readers never see a part of it, and a failure leaves the old one.
    """
    path = path.resolve()  # A link stays a link.
    temporary = tempfile.TemporaryDirectory(dir=path.parent)
    try:
        with temporary as folder:
            draft = Path(folder, "new")
            yield draft
            _replace(path, draft, Path(folder, "old"))
    finally:  # A signal may have cut short the removal of a large, old folder.
        temporary.cleanup()


def _replace(path: Path, draft: Path, old: Path) -> None:
    if path.exists():
        shutil.copymode(path, draft)
    try:
        if path.is_dir() and draft.is_dir():
            path.rename(old)
        draft.replace(path)
    finally:  # A signal may come between the two.
        if old.exists() and not path.exists():
            old.rename(path)
