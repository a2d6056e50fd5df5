"""Comparing an exported file, in its own runtime, with the PyTorch model."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from clipgap.demo.scenes import draw_scene
from clipgap.deploy.predictor import Predictor
from clipgap.engine.export_wrapper import ComparisonResult, ExportWrapper, StaticGraph
from clipgap.errors import UserError
from clipgap.runtimes.files import is_onnx_file
from clipgap.runtimes.sessions import Session, SessionOptions, open_session

logger = logging.getLogger(__name__)
TRACED_SIZE, SECOND_SIZE = (640, 360), (333, 517)  # Width and height.


def get_native_runtime(path: Path) -> str:
    return "onnxruntime" if is_onnx_file(path) else "openvino"


def generate_test_image(width: int, height: int) -> np.ndarray:
    rng = np.random.default_rng(width)
    scene = Image.fromarray((255 * draw_scene(rng)[0].clip(0, 1)).astype(np.uint8))
    return _add_noise(np.array(scene.resize((width, height))))


def generate_empty_image(width: int, height: int) -> np.ndarray:
    return _add_noise(np.full((height, width, 3), 16))


def _add_noise(pixels: np.ndarray) -> np.ndarray:
    """Add Gaussian noise: flat colors cause tied scores, which each runtime orders differently."""
    noise = np.random.default_rng(0).normal(0, 6, pixels.shape)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def verify_dynamic_graph(path: Path, wrapper: ExportWrapper, predictor: Predictor) -> None:
    """Raise `UserError` unless the file at `path` matches `predictor`, whose threshold changes."""
    second_image = generate_test_image(*SECOND_SIZE)
    cases: dict[float | None, dict[str, np.ndarray]] = {
        None: {
            "the traced size": generate_test_image(*TRACED_SIZE),
            "a second size": second_image,
            "an empty frame": generate_empty_image(854, 480),
        }
    }
    # A detector may return no detections on these images, or many, so test both extremes.
    if predictor.threshold_key:
        cases[0.0] = {"a threshold of 0": second_image}
        cases[1.0] = {"a threshold of 1": np.zeros((64, 64, 3), np.uint8)}
    for threshold, images in cases.items():
        options = SessionOptions(score_threshold=threshold)
        session = open_session(path, get_native_runtime(path), options)
        if threshold is not None:
            predictor.threshold = threshold
        for case, image in images.items():
            outputs = list(session.run(image).values())
            result = wrapper.compare_outputs(predictor(image), *outputs)
            if threshold == 0 and result.is_match and not outputs[0].size:
                raise UserError(
                    "The model detects nothing even at a threshold of 0, so its export cannot be "
                    "verified. No file was written."
                )
            _check_result(session, case, result)


@torch.no_grad()
def verify_static_graph(path: Path, graph: StaticGraph, batches: Sequence[np.ndarray]) -> None:
    """Raise `UserError` unless the file at `path` matches `graph` on `batches` [N, H, W, 3]."""
    session = open_session(path, get_native_runtime(path))
    for batch in batches:
        outputs = session.run(batch).values()
        for index, pixels in enumerate(batch):
            image, actual = torch.from_numpy(pixels).permute(2, 0, 1), [x[index] for x in outputs]
            result = graph.compare_outputs(image, actual, session.metadata.precision)
            _check_result(session, f"image {index + 1} of a batch of {len(batch)}", result)


def _check_result(session: Session, case: str, result: ComparisonResult) -> None:
    if not result.is_match:
        raise UserError(
            f"With {case}, {session.runtime} in {session.metadata.precision} differs from PyTorch: "
            f"{result.summary}. No file was written."
        )
    logger.info(f"Verified in {session.runtime} with {case}: {result.summary}.")
