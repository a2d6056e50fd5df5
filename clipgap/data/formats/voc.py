"""The Pascal VOC layout: Annotations/, JPEGImages/ and split lists under ImageSets/Main/.

Quirks of Diverse Weather: coordinates may be fractional, zero or negative; `size`, `pose`,
`truncated` and `difficult` may be missing; and a listed image may not exist.
"""

import logging
import math
from codecs import BOM_UTF8
from functools import lru_cache
from pathlib import Path
from typing import NoReturn
from xml.etree import ElementTree
from xml.parsers import expat

from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.annotation import (
    Annotation,
    LabeledBox,
    build_annotation,
    build_box_sample,
    compute_bounding_box,
    compute_rotated_bounding_box,
    convert_center_box,
    parse_number,
)
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, read_lines, strip_image_suffix
from clipgap.data.formats.split_lists import apply_split_lists, find_split_lists
from clipgap.data.formats.yolo_config import apply_configs, find_configs
from clipgap.data.images import IMAGE_SUFFIXES, UnreadableImageError, read_sizes
from clipgap.data.paths import DirectoryIndex, find_path, get_directory
from clipgap.data.structures import Sample
from clipgap.errors import UserError
from clipgap.utils.console import log_warnings

logger = logging.getLogger(__name__)
_BOOLEANS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
# List name -> split. If an image is in several lists, the last one wins.
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
PROBE_FILE_COUNT = 20  # One of this many XML files must be a VOC annotation.


def _parse_xml(content: bytes) -> ElementTree.Element:
    def reject_entity(*declaration: object) -> NoReturn:
        raise ValueError("it declares entities, which are not supported")

    if b"<!" in content.replace(b"\0", b""):  # ElementTree has no hook for entity declarations.
        parser = expat.ParserCreate()
        parser.EntityDeclHandler = reject_entity
        parser.Parse(content, True)
    return ElementTree.fromstring(content)


@lru_cache(256)
def _normalize_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()  # Strip the namespace.


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return _parse_xml(path.read_bytes().removeprefix(BOM_UTF8).strip(b" \t\r\n"))
    except (OSError, ElementTree.ParseError, expat.ExpatError, ValueError, LookupError) as error:
        raise UserError(f"Cannot read {path} as XML: {error}. Fix or replace it.") from error


def read_annotation(path: Path) -> Annotation:
    root = read_xml(path)
    if any(_normalize_tag(tag) != tag for tag in {element.tag for element in root.iter()}):
        for element in root.iter():
            element.tag = _normalize_tag(element.tag)
    if root.tag != "annotation":
        raise UserError(
            f"{path} is not a VOC file: its root element is <{root.tag}>, not <annotation>."
        )

    boxes = []
    for position, element in enumerate(root.findall("object"), 1):
        try:
            boxes.append(_parse_object(element))
        except ValueError as error:
            raise UserError(f"{path}: object {position} {error}. Fix or remove it.") from error
    size_element = root.find("size")
    try:
        size = _read_number(size_element, "width"), _read_number(size_element, "height")
    except ValueError:
        size = 0, 0  # The size is only a consistency check, so it is optional.
    return build_annotation(boxes, size)


def _parse_object(element: ElementTree.Element) -> LabeledBox:
    name = element.findtext("name", "").strip()
    if not name:
        raise ValueError("has no <name>")
    difficult = element.findtext("difficult", "").strip().lower()
    if difficult not in _BOOLEANS:
        raise ValueError(f"has <difficult> {difficult!r}, expected 0 or 1")
    if (rotated_box := element.find("robndbox")) is not None:
        return LabeledBox(name, _read_rotated_box(rotated_box), _BOOLEANS[difficult])
    left, top, right, bottom = compute_bounding_box(*_read_corners(element.find("bndbox")))
    # VOC coordinates are 1-based and inclusive.
    box = [left - 1, top - 1, right, bottom]
    for attributes in element.findall("attributes"):  # CVAT's.
        for attribute in attributes:
            if attribute.findtext("name", "").strip().lower() == "rotation":
                box = compute_rotated_bounding_box(box, _read_number(attribute, "value"))
    return LabeledBox(name, box, _BOOLEANS[difficult])


def _read_rotated_box(box: ElementTree.Element) -> list[float]:
    """Return the bounding box of a <robndbox>, in roLabelImg's or DIOR-R's layout."""
    if box.find("cx") is None:
        corners = ("left_top", "right_top", "right_bottom", "left_bottom")
        tags = (f"{axis}_{corner}" for corner in corners for axis in "xy")
        return compute_bounding_box(*(_read_number(box, tag) for tag in tags))
    *geometry, angle = (_read_number(box, tag) for tag in ("cx", "cy", "w", "h", "angle"))
    if abs(angle) > math.tau:
        raise ValueError(f"has <angle> {angle:g}, expected radians")
    return compute_rotated_bounding_box(convert_center_box(*geometry), math.degrees(angle))


def _read_corners(box: ElementTree.Element | None) -> list[float]:
    try:  # Once per object, so only a failure pays for the checks that name its cause.
        corners = [float(box.findtext(tag, "")) for tag in _CORNER_TAGS]  # type: ignore[union-attr]
        if math.isfinite(sum(corners)):
            return corners
    except AttributeError, ValueError:
        pass
    return [_read_number(box, tag) for tag in _CORNER_TAGS]


def _read_number(parent: ElementTree.Element | None, tag: str) -> float:
    text = None if parent is None else parent.findtext(tag)
    if text is None:
        raise ValueError(f"has no <{tag}>")
    try:
        return parse_number(text)
    except ValueError:
        raise ValueError(f"has <{tag}> {text.strip()!r}, which is not a number") from None


def read_image_ids(path: Path) -> list[str]:
    """Return the unique image ids in a split list, in order."""
    listed_ids = list(map(strip_image_suffix, read_lines(path)))
    unique_ids = list(dict.fromkeys(listed_ids))
    if duplicate_count := len(listed_ids) - len(unique_ids):
        logger.warning(f"{path} has {duplicate_count} duplicate image ids. Each id is used once.")
    return unique_ids


def read_voc(
    directory: Path, list_name: str, class_matcher: ClassMatcher, limit: int | None = None
) -> tuple[list[Sample], list[str]]:
    """Return a list's first `limit` samples, and a message per missing or unreadable image."""
    image_ids = read_image_ids(_require_path(directory, f"ImageSets/Main/{list_name}.txt"))
    images = DirectoryIndex(_require_path(directory, "JPEGImages"), IMAGE_SUFFIXES)
    annotations = DirectoryIndex(_require_path(directory, "Annotations"), (".xml",))
    samples: list[Sample] = []
    skipped: list[str] = []
    warnings: list[str] = []
    for image_id in image_ids:
        if len(samples) == limit:
            break
        image, label_path = images.find(image_id), annotations.find(image_id)
        if image is None:
            skipped.append(f"{images.directory / image_id}: listed, but there is no such image")
            continue
        try:
            if label_path is None:
                read_sizes(image)  # An unreadable image is skipped, so it needs no label file.
                raise UserError(
                    f"{image} has no {image_id}.xml in {annotations.directory}. Add one (without "
                    f"objects if the image has none), or remove the image from {list_name}.txt."
                )
            annotation = read_annotation(label_path)
            samples.append(
                build_box_sample(image_id, image, label_path, annotation, class_matcher, warnings)
            )
        except UnreadableImageError as error:
            skipped.append(str(error))
    log_warnings(warnings)
    return samples, skipped


def index_voc(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    """Index the VOC files in any directory layout, with splits from the split lists."""
    matched: list[Path] = []
    unmatched: list[Path] = []
    for path in file_index.files[".xml"]:
        (matched if file_index.has_image(path.stem) else unmatched).append(path)
    if all(map(_is_other_format, matched[:PROBE_FILE_COUNT])):
        return []
    label_directories = set(map(get_directory, matched))
    orphans = [
        path
        for path in unmatched
        if get_directory(path) in label_directories and not _is_other_format(path)
    ]
    dataset = DatasetIndex("detection", "Pascal VOC", read_annotation=read_annotation)
    sources = ((path, path.stem) for path in matched + orphans)
    dataset.records = file_index.pair_labels(sources, dataset.issues)
    try:
        split_lists = find_split_lists(file_index)
        has_image_sets = any("imagesets" in file_index.get_components(s.path) for s in split_lists)
        if has_image_sets or not apply_configs(file_index, dataset, find_configs(file_index)):
            apply_split_lists(dataset, split_lists)
    except UserError as error:
        dataset.issues.errors.append(str(error))
    return [dataset]


def _is_other_format(path: Path) -> bool:
    """Return True for valid XML that is not a VOC annotation, such as a CVAT export."""
    try:
        return _normalize_tag(read_xml(path).tag) != "annotation"
    except UserError:
        return False


def _require_path(directory: Path, relative_path: str) -> Path:
    path = find_path(directory, relative_path)
    if path is None:
        raise UserError(
            f"{directory} has no {relative_path}. See datasets/README.md for the layout."
        )
    return path


READER = Reader(name="voc", task="detection", description="Pascal VOC boxes", read=index_voc)
