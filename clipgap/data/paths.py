"""Directory listing and case-insensitive file lookup."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from pathlib import Path

from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name


def list_directory(directory: Path) -> list[Path]:
    return [directory / child.name for child in _scan_directory(directory)]


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except OSError as error:
        raise UserError(f"Cannot list the directory {directory}: {error.strerror}.") from error


def list_files(directory: Path, suffixes: Sequence[str] = ("",)) -> list[Path]:
    """Return the files with one of `suffixes`, recursively and sorted. Skip hidden entries."""
    return list(_generate_files(directory, tuple(suffixes), ()))


def _generate_files(
    directory: Path, suffixes: tuple[str, ...], ancestors: tuple[os.stat_result, ...]
) -> Iterator[Path]:
    children, status = _scan_directory(directory), directory.stat()
    if any(os.path.samestat(status, ancestor) for ancestor in ancestors):  # A symlink cycle.
        return
    sibling = directory / "_"  # Unlike `/`, `with_name` does not parse the directory again.
    for child in sorted(children, key=attrgetter("name")):
        if child.name.startswith("."):
            continue
        if child.is_dir():
            yield from _generate_files(directory / child.name, suffixes, (*ancestors, status))
        elif child.name.lower().endswith(suffixes):
            yield sibling.with_name(child.name)


def get_directory(path: Path) -> str:
    """Return a key for the directory of `path`, several times faster than hashing `path.parent`."""
    return str(path).rpartition(os.sep)[0]


def find_path(root: Path, relative_path: str) -> Path | None:
    """Return `root / relative_path`, matched case-insensitively, or None if it does not exist."""
    if (root / relative_path).exists():
        return root / relative_path
    path = root
    for component in Path(relative_path).parts:
        children = list_directory(path) if path.is_dir() else []
        matches = [
            child for child in children if normalize_name(child.name) == normalize_name(component)
        ]
        if not matches:
            return None
        path = path / component if path / component in matches else min(matches)
    return path


def select_match(
    name: str,
    candidates: Sequence[Path],
    source: Path,
    rank: Callable[[Path], tuple[int, ...]] = lambda path: (),
) -> Path:
    """Return the candidate with the highest `rank`. Raise `UserError` on a tie.

    `name` and `source`, the file or directory that refers to it, are for the error message.
    """
    if len(matches := find_best_matches(candidates, rank)) > 1:
        paths = " and ".join(map(str, sorted(matches)))
        raise UserError(
            f"{source}: the name {name!r} is ambiguous: it matches {paths}. Rename or remove one."
        )
    return matches[0]


def find_best_matches(
    candidates: Sequence[Path], rank: Callable[[Path], tuple[int, ...]], allow_copies: bool = False
) -> Sequence[Path]:
    """Return the candidates with the highest `rank`.

    With `allow_copies`, return only the first, and one whose content differs if there is any.
    """
    if len(candidates) == 1:
        return candidates
    best, *others = sorted(candidates, key=rank, reverse=True)
    best_rank = rank(best)
    ties: Iterable[Path] = (path for path in others if rank(path) == best_rank)
    if allow_copies:  # Comparing reads the files, so stop at the first one that differs.
        ties = islice((path for path in ties if not filecmp.cmp(path, best, shallow=False)), 1)
    return [best, *ties]


class NameIndex:
    """Paths grouped by normalized name. Pass a group to `select_match` to resolve it."""

    def __init__(self, named_paths: Iterable[tuple[str, Path]] = ()) -> None:
        self._groups: dict[str, list[Path]] = defaultdict(list)
        for name, path in named_paths:
            self.add(name, path)

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._groups

    def add(self, name: str, path: Path) -> None:
        self._groups[normalize_name(name)].append(path)

    def get_matches(self, name: str) -> list[Path]:
        return self._groups.get(normalize_name(name), [])

    def list_groups(self) -> list[list[Path]]:
        """Return the groups, sorted by normalized name."""
        return [self._groups[key] for key in sorted(self._groups)]


class DirectoryIndex(NameIndex):
    """The files with one of `suffixes` directly inside a directory, indexed by stem."""

    def __init__(self, directory: Path, suffixes: Sequence[str]) -> None:
        paths = list_directory(directory)
        super().__init__((path.stem, path) for path in paths if path.suffix.lower() in suffixes)
        self.directory = directory

    def find(self, stem: str) -> Path | None:
        """Return the file with this stem, preferring an exact match to a normalized one."""
        if matches := self.get_matches(stem):
            return select_match(stem, matches, self.directory, lambda path: (path.stem == stem,))
        return None
