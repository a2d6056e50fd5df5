"""Finding the image that a label refers to, in constant time however many images share its name.

A lookup narrows the dataset's directories by one key after another. Each group of directories is
indexed once, on first use, so no lookup iterates over the images that have the same name.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clipgap.data.formats.path_names import (
    IMAGE_TOKENS,
    Components,
    has_token,
    infer_split,
    select_specific_names,
    split_reference,
    strip_image_suffix,
    to_scope,
)
from clipgap.data.paths import find_best_matches, select_match
from clipgap.utils.strings import normalize_name

type _Key = tuple[str, str | Components]  # A property of a directory, and its value.
_EXTERNAL_PATH = re.compile(r"[/~]|\.\./|\w+:/")  # Absolute, above the label file, or a URL.


class IndexedImage(NamedTuple):
    path: Path
    stem: str  # Normalized.
    components: Components


class _Origin(NamedTuple):
    """Everything that a label says about its image's directory."""

    directory: str  # As written in the label.
    label_components: Components
    label_stem: str
    split: str


class _DirectoryGroup:
    def __init__(self, directories: dict[Components, list[IndexedImage]]) -> None:
        self.directories = directories
        self._best_matches: dict[str, dict[Path, IndexedImage]] = {}  # By file name.

    @cached_property
    def images_by_stem(self) -> dict[str, list[IndexedImage]]:
        by_stem: dict[str, list[IndexedImage]] = {}
        for images in self.directories.values():
            for image in images:
                by_stem.setdefault(image.stem, []).append(image)
        return by_stem

    @cached_property
    def subgroups(self) -> dict[_Key, _DirectoryGroup]:
        """For each key that only some of the directories have, those directories."""
        if len(self.directories) == 1:
            return {}
        by_key: dict[_Key, dict[Components, list[IndexedImage]]] = defaultdict(dict)
        for components, images in self.directories.items():
            for key in _generate_directory_keys(components):
                by_key[key][components] = images
        return {
            key: _DirectoryGroup(directories)
            for key, directories in by_key.items()
            if len(directories) < len(self.directories)
        }

    def select_image(self, stem: str, name: str, source: Path) -> IndexedImage:
        """Return the best match for the file name `name`. Raise `UserError` on a tie."""
        if name not in self._best_matches:
            images = {image.path: image for image in self.images_by_stem[stem]}

            def rank(path: Path) -> tuple[int, ...]:
                return (
                    path.name == name,
                    normalize_name(path.name) == normalize_name(name),
                    path.stem == name,
                    has_token(images[path].components, IMAGE_TOKENS),
                    -len(images[path].components),
                )

            paths = find_best_matches([*images], rank, allow_copies=True)
            self._best_matches[name] = {path: images[path] for path in paths}
        best_matches = self._best_matches[name]
        return best_matches[select_match(name, [*best_matches], source)]


@dataclass(slots=True)
class _Query:
    group: _DirectoryGroup  # The directories that the image can be in.
    preferred_keys: list[_Key]
    is_contradicted: dict[Components, bool] = field(default_factory=dict)  # By image directory.


class ImageLookup:
    """An index of the images under the directory called `root_name`."""

    def __init__(self, images: list[IndexedImage], root_name: str) -> None:
        directories = defaultdict(list)
        for image in images:
            directories[image.components].append(image)
        self._all, self._root_name = _DirectoryGroup(directories), normalize_name(root_name)
        self._has_repeated_stems = len(self._all.images_by_stem) < len(images)
        self._queries: dict[_Origin, _Query] = {}
        self.scopes = set(map(to_scope, directories))

    def get_matches(self, stem: str) -> list[IndexedImage]:
        return self._all.images_by_stem.get(normalize_name(stem), [])

    def find(
        self, reference: str, source: Path, label_components: Components, split: str
    ) -> Path | None:
        """Implement `FileIndex.find_image`. `label_components` are those of `source`."""
        directory, separator, name = reference.replace("\\", "/").rpartition("/")
        stem = normalize_name(strip_image_suffix(name))
        if stem not in self._all.images_by_stem:
            stem = normalize_name(name)  # The image is called `a.jpg.png`.
        label_stem = self._get_directory_name(source, stem)
        origin = _Origin(directory + separator, label_components, label_stem, split)
        if (query := self._queries.get(origin)) is None:
            query = self._queries[origin] = self._build_query(origin)
        group = query.group
        if not (candidates := group.images_by_stem.get(stem)):
            return None
        path, _, components = candidates[0]
        if len(candidates) > 1:
            for key in query.preferred_keys:
                if (subgroup := group.subgroups.get(key)) and stem in subgroup.images_by_stem:
                    group = subgroup
            path, _, components = group.select_image(stem, name, source)
        if components not in query.is_contradicted:
            query.is_contradicted[components] = self._is_contradicted(origin, components)
        return None if query.is_contradicted[components] else path

    def _get_directory_name(self, source: Path, image_stem: str) -> str:
        """Return the stem of a label file that is named after a directory, as `video_1.json` is."""
        if not self._has_repeated_stems:
            return ""
        stem = normalize_name(source.stem)
        return stem if stem != image_stem and ("name", stem) in self._all.subgroups else ""

    def _build_query(self, origin: _Origin) -> _Query:
        components = _to_components(origin.directory)
        scope, label_scope = to_scope(components), to_scope(origin.label_components)
        # If the dataset has the directory that the label names, the image must be in it.
        keys: list[_Key] = [("scope suffix", suffix) for suffix in _list_suffixes(scope)]
        keys += [("name", name) for name in scope[-1:]]
        if self._has_repeated_stems:  # The label file's own path is then part of the image's name.
            keys += [("scope prefix", prefix) for prefix in _list_prefixes(label_scope)]
            keys += [("split", origin.split)] if origin.split else []
            keys += [("suffix", suffix) for suffix in _list_suffixes(components)]
            keys += [("scope suffix", suffix) for suffix in _list_suffixes(label_scope)]
            keys += [("name", name) for name in (origin.label_stem, *scope, *label_scope)]
        group = self._all
        for key in keys:
            group = group.subgroups.get(key, group)
        preferred_keys: list[_Key] = [("scope", label_scope + scope)]
        preferred_keys += [("name", name) for name in origin.label_components]
        return _Query(group, preferred_keys)

    def _is_contradicted(self, origin: _Origin, image_components: Components) -> bool:
        """Return True if the label names one directory, and the image is in a different one."""
        if not (components := _to_components(origin.directory)):
            return False
        if self._root_name in components:
            components = components[components.index(self._root_name) + 1 :]
        elif _EXTERNAL_PATH.match(origin.directory):
            return False  # It describes another machine, whose directories can have any names.
        splits = {infer_split(reversed(names)) for names in (components, image_components)}
        label_names, image_names = map(select_specific_names, (components, image_components))
        unexplained_names = [name for name in image_names if name not in origin.label_components]
        return len(splits - {""}) > 1 or not (
            _is_subsequence(label_names, image_names)
            or _is_subsequence(unexplained_names, label_names)
        )


def _is_subsequence(names: list[str], sequence: list[str]) -> bool:
    remaining = iter(sequence)
    return all(name in remaining for name in names)


def _generate_directory_keys(components: Components) -> Iterator[_Key]:
    scope = to_scope(components)
    yield "scope", scope
    yield "split", infer_split(components)
    yield from (("name", name) for name in components)
    yield from (("suffix", suffix) for suffix in _list_suffixes(components))
    yield from (("scope suffix", suffix) for suffix in _list_suffixes(scope))
    yield from (("scope prefix", prefix) for prefix in _list_prefixes(scope))


def _to_components(directory: str) -> Components:
    return tuple(map(normalize_name, split_reference(directory)))


def _list_suffixes(names: Components) -> list[Components]:
    """Return the non-empty suffixes, longest first."""
    return [names[start:] for start in range(len(names))]


def _list_prefixes(names: Components) -> list[Components]:
    """Return the non-empty prefixes, longest first."""
    return [names[:stop] for stop in range(len(names), 0, -1)]
