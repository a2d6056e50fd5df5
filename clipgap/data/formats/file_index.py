"""Indexing a custom dataset's files and pairing labels with images. No image is opened."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clipgap.data.formats.annotation import Annotation
from clipgap.data.formats.image_lookup import ImageLookup, IndexedImage
from clipgap.data.formats.path_names import IMAGE_TOKENS as IMAGE_TOKENS
from clipgap.data.formats.path_names import LABEL_TOKENS as LABEL_TOKENS
from clipgap.data.formats.path_names import SPLIT_TOKENS as SPLIT_TOKENS
from clipgap.data.formats.path_names import (
    Components,
    count_common_names,
    has_token,
    split_reference,
    to_scope,
)
from clipgap.data.formats.path_names import infer_split as infer_split
from clipgap.data.formats.path_names import strip_image_suffix as strip_image_suffix
from clipgap.data.formats.path_names import strip_mask_suffix as strip_mask_suffix
from clipgap.data.images import IMAGE_SUFFIXES
from clipgap.data.paths import get_directory, list_files
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name

CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names")
ALL_SPLITS = "all"


@dataclass(slots=True)
class ImageRecord:
    """A labeled image."""

    image: Path
    split: str  # A value of SPLIT_TOKENS, or empty if unknown.
    source: Path  # The label file, or the class directory.
    annotation: Annotation | None = None  # Set once `source` has been parsed.
    category: str = ""  # The class name, for class directories.
    attributes: Mapping[str, str] | None = None  # Image-level tags, such as {"weather": "rainy"}.
    sequence: str = ""  # Identifies the video that the image is a frame of, if the labels say so.


@dataclass
class DatasetIssues:
    """Messages about a dataset. Each one names the file that it concerns."""

    errors: list[str] = field(default_factory=list)  # These abort training and evaluation.
    skipped: list[str] = field(default_factory=list)  # One for each labeled image that is dropped.
    warnings: list[str] = field(default_factory=list)
    skipped_splits: dict[str, str] = field(default_factory=dict)  # Message -> split, where known.
    # Message -> a skipped label file, and the image that it lost to another label file, if any.
    unpaired_labels: dict[str, tuple[Path, Path | None]] = field(default_factory=dict)

    def add_skipped(self, message: str, split: str) -> None:
        self.skipped.append(message)
        self.skipped_splits[message] = split

    def add_unpaired_label(self, source: Path, split: str, image: Path | None = None) -> None:
        message = f"{source}: no image with this name"
        self.add_skipped(message, split)
        self.unpaired_labels[message] = source, image


@dataclass
class DatasetIndex:
    """A dataset directory, read in one label format."""

    task: str
    format: str  # The display name.
    records: list[ImageRecord] = field(default_factory=list)
    classes: dict[int, str] = field(default_factory=dict)  # The declared class names, by id.
    issues: DatasetIssues = field(default_factory=DatasetIssues)
    # Parses the `source` of a record that has no `annotation` yet.
    read_annotation: Callable[[Path], Annotation] | None = None
    directory: Path = Path()
    split_paths: set[Path] = field(default_factory=set)  # The lists that its splits come from.


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}.") from error


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines, stripped."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line]


class _Directory(NamedTuple):
    components: Components = ()
    scope: Components = ()
    split: str = ""
    has_label_name: bool = False


def _describe_directories(root: Path, paths: list[Path]) -> dict[str, _Directory]:
    """Describe the directory of each of `paths`.

    A directory around all images, such as `Kvasir-SEG/`, does not mark them as labels. A directory
    around several splits, such as `training_data/`, does not define a split.
    """
    components, image_directories = {}, set()
    for path in paths:
        if (key := get_directory(path)) not in components:
            components[key] = tuple(map(normalize_name, path.parts[len(root.parts) : -1]))
        if key not in image_directories and path.suffix.lower() in IMAGE_SUFFIXES:
            image_directories.add(key)
    image_components = [components[key] for key in image_directories]
    prefix_length = count_common_names(image_components)
    inner_splits = defaultdict(set)
    for names in image_components:
        for length in range(1, len(names)):
            if split := infer_split(names[length:]):
                inner_splits[names[:length]].add(split)
    directories = {}
    for key, names in components.items():
        shared_length = count_common_names([names, *image_components[:1]])
        inner_names = names[min(prefix_length, shared_length) :]
        split = infer_split(
            name for i, name in enumerate(names, 1) if len(inner_splits[names[:i]]) < 2
        )
        has_label_name = has_token(inner_names, LABEL_TOKENS)
        directories[key] = _Directory(names, to_scope(names), split, has_label_name)
    return directories


class FileIndex:
    """The images, masks and label files under a root directory.

    `path_names` defines a file's components and its scope.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[Path] = []  # Excludes masks.
        self.masks: list[Path] = []  # Images whose name or directory marks them as label maps.
        self.files: dict[str, list[Path]] = defaultdict(list)  # All others, by lowercase suffix.
        self._directories: dict[str, _Directory] = {}
        self.add_directory(root)

    def add_directory(self, directory: Path, labels_only: bool = False) -> None:
        """Index `directory` recursively. With `labels_only`, none of its files is an image."""
        images, masks, paths = [], [], list_files(directory)
        self._directories |= _describe_directories(directory, paths)
        for path in paths:
            parent = self._get_directory(path)
            if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
                self.files[suffix].append(path)
            elif labels_only or parent.has_label_name or _has_mask_suffix(path, suffix):
                masks.append(path)
            else:
                images.append(path)
        self._set_images(self.images + ([] if labels_only else images))
        # Ordinary images can have mask-like names. They are masks only if one matches an image.
        if any(self.has_image(p.stem) or self.has_image(strip_mask_suffix(p)) for p in masks):
            self.masks += masks
        elif masks and not labels_only:
            self._set_images(sorted(self.images + masks, key=lambda path: path.parts))

    def _set_images(self, paths: list[Path]) -> None:
        images = [IndexedImage(p, normalize_name(p.stem), self.get_components(p)) for p in paths]
        self.images, self._lookup = paths, ImageLookup(images, self.root.name)

    def get_components(self, path: Path) -> Components:
        """Return the normalized names of the directories between the root and the file `path`."""
        return self._get_directory(path).components

    def get_split(self, path: Path) -> str:
        """Return the split that the directories of the file `path` name, or ""."""
        return self._get_directory(path).split

    def find_files(self, *names: str) -> list[Path]:
        """Return the label files with any of these lowercase names, shallowest first."""
        suffixes = {Path(name).suffix for name in names}
        files = (path for suffix in suffixes for path in self.files[suffix])
        matches = {path for path in files if path.name.lower() in names}
        return sorted(matches, key=lambda path: (len(path.parts), path))

    def has_image(self, stem: str) -> bool:
        return bool(self._lookup.get_matches(stem))

    def find_image(self, reference: str, source: Path, split: str = "") -> Path | None:
        """Return the image that the label file `source` refers to, or None.

        `reference` is a file name or a path, with or without a suffix. An image never matches a
        path that contradicts its own. If images share names, the directories of `source` and
        `split` also restrict the match. Raises `UserError` if several images match equally well.
        """
        return self._lookup.find(reference, source, self.get_components(source), split)

    def describe_missing_image(self, reference: str, source: Path) -> str:
        """Return the message for a `reference` for which `find_image` returned None."""
        message = f"{reference}: listed in {source}, but there is no such image"
        name = "".join(split_reference(reference)[-1:])
        if matches := self._lookup.get_matches(strip_image_suffix(name)):
            message += f" ({matches[0].path} has the same name, but is in another directory)"
        return message

    def pair_labels(
        self, sources: Iterable[tuple[Path, str]], issues: DatasetIssues
    ) -> list[ImageRecord]:
        """Return a record for each (label file, image stem) in `sources` that matches an image."""
        labels = [(source, stem, self._get_directory(source)) for source, stem in sources]
        label_scopes = {directory.scope for _, _, directory in labels}
        by_image: dict[Path, list[ImageRecord]] = defaultdict(list)
        for source, stem, directory in labels:
            try:
                image = self._lookup.find(stem, source, directory.components, directory.split)
            except UserError as error:
                issues.errors.append(str(error))
                continue
            if image is None or not self._can_pair(directory, image, label_scopes):
                issues.add_unpaired_label(source, directory.split)
            else:
                split = self.get_split(image) or directory.split
                by_image[image].append(ImageRecord(image, split, source))
        return [self._select_record(records, issues) for records in by_image.values()]

    def _get_directory(self, path: Path) -> _Directory:
        return self._directories.get(get_directory(path)) or _Directory()

    def _can_pair(self, label: _Directory, path: Path, label_scopes: set[Components]) -> bool:
        """Return False if the label's directory or that of the image `path` has another partner."""
        image = self._get_directory(path)
        if label.split and image.split and label.split != image.split:
            return False
        if image.scope[: len(label.scope)] == label.scope:
            return True
        is_nested = label.scope[: len(image.scope)] == image.scope
        return label.scope not in self._lookup.scopes and (
            is_nested or image.scope not in label_scopes
        )

    def _select_record(self, records: list[ImageRecord], issues: DatasetIssues) -> ImageRecord:
        """Among the records of one image, return the one whose label file has the same scope."""
        if len(records) == 1:
            return records[0]
        scope = self._get_directory(records[0].image).scope
        matches = [r for r in records if self._get_directory(r.source).scope == scope]
        if len(matches) == 1:
            for record in records:
                if record is not matches[0]:
                    issues.add_unpaired_label(record.source, record.split, record.image)
            return matches[0]
        sources = format_names([str(record.source) for record in records])
        issues.errors.append(f"{records[0].image} has several label files: {sources}. Keep one.")
        return records[0]


def read_class_list(file_index: FileIndex) -> dict[int, str]:
    """Return the class names by id from a file with one name per line, or {} if there is none."""
    return read_class_files(file_index.find_files(*CLASS_LIST_FILES))


def read_class_files(paths: Iterable[Path]) -> dict[int, str]:
    """Return the class names by id from files with one name per line, which must be identical."""
    by_content = {tuple(read_lines(path)): path for path in paths}
    if len(by_content) > 1:
        first, second, *_ = by_content.values()
        raise UserError(f"{first} and {second} list different classes. Make them identical.")
    return dict(enumerate(next(iter(by_content), ())))


def _has_mask_suffix(path: Path, suffix: str) -> bool:
    return suffix == ".png" and strip_mask_suffix(path) != path.stem
