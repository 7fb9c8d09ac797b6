"""Which files are a project's code."""

import itertools
import logging
import os
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

import pathspec

from meshctl import files
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_GIT_SECONDS = 10
_MAX_WATCHED = 20_000  # entries that are looked at for a change
_NEVER = pathspec.GitIgnoreSpec.from_lines([".git", "__pycache__"])
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")  # a folder with either is a Python environment

Rules = list[tuple[Path, pathspec.GitIgnoreSpec]]  # each for a folder, the innermost first


def root_of(workdir: str) -> Path:
    """The root of the git repository that `workdir` is in, or else `workdir` itself.

    A repository at the home folder is passed over, as it holds settings and not a project.
    """
    start, home = Path(workdir).resolve(), Path.home().resolve()
    holders = (folder for folder in (start, *start.parents) if folder != home)
    return next((folder for folder in holders if os.path.lexists(folder / ".git")), start)


def commit_of(root: Path) -> str | None:
    described = _git(root, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return described.strip() or None


def _git(root: Path, *words: str) -> str:
    """Empty if there is no git, no repository or no answer."""
    if os.path.lexists(root / ".git"):
        with tolerate(log, "ask git", OSError, subprocess.SubprocessError, level=logging.INFO):
            command = ["git", "--no-optional-locks", "-C", str(root), *words]
            done = subprocess.run(command, capture_output=True, timeout=_GIT_SECONDS, check=True)
            return os.fsdecode(done.stdout)
    return ""


def walk(root: Path, skipped: Collection[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """Each entry, and whether it is code. A folder comes before its content, unless it is no code.

    Code is what git tracks, or `.gitignore` does not name. Python environments never are.
    """
    tracked = [root / name for name in _git(root, "ls-files", "-z").split("\0") if name]
    kept = {folder for path in tracked for folder in (path, *path.parents)}

    def below(folder: Path, rules: Rules, is_ignored: bool) -> Iterator[tuple[Path, bool]]:
        rules = [*_rules(folder, ".gitignore"), *rules]
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir() and not path.is_symlink()
            ignored = is_ignored or _is_ignored(path, is_folder, rules)
            is_code = (path in kept or not ignored) and path not in skipped
            if is_code and is_folder:
                is_code = os.access(path, os.R_OK | os.X_OK) and not _is_environment(path)
            yield path, is_code
            if is_code and is_folder:
                yield from below(path, rules, ignored)

    return below(root, [*_rules(root, ".git/info/exclude"), (root, _NEVER)], False)


def _rules(folder: Path, name: str) -> Rules:
    lines = (files.read_text(folder / name) or "").removeprefix("\ufeff").splitlines()
    valid = []
    for line in lines:
        with tolerate(log, f"read {folder / name}", ValueError):  # git skips such a line too
            pathspec.GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return [(folder, pathspec.GitIgnoreSpec.from_lines(valid))] if valid else []


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    slash = "/" if is_folder else ""  # a pattern that ends in one matches only folders
    for folder, spec in rules:
        verdict = spec.check_file(f"{path.relative_to(folder)}{slash}").include
        if verdict is not None:
            return verdict
    return False


def _is_environment(folder: Path) -> bool:
    return any((folder / name).exists() for name in _ENVIRONMENTS)


def changed_since(
    root: Path, when: float, suffixes: Collection[str], skipped: Collection[Path]
) -> list[str]:
    """The files of these kinds that are newer. Raises OSError."""
    entries = itertools.islice(walk(root, skipped), _MAX_WATCHED)
    sources = (path for path, is_code in entries if is_code and path.suffix in suffixes)
    return [str(path.relative_to(root)) for path in sources if path.lstat().st_mtime > when]
