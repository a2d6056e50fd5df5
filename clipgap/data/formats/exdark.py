"""ExDark's labels: IMAGE.txt in the bbGt format, and the splits in imageclasslist.txt.

A row has the class, left, top, width, height, an occlusion flag, the visible box, an ignore flag
and an angle. The coordinates are used unchanged.
"""

import re

from clipgap.data.formats.annotation import LabeledBox
from clipgap.data.formats.box_collector import BoxCollector, build_ignore_region, parse_xywh
from clipgap.data.formats.file_index import ImageRecord, read_lines, strip_image_suffix
from clipgap.data.formats.text_labels import NAME, NUMBER, TextFormat
from clipgap.utils.strings import normalize_name

# The codes in the last three columns of imageclasslist.txt.
_LIGHTING_NAMES = "low ambient object single weak strong screen window shadow twilight"
_LIGHTING = {str(code): name for code, name in enumerate(_LIGHTING_NAMES.split(), 1)}
_LOCATIONS = {"1": "indoor", "2": "outdoor"}
_SPLITS = {"1": "train", "2": "val", "3": "test"}


def _build_box(match: re.Match[str]) -> LabeledBox:
    values = match["values"].split()
    box = parse_xywh(values[:4])
    return build_ignore_region(box) if float(values[9]) else LabeledBox(match["name"], box)


def _read_image_list(collector: BoxCollector, records: list[ImageRecord]) -> None:
    records_by_stem = {normalize_name(record.image.stem): record for record in records}
    for path in collector.file_index.find_files("imageclasslist.txt"):
        with collector.catch_errors(path):
            for line in read_lines(path):
                name, *codes = line.rsplit(maxsplit=4)
                if record := records_by_stem.get(normalize_name(strip_image_suffix(name))):
                    try:
                        _, lighting, location, split = codes
                        record.split = _SPLITS[split]
                        record.attributes = {
                            "lighting": _LIGHTING[lighting],
                            "location": _LOCATIONS[location],
                        }
                    except KeyError, ValueError:
                        raise ValueError(
                            f"{line!r} must end in codes for class, lighting, location and split"
                        ) from None


TEXT_FORMAT = TextFormat(
    name="ExDark",
    header=re.compile(r"%\s*bbGt", re.IGNORECASE),
    row=re.compile(rf"(?P<name>{NAME})(?P<values>(?:\s+{NUMBER}){{10,11}})"),
    row_description="a class name and 11 numbers",
    build_box=_build_box,
    read_metadata=_read_image_list,
)
