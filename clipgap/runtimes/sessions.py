"""Inference sessions for exported files, on CPU.

Importing `clipgap` disables the telemetry of both runtimes, so they are safe to import here.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import numpy as np

from clipgap.errors import UserError
from clipgap.runtimes.files import is_onnx_file, read_metadata
from clipgap.runtimes.metadata import ExportMetadata

THRESHOLD_CONSTANT = "threshold"  # The score threshold in a detector's dynamic graph.


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    thread_count: int | None = None  # In all streams together. None selects `get_thread_count()`.
    stream_count: int = 1  # The number of threads that will call `run` concurrently.
    batch_size: int | None = None  # Fixes the batch axis of a static graph, which is faster.
    score_threshold: float | None = None  # Replaces THRESHOLD_CONSTANT.


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which also limits PyTorch, or else the number of usable CPUs."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return (int(limit) if limit.isdecimal() else 0) or os.process_cpu_count() or 1


class Session(ABC):
    """A loaded graph. `run` is thread-safe, and releases the GIL."""

    runtime: ClassVar[str]
    output_names: list[str]

    def __init__(self, path: Path, metadata: ExportMetadata, options: SessionOptions) -> None:
        self.path, self.metadata = path, metadata
        with self._convert_errors("load"):
            self._load(options, options.thread_count or get_thread_count())

    def run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Map uint8 RGB [H, W, 3], or [N, H, W, 3] for a static graph, to the outputs by name."""
        with self._convert_errors("run"):
            outputs = self._infer(np.ascontiguousarray(pixels))
        return dict(zip(self.output_names, outputs, strict=True))

    @abstractmethod
    def _load(self, options: SessionOptions, thread_count: int) -> None: ...

    @abstractmethod
    def _infer(self, pixels: np.ndarray) -> list[np.ndarray]: ...

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            reason = " ".join(str(error).split())
            raise UserError(f"{self.runtime} cannot {action} {self.path}: {reason}") from error


class OnnxRuntimeSession(Session):
    runtime = "onnxruntime"

    def _load(self, options: SessionOptions, thread_count: int) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4  # Errors are raised.
        # The streams share one pool, and each calling thread works too.
        settings.intra_op_num_threads = max(1, thread_count - options.stream_count + 1)
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if options.score_threshold is not None:
            value = np.array(options.score_threshold, np.float32)
            self._threshold = onnxruntime.OrtValue.ortvalue_from_numpy(value)  # Must stay alive.
            settings.add_initializer(THRESHOLD_CONSTANT, self._threshold)
        self._session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])
        self.output_names = [output.name for output in self._session.get_outputs()]

    def _infer(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self.metadata.input_name: pixels})


class OpenVinoSession(Session):
    runtime = "openvino"

    def _load(self, options: SessionOptions, thread_count: int) -> None:
        import openvino

        core = openvino.Core()
        model = core.read_model(self.path)
        self.output_names = [output.any_name for output in model.outputs]  # Compiling adds aliases.
        if options.batch_size and self.metadata.input_size:
            model.reshape([options.batch_size, *self.metadata.input_size, 3])
        if options.score_threshold is not None:
            nodes = [x for x in model.get_ops() if x.friendly_name == THRESHOLD_CONSTANT]
            if not nodes:
                raise ValueError("its score threshold is fixed")
            value = openvino.opset13.constant(np.array(options.score_threshold, np.float32))
            nodes[0].output(0).replace(value.output(0))
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16 or f16 if the CPU has them.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": options.stream_count,
            "ENABLE_CPU_PINNING": False,  # Decoding and encoding share the cores.
        }
        self._model = core.compile_model(model, "CPU", {k: str(v) for k, v in properties.items()})
        self._thread_state = threading.local()

    def _infer(self, pixels: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._model.create_infer_request()
        return list(self._thread_state.request.infer([pixels], share_inputs=True).to_tuple())


SESSION_CLASSES = {x.runtime: x for x in (OpenVinoSession, OnnxRuntimeSession)}


def load_session(
    path: Path, metadata: ExportMetadata, runtime: str, options: SessionOptions
) -> Session:
    """Load a file whose `metadata` was read. "auto" selects the fastest runtime that loads it."""
    candidates = list(SESSION_CLASSES) if is_onnx_file(path) else ["openvino"]
    if runtime not in ("auto", *candidates):
        raise UserError(
            f"runtime is {runtime!r}, but must be {' or '.join(candidates)} for {path}."
        )
    if runtime == "openvino" and metadata.task == "detection" and not metadata.settings:
        raise UserError(
            f"{path} was exported by an earlier release, whose detectors return no boxes in "
            "OpenVINO. Use onnxruntime, or export the model again."
        )
    if runtime != "auto":
        candidates = [runtime]
    elif is_onnx_file(path) and metadata.graph == "dynamic":
        candidates = ["onnxruntime"]
    if not (installed := [name for name in candidates if find_spec(name)]):
        raise UserError(f"{path} needs {' or '.join(candidates)}, which is not installed.")
    for name in installed[:-1]:
        with suppress(UserError):
            return SESSION_CLASSES[name](path, metadata, options)
    return SESSION_CLASSES[installed[-1]](path, metadata, options)


def open_session(
    path: Path, runtime: str = "auto", options: SessionOptions | None = None
) -> Session:
    """Load an .onnx or .xml file in `runtime`: "openvino", "onnxruntime" or "auto"."""
    return load_session(path, read_metadata(path), runtime, options or SessionOptions())
