"""ultralytics' nano detectors with random weights, exported and run by ultralytics' own code.

ultralytics is AGPL-licensed and is not a dependency: install it only to run `detect_realtime`.
"""

import logging
import os
import tempfile
from contextlib import chdir, contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

from benchmarks import random_nano
from clipgap.errors import UserError

# Each architecture, and whether to export its NMS-free head.
PEERS = [("yolov8n", False), ("yolo26n", False), ("yolo26n", True)]
EXPORT_FORMATS = {"openvino": "openvino", "onnxruntime": "onnx"}


def import_ultralytics(config_directory):
    """Import it offline, without analytics or package installs, and without touching $HOME.

    Return its version.
    """
    if not find_spec("ultralytics"):
        raise UserError(
            "detect_realtime needs ultralytics: run `pip install --no-deps --target DIR "
            "ultralytics ultralytics-thop polars psutil requests`, and add DIR to PYTHONPATH."
        )
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    os.environ["YOLO_CONFIG_DIR"] = str(config_directory)
    import onnxruntime
    import ultralytics

    logging.getLogger().setLevel(logging.ERROR)  # The advice of onnxruntime's quantizer.
    onnxruntime.set_default_logger_severity(3)  # Its int8 files have unused constants.
    ultralytics.settings.update(sync=False)
    return ultralytics.__version__


def build_peer(name, class_count, frames, directory):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import yaml_model_load

    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(yaml_model_load(path.name) | {"nc": class_count}))
    torch.manual_seed(0)
    peer = YOLO(path, task="detect")
    random_nano.calibrate_batch_norm(peer.model, lambda images: peer.model(images / 255), frames)
    return peer


def export_peer(peer, runtime, precision, is_nms_free, data_path, directory):
    """Return the file in `directory`, which is exported unless an earlier run has done so."""
    if not directory.exists():
        options = {"quantize": 8, "data": str(data_path)} if precision == "int8" else {}
        options |= {"imgsz": list(random_nano.INPUT_SIZE), "nms": False if is_nms_free else None}
        if runtime == "onnxruntime":
            options["simplify"] = False  # It needs onnxslim. onnxruntime folds constants itself.
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging, chdir(staging):
            path = Path(peer.export(format=EXPORT_FORMATS[runtime], **options))
            Path("result").mkdir()
            path.move_into("result")
            Path("result").rename(directory)
    return next(directory.iterdir())


@contextmanager
def _configure_runtimes(thread_count):
    """Set the thread count, and fp32 arithmetic: OpenVINO would use bf16 on a CPU that has it."""
    import openvino  # After clipgap, which disables its telemetry.

    compile_model = openvino.Core.compile_model
    properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}

    def compile_with_properties(core, model, device_name, config):
        return compile_model(core, model, device_name, config | properties)

    with (
        mock.patch.object(openvino.Core, "compile_model", compile_with_properties),
        mock.patch("ultralytics.nn.backends.onnx.cpu_threads", return_value=thread_count),
    ):
        yield


def load_peer(path, frame, thread_count, choose_threshold):
    """Return functions that run the full path, which returns boxes, and the network alone.

    The first calls the predictor's three steps directly, which skips the per-call setup of
    `YOLO.predict`. `choose_threshold` maps the score of every candidate to a threshold.
    """
    from ultralytics import YOLO

    frames = [np.ascontiguousarray(frame[..., ::-1])]  # Its input is BGR.
    with _configure_runtimes(thread_count):
        peer = YOLO(path, task="detect")
        peer.predict(frames, device="cpu", iou=0.5, verbose=False)
    predictor = peer.predictor

    @torch.inference_mode()
    def detect_objects():
        images = predictor.preprocess(frames)
        (result,) = predictor.postprocess(predictor.inference(images), images, frames)
        return result.boxes.data

    with torch.inference_mode():
        images = predictor.preprocess(frames).clone()
        (outputs,) = predictor.inference(images)
    scores = outputs[:, 4] if predictor.model.end2end else outputs[4:].amax(dim=0)
    predictor.args.conf = choose_threshold(scores.numpy())
    return detect_objects, lambda: predictor.model.backend.forward(images)
