"""The folders of the user's project that its code may import from."""

import os
from pathlib import Path

_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", ".git")


def import_roots(directory: Path) -> list[Path]:
    """For code in `directory`: the project's `src` and its root, nearest first.

    They depend on where the code lies, and not on where it is started from.
    """
    roots: list[Path] = []
    for folder in (directory, *directory.parents):
        if _is_too_wide(folder):
            break
        if any(os.path.exists(folder / marker) for marker in _MARKERS):
            roots += _with_src(folder)
            return list(dict.fromkeys(roots))
        if folder.name == "src" and not roots:
            roots.append(folder)
    if roots and not _is_too_wide(roots[0].parent):
        roots.append(roots[0].parent)
    return roots


def fallback_roots(directory: Path) -> list[Path]:
    """Where nothing marks a project, the current directory stands for its root."""
    if import_roots(directory):
        return []
    try:
        here = Path.cwd().resolve()
    except OSError:  # it was deleted
        return []
    if not directory.is_relative_to(here) or _is_too_wide(here):
        return []
    return [root for root in _with_src(here) if root != directory]


def _with_src(root: Path) -> list[Path]:
    if (root / "src").is_dir():
        return [root / "src", root]
    return [root]


def _is_too_wide(folder: Path) -> bool:
    """A home directory is no project, though it may be a git repository."""
    return folder == folder.parent or str(folder) == os.path.expanduser("~")
