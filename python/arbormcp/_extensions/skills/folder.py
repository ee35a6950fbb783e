"""Reads a folder of skills into memory, and nothing that lies outside it.

No request ever touches the disk, so no URI can name a file that was not read here.
"""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from arbormcp._wire.errors import DefinitionError

from .frontmatter import read_frontmatter

MANIFEST = "SKILL.md"

# For one skill, as the extension sets them.
MAX_FILES = 512
MAX_BYTES = 16 * 1024 * 1024
# For the whole folder.
MAX_ENTRIES = 100_000
MAX_TOTAL_BYTES = 512 * 1024 * 1024
MAX_DEPTH = 32

# The names that lead from the served folder to a file or a folder.
Location = tuple[str, ...]


class Skill(Struct, frozen=True):
    """One skill. `files` includes its SKILL.md and those of the skills inside it."""

    location: Location
    frontmatter: dict[str, Any]
    files: dict[Location, bytes]


def read_skills(directory: str | os.PathLike[str]) -> list[Skill]:
    """Every skill in or below `directory`. Raises `DefinitionError`."""
    given = Path(os.path.abspath(Path(directory).expanduser()))
    try:
        reader = _Reader(given)
        reader.visit(given, enclosing=[], ancestors=[])
    except OSError as error:
        raise DefinitionError(
            f"Skills: cannot read {error.filename}: {error.strerror}."
        ) from None
    if not reader.skills:
        raise DefinitionError(f"Skills: no folder in {given} has a {MANIFEST}.")
    return reader.skills


class _Reader:
    """One walk through the folder."""

    def __init__(self, given: Path) -> None:
        self.skills: list[Skill] = []
        self._root = Path(os.path.realpath(given))
        self._entries = 0
        self._bytes = 0
        # A skill's URI holds its folder's name, even if it is the served folder.
        self._base = given
        if MANIFEST in os.listdir(given):
            self._base = given.parent

    def visit(
        self, folder: Path, enclosing: list[Skill], ancestors: list[Path]
    ) -> None:
        """Give each file below `folder` to every skill that encloses it."""
        real = self._contained(folder)
        if real in ancestors:
            raise _fault(folder, "it links to a folder that contains it.")
        if len(ancestors) > MAX_DEPTH:
            raise _fault(folder, f"it lies over {MAX_DEPTH} folders deep.")
        names = self._names_in(folder)
        if MANIFEST in names:
            names.remove(MANIFEST)
            enclosing = self._open_skill(folder, enclosing)
        for name in names:
            path = folder / name
            if path.is_dir():
                self.visit(path, enclosing, [*ancestors, real])
            elif enclosing:
                self._add(path, self._read(path), enclosing)
            elif name.upper() == MANIFEST.upper():
                raise _fault(path, f"name it {MANIFEST}, in exactly those letters.")
            elif not path.exists():
                raise _fault(path, "it links to nothing.")

    def _names_in(self, folder: Path) -> list[str]:
        names = sorted(name for name in os.listdir(folder) if not _is_skipped(name))
        self._entries += len(names)
        if self._entries > MAX_ENTRIES:
            raise _fault(self._root, f"it holds over {MAX_ENTRIES:,} entries.")
        return names

    def _open_skill(self, folder: Path, enclosing: list[Skill]) -> list[Skill]:
        manifest = folder / MANIFEST
        data = self._read(manifest)
        try:
            frontmatter = read_frontmatter(data, folder.name)
        except ValueError as error:
            raise _fault(manifest, str(error)) from None
        skill = Skill(folder.relative_to(self._base).parts, frontmatter, {})
        self.skills.append(skill)
        enclosing = [*enclosing, skill]
        self._add(manifest, data, enclosing)
        return enclosing

    def _contained(self, path: Path) -> Path:
        """Where `path` really is, if that may be served."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._root):
            raise _fault(path, f"it links to a place outside {self._root}.")
        if any(map(_is_skipped, real.relative_to(self._root).parts)):
            raise _fault(path, "it links to a hidden file or folder.")
        return real

    def _read(self, path: Path) -> bytes:
        real = self._contained(path)
        if not real.is_file():  # Reading a pipe would wait for ever.
            raise _fault(path, "it is no ordinary file, nor a link to one.")
        with real.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _fault(path, f"a skill may have {MAX_BYTES >> 20} MiB in all.")
        self._bytes += len(data)
        if self._bytes > MAX_TOTAL_BYTES:
            raise _fault(self._root, f"it holds over {MAX_TOTAL_BYTES >> 20} MiB.")
        return data

    def _add(self, path: Path, data: bytes, enclosing: list[Skill]) -> None:
        for skill in enclosing:
            skill.files[path.relative_to(self._base).parts] = data
        outermost = enclosing[0]
        folder = self._base.joinpath(*outermost.location)
        if len(outermost.files) > MAX_FILES:
            raise _fault(folder, f"a skill may have {MAX_FILES} files.")
        if sum(map(len, outermost.files.values())) > MAX_BYTES:
            raise _fault(folder, f"a skill may have {MAX_BYTES >> 20} MiB in all.")


def _is_skipped(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _fault(path: Path, problem: str) -> DefinitionError:
    return DefinitionError(f"Skills: {path}: {problem}")
