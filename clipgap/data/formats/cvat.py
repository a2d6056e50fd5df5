"""CVAT's XML 1.1 exports of a job, task or project, for images or for video."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from clipgap.data.formats.annotation import LabeledBox, compute_rotated_bounding_box, parse_number
from clipgap.data.formats.box_collector import (
    BoxCollector,
    Size,
    compute_ellipse_box,
    parse_corners,
    parse_xywh,
)
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, ImageRecord
from clipgap.data.formats.image_lists import parse_split
from clipgap.data.formats.json_labels import parse_class_name
from clipgap.data.formats.probing import find_multi_image_files
from clipgap.data.formats.voc import read_xml

_SIGNATURE = re.compile(r"(?s)<(\w+:)?annotations[\s>].*<(\w+:)?(version|meta|image|track)\b")


def index_cvat(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "CVAT XML")
    for path in find_multi_image_files(file_index, label_file, ".xml", _SIGNATURE):
        with collector.catch_errors(path):
            export = _Export(collector, path)
            export.add_images()
            export.add_tracks()
    return collector.build_datasets()


class _Export:
    """One XML file."""

    def __init__(self, collector: BoxCollector, path: Path) -> None:
        self.collector, self.path, self.root = collector, path, read_xml(path)
        # The elements of a project have a task_id. Those of a task or a job have none.
        self.tasks = {
            task.findtext("id"): task for task in self.root.findall("meta/project/tasks/task")
        }
        self.tasks[None] = next(
            iter(self.root.findall("meta/task") + self.root.findall("meta/job")), Element("task")
        )
        names = (name.text or "" for name in self.root.findall("meta/*/labels/label/name"))
        classes = dict.fromkeys([*collector.dataset.classes.values(), *map(str.strip, names)])
        collector.dataset.classes = dict(enumerate(filter(None, classes)))

    def add_images(self) -> None:
        for image in self.root.findall("image"):
            with self.collector.catch_errors(self.path, f"image {image.get('name')}"):
                boxes = [box for shape in image for box in self._parse_shape(shape, shape)]
                size = parse_number(image.get("width", 0)), parse_number(image.get("height", 0))
                task_id, subset = image.get("task_id"), image.get("subset")
                if record := self._find_record(image.attrib["name"], task_id, subset):
                    self.collector.add(record, boxes, size)

    def add_tracks(self) -> None:
        """Add the frames of the tracks, which list every interpolated shape."""
        videos: dict[tuple[str | None, str | None], dict[int, list[LabeledBox]]] = {}
        for track in self.root.findall("track"):
            key = track.get("task_id"), track.get("subset")
            boxes_by_frame = videos.setdefault(key, defaultdict(list))
            with self.collector.catch_errors(self.path, f"track {track.get('id')}"):
                for shape in track:
                    if shape.get("outside") != "1" and shape.tag != "attribute":
                        boxes = self._parse_shape(shape, track)
                        boxes_by_frame[int(shape.attrib["frame"])] += boxes
        for (task_id, subset), boxes_by_frame in videos.items():
            task, record = self.tasks.get(task_id, self.tasks[None]), None
            for frame, boxes in boxes_by_frame.items():
                if frame_record := self._find_record(f"frame_{frame:06}", task_id, subset, True):
                    self.collector.add(record := frame_record, boxes, self._read_frame_size(task))
            # A project renumbers its frames, so only a task's or a job's range is usable.
            if record and task_id is None:
                self._add_empty_frames(task, record, set(boxes_by_frame))

    def _add_empty_frames(self, task: Element, record: ImageRecord, labeled: set[int]) -> None:
        """Add the frames without shapes in the range of `task`, from the directory of `record`."""
        start, stop = int(task.findtext("start_frame") or 0), task.findtext("stop_frame")
        step = re.search(r"step\s*=\s*([1-9]\d*)", task.findtext("frame_filter") or "")
        frames = range(start, int(stop or max(labeled)) + 1, int(step[1]) if step else 1)
        for image in self.collector.images_by_directory[record.image.parent]:
            match = re.fullmatch(r"(?i)frame_(\d+)", image.stem)
            if match and int(match[1]) in frames and int(match[1]) not in labeled:
                empty_record = ImageRecord(image, record.split, self.path, sequence=record.sequence)
                self.collector.add(empty_record, [])

    def _read_frame_size(self, task: Element) -> Size:
        paths = ("original_size/width", "original_size/height")  # A job has them in <meta>.
        width, height = (task.findtext(p) or self.root.findtext(f"meta/{p}") for p in paths)
        return parse_number(width or 0), parse_number(height or 0)

    def _find_record(
        self, name: str, task_id: str | None, subset: str | None, is_frame: bool = False
    ) -> ImageRecord | None:
        task = self.tasks.get(task_id, self.tasks[None])
        split = parse_split(subset or task.findtext("subset") or "") or parse_split(self.path.stem)
        if subset and self.path.parent.joinpath("images", subset).is_dir():
            name = f"{subset}/{name}"
        record = self.collector.find_record(name, self.path, split)
        if record and (is_frame or task.findtext("mode") == "interpolation"):
            directories = self.collector.file_index.get_components(self.path)
            record.sequence = "/".join([*directories, self.path.name, task_id or ""])
        return record

    def _parse_shape(self, shape: Element, labeled_element: Element) -> list[LabeledBox]:
        values, degrees = shape.attrib, parse_number(shape.get("rotation") or 0)
        match shape.tag:
            case "box":
                box = parse_corners(values[key] for key in ("xtl", "ytl", "xbr", "ybr"))
                box = compute_rotated_bounding_box(box, degrees)
            case "polygon":
                box = parse_corners(re.split("[,;]", values["points"]))
            case "ellipse":
                x, y, *radii = (parse_number(values[key]) for key in ("cx", "cy", "rx", "ry"))
                box = compute_ellipse_box(x, y, radii[0], radii[1], degrees)
            case "mask":
                box = parse_xywh(values[key] for key in ("left", "top", "width", "height"))
            case _:
                self.collector.skip_shape(shape.tag, self.path)
                return []
        return [LabeledBox(parse_class_name(labeled_element.attrib["label"]), box)]


READER = Reader(
    name="cvat",
    task="detection",
    description="CVAT boxes",
    read=index_cvat,
    path_suffixes=(".xml",),
)
