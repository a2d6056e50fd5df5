"""Self-describing safetensors files: models, stage results, features and predictions."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipgap.engine.migrations import FINGERPRINT_FIELD, FORMAT_VERSION, migrate_metadata
from clipgap.errors import UserError
from clipgap.runtimes.files import is_exported_file, read_metadata, reject_exported_file
from clipgap.utils.files import write_atomically


def build_header(kind: str) -> dict[str, str]:
    return {"format": f"clipgap {kind}", "format_version": str(FORMAT_VERSION)}


def parse_version(path: Path, header: Mapping[str, Any], kind: str) -> int:
    """Return the format version. Raise `UserError` for another kind of file or a newer version."""
    if header.get("format") != f"clipgap {kind}":
        raise UserError(f"{path} is not a clipgap {kind} file.")
    version = header.get("format_version")
    if version not in [str(number) for number in range(1, FORMAT_VERSION + 1)]:
        raise UserError(
            f"{path} has format version {version}, and this clipgap reads versions up to "
            f"{FORMAT_VERSION}. Upgrade clipgap."
        )
    return int(str(version))


def save_tensors(
    path: Path,
    kind: str,
    tensors: Mapping[str, Tensor],
    fingerprint: Mapping[str, Any],
    **fields: Any,
) -> None:
    """Write `tensors`, with `fingerprint` and each of `fields` as JSON in the metadata."""
    fields[FINGERPRINT_FIELD] = fingerprint
    metadata = {name: json.dumps(value) for name, value in fields.items()} | build_header(kind)
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as partial:
        save_file(on_cpu, partial, metadata)


def _read_header(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file, or of the model file behind an exported file."""
    if not is_exported_file(path):
        with safe_open(path, framework="pt") as file:
            return file.metadata() or {}
    if not (metadata := read_metadata(path).model):
        raise UserError(
            f"{path} was exported by an earlier release, and lacks its model's config. "
            "Export the model again."
        )
    return metadata


def read_field(path: Path, kind: str, name: str) -> Any:
    """Return one metadata field, migrated to the current format."""
    try:
        metadata = _read_header(path)
        version, header = parse_version(path, metadata, kind), build_header(kind)
        fields = {key: json.loads(text) for key, text in metadata.items() if key not in header}
        return migrate_metadata(fields, kind, version)[name]
    except FileNotFoundError as error:
        raise UserError(f"There is no {kind} file {path}.") from error
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is corrupt, or is not a clipgap {kind} file: {error}") from error


def read_fingerprint(path: Path, kind: str) -> dict[str, Any]:
    return read_field(path, kind, FINGERPRINT_FIELD)


def load_tensors(path: Path, kind: str) -> dict[str, Tensor]:
    reject_exported_file(path)
    read_fingerprint(path, kind)  # Validates the header.
    return load_file(path)
