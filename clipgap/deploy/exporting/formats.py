"""Converting an ONNX graph to the requested format and precision, and writing its files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx

from clipgap.deploy.exporting.precisions import convert_to_fp16, quantize
from clipgap.errors import UserError
from clipgap.runtimes.files import is_onnx_file, list_model_files
from clipgap.runtimes.metadata import ExportMetadata
from clipgap.utils.files import write_atomically
from clipgap.utils.signatures import SIGNATURE


@contextmanager
def stage_files(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose files replace those of `path` only if the block succeeds."""
    with ExitStack() as stack:
        partial_path, *weights_paths = (
            stack.enter_context(write_atomically(x)) for x in list_model_files(path)
        )
        yield partial_path
        # The .bin file is renamed first. An interruption must not leave the old .xml file with it.
        if weights_paths:
            path.unlink(missing_ok=True)


def write_model(
    model: onnx.ModelProto,
    path: Path,
    metadata: ExportMetadata,
    calibration_batches: Sequence[np.ndarray],
) -> None:
    """Write the fp32 `model` in the format of the suffix of `path`, and `metadata.precision`."""
    write_format = _write_onnx if is_onnx_file(path) else _write_openvino
    write_format(model, path, metadata, calibration_batches)


def _write_onnx(
    model: onnx.ModelProto, path: Path, metadata: ExportMetadata, batches: Sequence[np.ndarray]
) -> None:
    if metadata.precision == "fp16":
        convert_to_fp16(model)
    elif metadata.precision == "int8":
        model = quantize(model, batches)
    metadata.write_to_onnx(model)
    path.write_bytes(model.SerializeToString())


def _write_openvino(
    source: onnx.ModelProto, path: Path, metadata: ExportMetadata, batches: Sequence[np.ndarray]
) -> None:
    import openvino

    try:
        model = openvino.Core().read_model(source.SerializeToString())
    except Exception as error:  # Its conversion errors have no other common base class.
        reason = " ".join(str(error).split())
        raise UserError(
            f"OpenVINO cannot convert this model. Use --format onnx. {reason}"
        ) from error
    if metadata.precision == "int8":
        model = quantize(model, batches)
    metadata.write_to_openvino(model)
    try:
        openvino.save_model(model, path, compress_to_fp16=metadata.precision == "fp16")
    except RuntimeError as error:
        raise OSError(" ".join(str(error).split())) from error
    with list_model_files(path)[-1].open("ab") as weights_file:  # OpenVINO reads it by offsets.
        weights_file.write(SIGNATURE.encode())
