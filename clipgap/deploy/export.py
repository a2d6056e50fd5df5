"""Export to ONNX or OpenVINO, with verification of the exported file against PyTorch."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from clipgap.data.catalog import cache_scans
from clipgap.deploy.exporting import calibration, verification
from clipgap.deploy.exporting.dynamic_graph import trace_dynamic_graph
from clipgap.deploy.exporting.formats import stage_files, write_model
from clipgap.deploy.predictor import Predictor
from clipgap.engine.export_wrapper import ExportWrapper, StaticGraph
from clipgap.errors import UserError
from clipgap.runtimes.exported_model import ExportedModel
from clipgap.runtimes.files import (
    ONNX_SUFFIX,
    OPENVINO_SUFFIX,
    is_onnx_file,
    list_model_files,
    reject_exported_file,
)
from clipgap.runtimes.metadata import ExportMetadata
from clipgap.runtimes.pipelines import build_pipeline
from clipgap.utils.output_directory import check_outputs, lock_file

logger = logging.getLogger(__name__)
SUFFIXES = {"onnx": ONNX_SUFFIX, "openvino": OPENVINO_SUFFIX}  # By format.
PRECISIONS = ("fp32", "fp16", "int8")
MIN_INPUT_SIDE, MAX_INPUT_SIDE = 32, 8192
MAX_FILE_BYTES = 2**31  # The protobuf size limit.
RUNTIME_VALUES = {"MODEL.DEVICE": "cpu", "RUN.PRECISION": "fp32"}


def export(
    weights: str | Path,
    path: str | Path,
    *,
    format: str | None = None,
    input_size: Sequence[int] | None = None,
    precision: str = "fp32",
    data: Mapping[str, str | Path] | None = None,
    threshold: float | None = None,
    overrides: Sequence[Any] = (),
) -> Path:
    """Export a model file. Write `path` only if its outputs in its runtime match PyTorch's.

    `format` defaults to that of the suffix of `path`. `input_size` (height, width) selects a static
    graph. For int8, `data` maps names to the datasets that replace the model's training sets.
    """
    path = Path(path)
    _check_format(path, format)
    _check_options(input_size, precision, data)
    check_outputs(list_model_files(path))
    predictor = _load_model(Path(weights), threshold, overrides)
    wrapper = predictor.task.export_wrapper(predictor.cfg, predictor.model)
    wrapper = wrapper.eval().requires_grad_(False)
    graph = wrapper.build_static_graph()
    size = _choose_input_size(wrapper, graph, path, input_size, precision)
    with safe_open(weights, framework="pt") as model_file:
        metadata = ExportMetadata(
            task=predictor.cfg.RUN.TASK,
            classes=list(predictor.class_names),
            input_size=size,
            precision=precision,
            model=model_file.metadata(),
            settings=wrapper.build_settings(),
        )
    with lock_file(path):
        if graph and size:
            _export_static_graph(graph.eval(), size, metadata, path, data or {})
        else:
            _export_dynamic_graph(wrapper, predictor, metadata, path)
    return path


def _check_format(path: Path, format: str | None) -> None:
    if format not in (None, *SUFFIXES):
        raise UserError(f"format is {format!r}, but must be {' or '.join(SUFFIXES)}.")
    suffixes = [SUFFIXES[format]] if format else list(SUFFIXES.values())
    if path.suffix.lower() not in suffixes:
        reason = f", as the format is {format}" if format else ""
        raise UserError(f"The output path {path} must end in {' or '.join(suffixes)}{reason}.")


def _check_options(input_size: Any, precision: str, data: Any) -> None:
    if precision not in PRECISIONS:
        raise UserError(f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}.")
    if data and not isinstance(data, Mapping):
        raise UserError(f"data is {data!r}, but must map each dataset's name to its path.")
    if data and precision != "int8":
        raise UserError(f"--data has no effect in {precision}: only int8 is calibrated.")
    if input_size is not None and not (
        np.shape(input_size) == (2,)
        and all(isinstance(x, Integral) for x in input_size)
        and MIN_INPUT_SIDE <= min(input_size) <= max(input_size) <= MAX_INPUT_SIDE
    ):
        raise UserError(
            f"The input size is {input_size!r}, but must be a height and a width, each an integer "
            f"from {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE}."
        )


def _load_model(weights: Path, threshold: float | None, overrides: Sequence[Any]) -> Predictor:
    reject_exported_file(weights)
    for key, value in zip(overrides[::2], overrides[1::2], strict=False):
        if RUNTIME_VALUES.get(key, value) != value:
            raise UserError(
                f"{key} {value} has no effect: export reads the model in fp32 on CPU, and "
                "--precision sets the file's precision. Remove it."
            )
    overrides = [*chain(*RUNTIME_VALUES.items()), *overrides]
    predictor = Predictor(weights, threshold=threshold, overrides=overrides)
    if weights.stat().st_size >= MAX_FILE_BYTES:
        raise UserError(f"{weights} exceeds 2 GB, the maximum size of an ONNX graph.")
    return predictor


def _choose_input_size(
    wrapper: ExportWrapper,
    graph: StaticGraph | None,
    path: Path,
    input_size: Sequence[int] | None,
    precision: str,
) -> tuple[int, int] | None:
    """Return the (height, width) of the static graph to export, or None for the dynamic graph."""
    option = "--input-size" if precision == "fp32" else f"--precision {precision}"
    is_required = input_size is not None or precision != "fp32"
    if graph is None:
        if is_required:
            raise UserError(
                f"{option} needs a static graph, which {wrapper.cfg.MODEL.META_ARCHITECTURE} "
                f"({wrapper.cfg.MODEL.WEIGHTS}) does not have. Export it in fp32 without "
                "--input-size, for images of any size."
            )
        return None
    if input_size is not None:
        graph.check_size(size := (int(input_size[0]), int(input_size[1])))
        return size
    default_size = graph.get_default_size()
    if is_required and not default_size:
        raise UserError(
            f"{option} needs a static graph, and the test size of {wrapper.cfg.MODEL.WEIGHTS} "
            "depends on the image. Pass --input-size HEIGHT WIDTH."
        )
    return default_size if is_required or not is_onnx_file(path) else None


def _export_dynamic_graph(
    wrapper: ExportWrapper, predictor: Predictor, metadata: ExportMetadata, path: Path
) -> None:
    image = verification.generate_test_image(*verification.TRACED_SIZE)
    model = trace_dynamic_graph(wrapper, image)
    with stage_files(path) as partial_path:
        write_model(model, partial_path, metadata, ())
        verification.verify_dynamic_graph(partial_path, wrapper, predictor)


def _export_static_graph(
    graph: StaticGraph,
    size: tuple[int, int],
    metadata: ExportMetadata,
    path: Path,
    data: Mapping[str, str | Path],
) -> None:
    # Imported lazily: onnxscript takes seconds to load.
    from clipgap.deploy.exporting.static_graph import capture_static_graph

    batches, validation_splits = [], []
    if metadata.precision == "int8":
        with cache_scans():
            cfg = calibration.build_data_config(graph.cfg, data, path)
            batches = calibration.load_calibration_batches(cfg, build_pipeline(metadata, path))
            validation_splits = calibration.load_validation_splits(cfg)
        logger.info(f"Calibrating on {len(batches)} training images.")
        test_batch = np.concatenate(batches[:2])  # int8 is accurate only on similar images.
    else:
        generators = verification.generate_test_image, verification.generate_empty_image
        test_batch = np.stack([generate(*size[::-1]) for generate in generators])
    logger.info(f"Exporting a static graph for inputs of height {size[0]} and width {size[1]}.")
    model = capture_static_graph(graph, size)
    with stage_files(path) as partial_path:
        write_model(model, partial_path, metadata, batches)
        verification.verify_static_graph(partial_path, graph, [test_batch, test_batch[:1]])
        for split in validation_splits:
            exported = ExportedModel(partial_path, verification.get_native_runtime(path))
            calibration.report_accuracy(cfg, graph.model, exported, split)
