"""Protection of an output directory from concurrent runs, and of the user's files in it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from clipgap.errors import UserError, format_names
from clipgap.utils.files import write_atomically
from clipgap.utils.rank import is_main_process
from clipgap.utils.signatures import SIGNATURE, is_clipgap_file


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise `UserError` if it is locked. Not reentrant."""
    with _hold_lock(directory / ".lock", directory):
        yield


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Lock a single output file, or raise `UserError` if it is locked."""
    lock_path = path.parent / f".lock.{path.name}"
    with _hold_lock(lock_path, path):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_path.unlink()


@contextmanager
def _hold_lock(lock_path: Path, output: Path) -> Iterator[None]:
    lock = FileLock(lock_path, timeout=0)
    try:
        if is_main_process():
            lock.acquire()
    except Timeout as error:
        raise UserError(f"Another run has locked {output}. Choose another --output.") from error
    except OSError as error:
        directory = lock_path.parent
        raise UserError(f"Cannot write to the output directory {directory}: {error}") from error
    try:
        yield
    finally:
        lock.release()


def check_outside_inputs(directory: Path, inputs: Iterable[Path], kind: str) -> None:
    """Raise `UserError` if `directory` is inside any of `inputs`, which `kind` describes."""
    for path in inputs:
        if directory.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"The output directory {directory} is inside the {kind} {path}, which is never "
                "written to. Choose another with --output."
            )


def check_outputs(paths: Iterable[Path]) -> None:
    """Raise `UserError` if any of `paths` exists and is not a file that clipgap wrote.

    Call this before the work starts, with every file that the work may replace or delete. To be
    recognized later, an image must be written by `save_image`, a video must have SIGNATURE as its
    "comment" metadata, and predictions.json must start with the field `"generator": SIGNATURE`.
    """
    read_listed_outputs = cache(_read_listed_outputs)
    try:
        conflicts = [
            str(path)
            for path in paths
            if os.path.lexists(path)
            and not is_clipgap_file(path)
            and not any(path in read_listed_outputs(parent) for parent in path.parents)
        ]
    except OSError as error:
        raise UserError(f"Cannot read an existing output file: {error}") from error
    if conflicts:
        pronoun = "it" if len(conflicts) == 1 else "them"
        raise UserError(
            f"{format_names(conflicts)} would be overwritten, but clipgap did not write {pronoun}. "
            f"Move {pronoun}, or choose another --output."
        )


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Write `image` atomically as a JPEG or PNG file with SIGNATURE. `options` are Pillow's."""
    png_text = PngInfo()
    png_text.add_text("Comment", SIGNATURE)
    with write_atomically(path, durable=False) as partial_path:
        image.save(partial_path, comment=SIGNATURE, pnginfo=png_text, **options)


def _read_listed_outputs(directory: Path) -> set[Path]:
    """Return the files in the predictions.json of an earlier release, which did not sign them."""
    listing = directory / "predictions.json"
    if not os.access(listing, os.R_OK) or not is_clipgap_file(listing):
        return set()
    with listing.open(encoding="utf-8", errors="replace") as lines:
        if SIGNATURE in lines.readline():
            return set()
        field = re.compile(r'"(?:picture|video|label_map)": ("(?:[^"\\]|\\.)*")')
        return {directory / json.loads(name) for line in lines for name in field.findall(line)}
