"""Writes that stay correct on NFS: no locks, only renames and links."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _draft(path: Path, data: bytes, mode: int = 0o600) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def replace(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write `path` so that a reader sees the old content or the new, never a part."""
    with _draft(path, data, mode) as draft:
        draft.replace(path)


def create(path: Path, data: bytes) -> bool:
    """Write `path` unless it exists. Of many callers on many hosts, exactly one gets True."""
    with _draft(path, data) as draft:
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            # NFS reports a link that worked as failed when its reply was lost.
            return draft.stat().st_nlink == 2
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                error.strerror = (
                    f"{error.strerror}; MESHCTL_HOME needs hard links, which this disk lacks"
                )
            raise
        return True
