"""Reading exported files, without following references to other files."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from clipgap.errors import UserError
from clipgap.runtimes.metadata import RT_INFO_SECTION, ExportMetadata

ONNX_SUFFIX, OPENVINO_SUFFIX = ".onnx", ".xml"


def is_exported_file(path: Path) -> bool:
    return path.suffix.lower() in (ONNX_SUFFIX, OPENVINO_SUFFIX)


def is_onnx_file(path: Path) -> bool:
    return path.suffix.lower() == ONNX_SUFFIX


def reject_exported_file(path: Path) -> None:
    if is_exported_file(path):
        raise UserError(
            f"{path} is an exported file, which only `predict`, `eval` and `Predictor` accept. "
            "Pass the model file (.safetensors) that it was exported from."
        )


def check_model_file_runtime(path: Path, runtime: str) -> None:
    if runtime not in ("auto", "pytorch"):
        raise UserError(
            f"runtime is {runtime!r}, but the model file {path} runs in pytorch. "
            "Convert it with `clipgap export` first."
        )


def list_model_files(path: Path) -> list[Path]:
    """Return the files that make up the model `path`: an OpenVINO IR has two."""
    return [path, path.with_suffix(".bin")] if path.suffix.lower() == OPENVINO_SUFFIX else [path]


def read_metadata(path: Path) -> ExportMetadata:
    """Read an .onnx or .xml file's metadata. Raise `UserError` unless the file is safe to load."""
    try:
        entries = _read_entries(path, (stat := path.stat()).st_ino, stat.st_ctime_ns, stat.st_size)
    except FileNotFoundError as error:
        raise UserError(f"There is no exported file {path}.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if not (weights_path := list_model_files(path)[-1]).is_file():
        raise UserError(f"{path} needs its weights in {weights_path}, which does not exist.")
    return ExportMetadata.from_entries(entries, path)


@lru_cache(4)
def _read_entries(path: Path, *file_version: int) -> dict[str, str]:
    """Cached, as parsing reads all the weights, and `eval` asks for one field at a time."""
    return _read_onnx_entries(path) if is_onnx_file(path) else _read_ir_entries(path)


def _read_onnx_entries(path: Path) -> dict[str, str]:
    import onnx  # Imported lazily: an .xml file does not need it.
    from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is corrupt, or is not an ONNX file.") from error
    if any(x.data_location == x.EXTERNAL or x.external_data for x in _iterate_tensors(model)):
        raise UserError(
            f"{path} refers to tensors in other files (ONNX external data), which are never "
            "loaded. `clipgap export` writes a single file."
        )
    return {entry.key: entry.value for entry in model.metadata_props}


def _iterate_tensors(message: Any) -> Iterator[Any]:
    """Yield every TensorProto in a message: also those in attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for child in value if descriptor.is_repeated else [value]:
                yield from _iterate_tensors(child)


def _read_ir_entries(path: Path) -> dict[str, str]:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is corrupt, or is not an OpenVINO file: {error}.") from error
    if root.tag != "net":
        raise UserError(f"{path} is not an OpenVINO file: its root element is <{root.tag}>.")
    return {x.tag: x.get("value", "") for x in root.iterfind(f"rt_info/{RT_INFO_SECTION}/*")}
