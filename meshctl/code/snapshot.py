"""A frozen copy of a project. All that is not code appears in it as a link to the original."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from meshctl import text
from meshctl.code import tree
from meshctl.config.launchers import SHELLS
from meshctl.errors import ConfigError

MAX_BYTES = 256 << 20
MAX_ENTRIES = 50_000
# A command that names such a file reads it, so it is given the frozen copy. A .json or a .txt may
# be where the results go, and those must not end up in the snapshot.
_INPUTS = (".py", ".yaml", ".yml", ".toml", ".gin")


def survey(root: Path, skipped: Collection[Path]) -> list[tuple[Path, bool]]:
    """What `take` is to copy. Raises ConfigError as soon as that is too much."""
    entries, sizes, counts = [], Counter[str](), Counter[str]()
    total = 0
    try:
        for path, is_code in tree.walk(root, skipped):
            entries.append((path, is_code))
            top = path.relative_to(root).parts[0]
            size = _size(path) if is_code else 0
            total += size
            sizes[top] += size
            counts[top] += 1
            if total > MAX_BYTES:
                raise _too_much(root, text.size(MAX_BYTES), sizes)
            if len(entries) > MAX_ENTRIES:
                raise _too_much(root, f"{MAX_ENTRIES} files", counts)
    except OSError as error:
        raise _unreadable(error) from None
    return entries


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:  # a live run renames and deletes files of its own
        return 0


def _too_much(root: Path, limit: str, shares: Counter[str]) -> ConfigError:
    return ConfigError(
        f"a snapshot may have {limit}, and {root} has more, most of it in "
        f"{shares.most_common(1)[0][0]}; list that in .gitignore, or set trainer.snapshot to false"
    )


def _unreadable(error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot put {error.filename} into the snapshot: {error.strerror}; "
        "list it in .gitignore, or set trainer.snapshot to false"
    )


def take(root: Path, entries: Sequence[tuple[Path, bool]], copy: Path) -> None:
    try:
        copy.mkdir()
        for path, is_code in entries:
            twin = copy / path.relative_to(root)
            if path.name == "__pycache__":  # which the copy must not share
                continue
            if is_code and path.is_symlink():
                target = _real(path)
                twin.symlink_to(
                    copy / target.relative_to(root) if target.is_relative_to(root) else target
                )
            elif is_code and path.is_dir():
                twin.mkdir()
            elif is_code and path.is_file():
                _copy(path, twin)
            else:
                twin.symlink_to(path)
    except OSError as error:
        raise _unreadable(error) from None


def _copy(path: Path, twin: Path) -> None:
    try:
        shutil.copy2(path, twin)
    except FileNotFoundError:
        if path.exists():
            raise


def redirect(argv: Sequence[str], workdir: str, root: Path, copy: Path) -> list[str]:
    """The command, with the copy's scripts and configs in place of the user's."""

    def frozen(word: str, suffixes: tuple[str, ...] = _INPUTS) -> str:
        flag, equals, name = word.rpartition("=")
        path = _real(Path(workdir, name).parent) / Path(name).name
        if not (name.endswith(suffixes) and path.is_relative_to(root)):
            return word
        twin = copy / path.relative_to(root)
        is_frozen = os.path.isfile(twin) and _real(twin).is_relative_to(copy)  # noqa: PTH113
        return f"{flag}{equals}{twin}" if is_frozen else word

    first, *rest = argv
    shell, script, *arguments = argv if first in SHELLS and rest else ("bash", *argv)
    twin = frozen(script, (".sh",))
    # A shell script often finds the project by $0, so the copy is sourced with the original as $0.
    # That would not fool one that reads BASH_SOURCE, so such a script runs from the original.
    if twin != script and b"BASH_SOURCE" not in Path(twin).read_bytes():
        return [shell, "-c", f". {shlex.quote(twin)}", script, *map(frozen, arguments)]
    return [frozen(first, (".py",)) if os.sep in first else first, *map(frozen, rest)]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # where `resolve` would raise for a loop of links


def written_since(copy: Path, when: float) -> list[Path]:
    """What a run has put into the copy, which goes with the run's folder. Raises OSError."""
    paths = (Path(folder, name) for folder, _, names in os.walk(copy) for name in names)
    return [path for path in paths if path.suffix != ".pyc" and path.lstat().st_mtime > when]
