"""File operations that stay correct on NFS: no locks, only renames and links."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _draft(path: Path, data: bytes) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def replace(path: Path, data: bytes) -> None:
    """Write `path` so that a reader sees the old content or the new, never a part."""
    with _draft(path, data) as draft:
        draft.replace(path)


def create(path: Path, data: bytes) -> bool:
    """Write `path` unless it exists. Of many callers on many hosts, exactly one gets True."""
    with _draft(path, data) as draft:
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            # NFS reports a link that worked as failed when its reply was lost.
            return draft.stat().st_nlink == 2
        return True


def read_text(path: Path) -> str | None:
    """The stripped text of a small file, or None if it is missing, unreadable or empty."""
    try:
        return path.read_bytes().decode(errors="replace").strip() or None
    except OSError:
        return None


def names(folder: Path) -> list[str]:
    """The entries of a folder, drafts left out. A folder that cannot be read has none."""
    try:
        return [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError:
        return []


def tail(path: Path, lines: int = 15) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
