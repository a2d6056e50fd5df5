"""The reader that all formats with one text file per image share, except YOLO."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from clipgap.data.formats.annotation import LabeledBox
from clipgap.data.formats.box_collector import BoxCollector, group_by_directory
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, ImageRecord, read_text
from clipgap.data.formats.probing import PROBE_FILE_COUNT, is_per_image_file, read_head

NUMBER = r"(?>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"  # Atomic, so a mismatch is linear.
# A class name, which can have several words. None is a number, so no YOLO line starts with one.
NAME = rf"(?!{NUMBER}(?!\S))\S+(?: (?!{NUMBER}(?!\S))\S+)*"


@dataclass(frozen=True, kw_only=True)
class TextFormat:
    """A box format with one line per object.

    Attributes:
        name: The display name.
        header: Matches a line that has no object.
        row: Matches an object's line. Its groups are `name` and `values`, and optionally others.
        row_description: The fields of `row`, for error messages.
        build_box: Converts a match of `row`.
        get_reference: Returns the name or path of a label file's image.
        read_metadata: Updates the records from the dataset's other files.
    """

    name: str
    header: re.Pattern[str] | None = None
    row: re.Pattern[str]
    row_description: str
    build_box: Callable[[re.Match[str]], LabeledBox]
    get_reference: Callable[[Path], str] = lambda path: path.stem
    read_metadata: Callable[[BoxCollector, list[ImageRecord]], None] | None = None

    def is_header(self, line: str) -> bool:
        return bool(self.header and self.header.match(line))

    def accepts(self, line: str) -> bool:
        return self.is_header(line) or bool(self.row.fullmatch(line))


def build_text_reader(*text_formats: TextFormat) -> Reader:
    """Return one reader for all of `text_formats`, so that each directory is probed only once."""

    def index_text_labels(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
        groups = list(group_by_directory(file_index.files[".txt"]).values())
        first_lines = [_read_first_lines(file_index, paths) for paths in groups]
        datasets = []
        for text_format in text_formats:
            votes = [sum(map(text_format.accepts, lines)) for lines in first_lines]
            # The majority vote tolerates invalid files, and accepts a directory of empty ones.
            selected = [
                (paths, vote_count)
                for paths, lines, vote_count in zip(groups, first_lines, votes, strict=True)
                if 2 * vote_count >= len(lines)
            ]
            if any(vote_count for _, vote_count in selected):
                paths = [path for group, _ in selected for path in group]
                datasets += _index_files(file_index, text_format, paths)
        return datasets

    return Reader(
        name="text",
        task="detection",
        description=f"{' or '.join(text_format.name for text_format in text_formats)} boxes",
        read=index_text_labels,
    )


def _read_first_line(path: Path) -> str:
    return next(iter(read_head(path).splitlines()), "").strip()


def _read_first_lines(file_index: FileIndex, paths: list[Path]) -> list[str]:
    lines = (_read_first_line(path) for path in paths if is_per_image_file(file_index, path))
    return list(islice(filter(None, lines), PROBE_FILE_COUNT))


def _index_files(
    file_index: FileIndex, text_format: TextFormat, paths: list[Path]
) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, text_format.name)
    sources = [
        (path, text_format.get_reference(path))
        for path in paths
        if is_per_image_file(file_index, path) or text_format.accepts(_read_first_line(path))
    ]
    records = file_index.pair_labels(sources, collector.issues)
    for record in records:
        boxes = []
        with collector.catch_errors(record.source):
            for line_number, line in enumerate(read_text(record.source).splitlines(), 1):
                if (line := line.strip()) and not text_format.is_header(line):
                    with collector.catch_errors(record.source, f"line {line_number}"):
                        if not (match := text_format.row.fullmatch(line)):
                            raise ValueError(f"expected {text_format.row_description}")
                        boxes.append(text_format.build_box(match))
        collector.add(record, boxes)
    if text_format.read_metadata:
        text_format.read_metadata(collector, records)
    return collector.build_datasets()
