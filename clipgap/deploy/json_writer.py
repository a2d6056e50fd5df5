"""Incremental JSON output, so that memory usage does not grow with the length of a video."""

import json
from typing import Any, TextIO


class StreamingJsonWriter:
    """Write nested JSON objects incrementally.

    Each open object ends with an open list, which accepts items or another such object.
    """

    def __init__(self, file: TextIO) -> None:
        self._file, self._depth, self._separator = file, 0, ""

    def begin_object(self, fields: dict[str, Any], key: str) -> None:
        """Open an object containing `fields`, followed by an open list under `key`."""
        self._write_element(_to_json(fields | {key: []}).removesuffix("]}"))
        self._depth, self._separator = self._depth + 1, "\n"

    def write_item(self, item: dict[str, Any]) -> None:
        """Append `item` to the open list."""
        self._write_element(_to_json(item))

    def begin_next_list(self, key: str) -> None:
        """Close the open list and open another under `key` in the same object."""
        self._file.write(f"\n], {_to_json(key)}: [")
        self._separator = "\n"

    def end_object(self) -> None:
        """Close the open list and its object."""
        self._file.write("\n]}")
        self._depth, self._separator = self._depth - 1, ",\n"

    def finish(self, fields: dict[str, Any]) -> None:
        """Close all nested objects, then append `fields` to the root object and close it."""
        while self._depth > 1:
            self.end_object()
        self._file.write(f"\n], {_to_json(fields)[1:]}\n")

    def _write_element(self, text: str) -> None:
        self._file.write(self._separator + text)
        self._separator = ",\n"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
