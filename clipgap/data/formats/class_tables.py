"""The files that name the ids or the colors of a dataset's label maps."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clipgap.data.formats.file_index import DatasetIndex, FileIndex, read_class_list, read_lines
from clipgap.data.formats.label_maps import BLENDED_COLOR_ID, MAX_LABEL_ID, WHITE, ColorTable
from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name

ID_TABLE_FILES = ("_classes.csv",)  # Roboflow
COLOR_TABLE_FILES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "label_class_dict.csv")
VOID_NAMES = ("void", "ignore", "ignored")
VOID_COLORS = (0x000000, 0xE0E0C0)  # Of CamVid and of VOC. "void" also names a type of defect.
_INTEGER = re.compile(r"[-+]?\d+(?:[.,]0+)?")
_NUMBER_CELL = re.compile(r"(^|[,;|:\t])\s*\d+\s*([,;|:\t]|$)")  # No title or header has one.
_COLUMN_NAME = re.compile(r"(?i)\bpixel value\b")
_CHANNELS = r'[\s,;"]+'.join(rf"(?P<{channel}>\d+)(?:\.0+)?" for channel in "rgb")
_TEXT_ROWS = (
    re.compile(rf'"?(?P<name>[^:]+?)\s*[:\t]\s*{_CHANNELS}\s*(:.*)?'),  # CVAT: name:r,g,b::
    re.compile(rf'"?{_CHANNELS}[\s,;"]+(?P<name>[^\t"]+).*'),  # CamVid: r g b name
)

# A class name, and its id or the three channels of its color.
type Row = tuple[str, tuple[int, ...]]


@dataclass
class LabelMapIndex(DatasetIndex):
    """A segmentation dataset, with what its files declare about the pixel values."""

    ignored_ids: frozenset[int] = frozenset()
    colors: ColorTable = ()
    is_standard: bool = False  # A published specification fixes `classes` and `ignored_ids`.


def read_class_table(file_index: FileIndex, dataset: LabelMapIndex) -> None:
    """Set the class names of `dataset`, and its colors if a table has them."""
    try:
        if color_rows := _read_table(file_index.find_files(*COLOR_TABLE_FILES), 3):
            _set_colors(dataset, color_rows)
        else:
            id_rows = _read_table(file_index.find_files(*ID_TABLE_FILES), 1)
            dataset.classes = read_class_list(file_index) | {i: name for name, (i,) in id_rows}
    except UserError as error:
        dataset.issues.errors.append(str(error))


def _set_colors(dataset: LabelMapIndex, rows: list[Row]) -> None:
    """Number the classes in table order, which is also the order of CVAT's indexed masks."""
    colors, ignored_ids = {}, {BLENDED_COLOR_ID}
    for class_id, (name, channels) in enumerate(rows):
        color = int.from_bytes(channels)
        colors[color] = class_id
        if normalize_name(name) in VOID_NAMES and color in VOID_COLORS and len(rows) > 2:
            ignored_ids.add(class_id)
        else:
            dataset.classes[class_id] = name
    dataset.colors, dataset.ignored_ids = tuple(sorted(colors.items())), frozenset(ignored_ids)


def _read_table(paths: list[Path], number_count: int) -> list[Row]:
    """Return the distinct rows of all `paths`: exports have one table in each split."""
    names: dict[tuple[int, ...], tuple[str, Path]] = {}
    max_number = WHITE if number_count > 1 else MAX_LABEL_ID
    for path in paths:
        for name, numbers in _read_rows(path, number_count):
            value = ",".join(map(str, numbers))
            if not all(0 <= number <= max_number for number in numbers):
                raise UserError(f"{path}: {name} has the value {value}, outside 0 to {max_number}.")
            first_name, first_path = names.setdefault(numbers, (name, path))
            if normalize_name(first_name) != normalize_name(name):
                raise UserError(
                    f"The pixel value {value} is {first_name} in {first_path}, but {name} in "
                    f"{path}. Give each value one name."
                )
    return [(name, numbers) for numbers, (name, _) in names.items()]


def _read_rows(path: Path, number_count: int) -> list[Row]:
    """Parse every line after the header. Raise `UserError` for a malformed one."""
    lines = [line for line in read_lines(path) if line[0] != "#" and line.strip(',;|\t" ')]
    if path.suffix.lower() == ".csv":
        candidates = (_parse_csv(lines, delimiter, number_count) for delimiter in ",;\t|")
        rows = min(candidates, key=lambda rows: rows.count(None))
    else:
        rows = list(map(_parse_text_row, lines))
        if not any(rows):  # Detection tools write a labelmap.txt without colors.
            return []
    columns = "name, r, g and b" if number_count > 1 else "a pixel value and a name"
    if not any(rows):
        raise UserError(f"{path} has no row with {columns}.")
    header_length = next(i for i, line in enumerate(lines) if rows[i] or _NUMBER_CELL.search(line))
    # A line below the column names is a row, even if it has no number.
    header_ends = (i + 1 for i in range(header_length) if _COLUMN_NAME.search(lines[i]))
    header_length = max(header_ends, default=header_length)
    if None in rows[header_length:]:
        line = lines[rows.index(None, header_length)]
        raise UserError(f"{path}: the row {line!r} must have {columns}.")
    return list(filter(None, rows))


def _parse_text_row(line: str) -> Row | None:
    match = next(filter(None, (pattern.fullmatch(line) for pattern in _TEXT_ROWS)), None)
    return (match["name"], tuple(int(match[channel]) for channel in "rgb")) if match else None


def _parse_csv(lines: list[str], delimiter: str, number_count: int) -> list[Row | None]:
    """Return a row for each line, or None where it is a title, the header or malformed."""
    rows: list[Row | None] = []
    channel_columns: list[int] = []
    for line in lines:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in cells]
        header = [{"red": "r", "green": "g", "blue": "b"}.get(c, c) for c in map(str.lower, cells)]
        if number_count > 1 and set("rgb") <= set(header):
            channel_columns = list(map(header.index, "rgb"))
        rows.append(_parse_cells(cells, channel_columns, number_count))
    return rows


def _parse_cells(cells: Sequence[str], columns: list[int], number_count: int) -> Row | None:
    """Read the numbers from `columns`, by default the first that hold integers."""
    integer_columns = [column for column, cell in enumerate(cells) if _INTEGER.fullmatch(cell)]
    columns = columns or integer_columns[:number_count]
    names = [cell for column, cell in enumerate(cells) if cell and column not in columns]
    if not names or len(set(columns) & set(integer_columns)) < number_count:
        return None
    name = min(names, key=lambda name: bool(_INTEGER.fullmatch(name)))  # Not an index column.
    return name, tuple(int(re.split("[.,]", cells[column])[0]) for column in columns)
