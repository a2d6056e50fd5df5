"""MOTChallenge sequences: SEQUENCE/gt/gt.txt, and the frames in SEQUENCE/img1/.

A row has the frame, track, left, top, width, height, flag, class and visibility. Frames and pixels
are 1-based. CVAT and Datumaro write 0-based pixels, and list their classes in gt/labels.txt.
"""

import re
from collections import defaultdict
from pathlib import Path

from clipgap.data.formats.annotation import LabeledBox, parse_number
from clipgap.data.formats.box_collector import BoxCollector, build_ignore_region, parse_xywh
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import (
    DatasetIndex,
    FileIndex,
    ImageRecord,
    read_lines,
    read_text,
)
from clipgap.data.formats.probing import read_head
from clipgap.data.paths import find_path

CLASSES = [
    *("pedestrian", "person on vehicle", "car", "bicycle", "motorbike", "non-motorized vehicle"),
    *("static person", "distractor", "occluder", "occluder on the ground", "occluder full"),
    *("reflection", "crowd"),
]
# With flag 0, these classes are ignore regions. A detection on a vehicle or an occluder is false.
IGNORED_CLASS_IDS = {1, 2, 6, 7, 8, 12, 13}
_SEPARATOR = re.compile(r'[\s,;|"]+')
_SIGNATURE = re.compile(rf'"?(?:[-+.\deE]+{_SEPARATOR.pattern}){{5}}[-+.\d]')


def index_mot(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "MOT")
    paths = [path for path in file_index.find_files("gt.txt") if label_file in (None, path)]
    heads = {path: head for path in paths if (head := read_head(path))}
    if any(map(_SIGNATURE.match, heads.values())):
        for path in heads:
            with collector.catch_errors(path):
                _read_sequence(collector, path)
    return collector.build_datasets()


def _read_sequence(collector: BoxCollector, path: Path) -> None:
    file_index = collector.file_index
    directory = path.parent.parent if path.parent.name.lower() == "gt" else path.parent
    class_list = find_path(path.parent, "labels.txt")
    class_names = read_lines(class_list) if class_list else None
    collector.dataset.classes = dict(enumerate(class_names or ()))
    boxes_by_frame: dict[int, list[LabeledBox]] = defaultdict(list)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := list(filter(None, _SEPARATOR.split(line))):
            with collector.catch_errors(path, f"line {line_number}"):
                if ";" in line and "," in line:
                    raise ValueError("numbers must have a decimal point, not a decimal comma")
                boxes_by_frame[int(parse_number(fields[0]))] += _parse_row(fields, class_names)
    frames = _number_frames(collector, directory)
    # Extracted frames are often numbered from 0. Datumaro writes such numbers to gt.txt unchanged.
    if 0 in frames and 0 not in boxes_by_frame and not (class_list and frames[0].stem.isdecimal()):
        frames = {number + 1: image for number, image in frames.items()}
    components, split = file_index.get_components(path), file_index.get_split(path)
    # MOT17 has three copies of each video, one per public detector.
    sequence = re.sub(r"-(dpm|frcnn|sdp)\b", "", "/".join(components)) or path.name
    for number, image in frames.items():
        record = ImageRecord(image, split, path, sequence=sequence)
        collector.add(record, boxes_by_frame.pop(number, []))
    for number in boxes_by_frame:
        message = f"frame {number}: listed in {path}, but there is no such image"
        collector.issues.add_skipped(message, split)


def _parse_row(fields: list[str], class_names: list[str] | None) -> list[LabeledBox]:
    if len(fields) < 6:
        raise ValueError("expected the frame, track, left, top, width and height")
    box = parse_xywh(fields[2:6], origin=0 if class_names else 1)
    is_target = len(fields) < 7 or parse_number(fields[6]) != 0
    # MOT15 has 10 columns, of which the last three are world coordinates.
    has_class = len(fields) in (8, 9) or (class_names and len(fields) > 9)
    class_id = parse_number(fields[7]) if has_class else -1
    class_id = 1 if class_id == -1 else class_id
    if not is_target:
        return [build_ignore_region(box)] if class_names or class_id in IGNORED_CLASS_IDS else []
    if class_id not in range(1, len(class_names or CLASSES) + 1):
        raise ValueError(
            f"class id {fields[7]} is not between 1 and {len(class_names or CLASSES)}, the number "
            f"of classes in {'labels.txt' if class_names else 'MOTChallenge'}"
        )
    return [LabeledBox((class_names or CLASSES)[int(class_id) - 1], box)]


def _number_frames(collector: BoxCollector, directory: Path) -> dict[int, Path]:
    """Return the images of the sequence in `directory`, by the last number in their names."""
    image_directories = [find_path(directory, "img1") or directory]
    if image_directories[0] not in collector.images_by_directory:
        image_directories = sorted(path for path in directory.iterdir() if path.is_dir())
    frames: dict[int, Path] = {}
    for image_directory in image_directories:
        for image in collector.images_by_directory.get(image_directory, ()):
            numbers = re.findall(r"\d+", image.stem)
            if numbers and (first := frames.setdefault(int(numbers[-1]), image)) != image:
                raise ValueError(f"{first} and {image} have the same frame number")
    return frames


READER = Reader(
    name="mot", task="detection", description="MOT boxes", read=index_mot, path_suffixes=(".txt",)
)
