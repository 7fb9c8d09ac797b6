"""Reading where an error means that the thing is absent, as in /sys and /proc.

Not for a run's folder: an error from a shared file system means unknown.
"""

import logging
from pathlib import Path

log = logging.getLogger(__name__)


def read_text(path: Path) -> str | None:
    """The stripped text of a small file, or None if it is missing, unreadable or empty."""
    try:
        return path.read_bytes().decode(errors="replace").strip() or None
    except OSError as error:
        _note(path, error)
        return None


def names(folder: Path) -> list[str]:
    """The entries of a folder, hidden ones left out. A folder that cannot be read has none."""
    try:
        return [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        _note(folder, error)
        return []


def _note(path: Path, error: OSError) -> None:
    log.debug("taking %s to be absent: %s", path, error.strerror)
