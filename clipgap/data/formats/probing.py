"""Finding a format's label files by their names and content."""

import json
import re
from pathlib import Path
from typing import Any

from clipgap.data.formats.file_index import FileIndex, strip_image_suffix
from clipgap.errors import UserError

PROBE_BYTES = 2**14
PROBE_FILE_COUNT = 5  # Per directory.


def read_head(path: Path, byte_count: int = PROBE_BYTES) -> str:
    """Return the start of a file as text, without leading whitespace, or "" if it is unreadable."""
    try:
        with path.open("rb") as file:
            return file.read(byte_count).decode("utf-8-sig", "replace").lstrip()
    except OSError:
        return ""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. Fix or remove it.") from error


def is_per_image_file(file_index: FileIndex, path: Path) -> bool:
    """Return True if `path` is named after an image, as in `a.txt` or `a.jpg.txt`."""
    return file_index.has_image(path.stem) or file_index.has_image(strip_image_suffix(path.stem))


def find_multi_image_files(
    file_index: FileIndex, label_file: Path | None, suffix: str, signature: re.Pattern[str]
) -> list[Path]:
    """Return the files whose start contains `signature`: `label_file`, or all with `suffix`."""
    paths = (path for path in file_index.files[suffix] if not is_per_image_file(file_index, path))
    return [
        path
        for path in ([label_file] if label_file else paths)
        if signature.search(read_head(path))
    ]
