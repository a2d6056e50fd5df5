"""CSV files with one box per row, in pixels: TensorFlow's with a header, and RetinaNet's without.

Roboflow exports both. A row that has only an image name marks an image without objects.
"""

import csv
import io
import re
from collections import defaultdict
from pathlib import Path

from clipgap.data.formats.annotation import LabeledBox, parse_number
from clipgap.data.formats.box_collector import BoxCollector, Size
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, read_text, strip_image_suffix
from clipgap.data.formats.json_labels import parse_class_name
from clipgap.data.formats.path_names import parse_split
from clipgap.data.formats.probing import read_head

CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
RETINANET_COLUMNS = ["filename", *CORNER_COLUMNS, "class"]  # Also the required columns.
# Keys are in lowercase and without separators.
COLUMN_ALIASES = {
    **dict.fromkeys(("file", "filepath", "path", "image", "imagename", "imagepath"), "filename"),
    **dict.fromkeys(("label", "classname", "labelname", "category"), "class"),
    **dict(zip(("x1", "y1", "x2", "y2"), CORNER_COLUMNS, strict=True)),
    **{"imagewidth": "width", "imageheight": "height", "confidence": "score"},
}
PROBE_LINE_COUNT = 10  # A spreadsheet can have a title above the header.
SUFFIXES = (".csv", ".tsv")
_BLANK_LINE = re.compile(r"[\s,;|]*|sep=.?")  # Excel reads the delimiter from a `sep=` line.


def index_csv(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "CSV")
    paths = [path for suffix in SUFFIXES for path in file_index.files[suffix]]
    for path in [label_file] if label_file else paths:
        if layout := _detect_layout(path):
            with collector.catch_errors(path):
                try:
                    _read_rows(collector, path, *layout)
                except csv.Error as error:
                    raise ValueError(error) from error
    return collector.build_datasets()


def _detect_layout(path: Path) -> tuple[str, list[str], list[str]] | None:
    """Return the delimiter, the column names, and the fields of the header line if there is one."""
    lines = [line for line in read_head(path).splitlines() if not _BLANK_LINE.fullmatch(line)]
    for line_index, line in enumerate(lines[:PROBE_LINE_COUNT]):
        for delimiter in ",;\t|":
            row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
            fields = [field.strip() for field in row]
            names = [re.sub(r"[\W_]", "", field.lower()) for field in fields]
            columns = [COLUMN_ALIASES.get(name, name) for name in names]
            if set(RETINANET_COLUMNS) <= set(columns):
                # A file with scores holds predictions.
                return None if "score" in columns else (delimiter, columns, fields)
            # After an unknown header, the columns could be x, y, width and height.
            if line_index == 0 and len(fields) > 5 and not any(fields[6:]):
                has_box = all(re.fullmatch(r"[-+.,\deE]*", field) for field in fields[1:5])
                if has_box and strip_image_suffix(fields[0]) != fields[0]:
                    return delimiter, RETINANET_COLUMNS, []
    return None


def _read_rows(
    collector: BoxCollector, path: Path, delimiter: str, columns: list[str], header: list[str]
) -> None:
    boxes_by_image: dict[str, list[LabeledBox]] = defaultdict(list)
    metadata: dict[str, tuple[Size, str]] = {}
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=delimiter, skipinitialspace=True)
    rows = [([field.strip() for field in row], reader.line_num) for row in reader]
    start = next((i for i, (fields, _) in enumerate(rows) if header and fields == header), 0)
    for fields, line_number in rows[start:]:
        # Concatenated files repeat the header.
        if fields == header or _BLANK_LINE.fullmatch("".join(fields)):
            continue
        with collector.catch_errors(path, f"line {line_number}"):
            if any(fields[len(columns) :]):
                raise ValueError(f"expected {len(columns)} fields, got {len(fields)}")
            row = defaultdict(str, zip(columns, fields, strict=False))
            size = _parse_decimal(row["width"] or "0"), _parse_decimal(row["height"] or "0")
            if not (name := " ".join(row["filename"].split())):
                raise ValueError("the file name is empty")
            metadata[name] = size, parse_split(row["split"] or path.stem)
            if any(row[column] for column in CORNER_COLUMNS):
                boxes_by_image[name].append(_parse_box(row))
    is_relative = all(max(box.box) <= 1 for boxes in boxes_by_image.values() for box in boxes)
    for name, (size, split) in metadata.items():
        with collector.catch_errors(path):
            if record := collector.find_record(name, path, split):
                collector.add(record, boxes_by_image[name], size, is_relative)


def _parse_box(row: dict[str, str]) -> LabeledBox:
    left, top, right, bottom = box = [_parse_decimal(row[column]) for column in CORNER_COLUMNS]
    if right < left or bottom < top:  # Most likely, the last two columns are a width and a height.
        raise ValueError(f"{box} is not {', '.join(CORNER_COLUMNS)}")
    return LabeledBox(parse_class_name(row["class"]), box)


def _parse_decimal(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma."""
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise ValueError(f"the comma in {text!r} could separate decimals or thousands")
    return parse_number(text.replace(",", "."))


READER = Reader(
    name="csv", task="detection", description="CSV boxes", read=index_csv, path_suffixes=SUFFIXES
)
