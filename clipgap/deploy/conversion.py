"""Running a long `predict` job in OpenVINO, through a cached export of its `nano` detector."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

from clipgap.backbones.mobile import uses_mobile_network
from clipgap.data.images import Size, UnreadableImageError, read_sizes
from clipgap.data.resizing import compute_detector_size
from clipgap.data.video import Video, is_video_path
from clipgap.deploy.export import RUNTIME_VALUES, export
from clipgap.deploy.predictor import Predictor
from clipgap.detection.modeling.dense.detector import DenseDetector
from clipgap.engine import model_file, serialization
from clipgap.errors import UserError
from clipgap.runtimes.files import list_model_files
from clipgap.utils.files import hash_file, hash_json
from clipgap.utils.sizes import round_up

logger = logging.getLogger(__name__)
MIN_FRAME_COUNT = 1000  # A shorter job would not repay the time of the export.
MAX_CACHED_MODELS = 4


def accelerate_predictor(
    predictor: Predictor, paths: Sequence[Path], overrides: Sequence[Any]
) -> Predictor:
    """Return a faster `Predictor` with the same results on `paths`, or else `predictor`."""
    if not _is_convertible(predictor):
        return predictor
    cfg, input_sizes, frame_count = predictor.cfg, set(), 0
    for image_size, count in _read_sizes(paths):
        size = compute_detector_size(image_size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
        input_sizes.add(tuple(map(round_up, size[::-1])))
        frame_count += count
    if frame_count < MIN_FRAME_COUNT:
        return predictor
    if len(input_sizes) > 1:  # Other padding would change the results.
        logger.info("This model runs faster from an .xml file, which `clipgap export` writes.")
        return predictor
    try:
        path = _export_to_cache(Path(cfg.MODEL.WEIGHTS), input_sizes.pop(), overrides)
        converted = Predictor(path, threshold=predictor.threshold)
    except (UserError, OSError) as error:
        logger.warning(f"Running in PyTorch, as the conversion to OpenVINO failed: {error}")
        return predictor
    logger.info(f"Running in OpenVINO, from {path}. `--runtime pytorch` disables that.")
    return converted


def _is_convertible(predictor: Predictor) -> bool:
    cfg = predictor.cfg
    return (
        type(predictor.model) is DenseDetector
        and uses_mobile_network(cfg)  # A ViT is bound by matrix products, and gains little.
        and cfg.MODEL.DEVICE == "cpu"
        and cfg.RUN.PRECISION in ("auto", "fp32")
        and not cfg.TILING.SCALE
        and bool(find_spec("openvino"))
        # The code of a plug-in can change without changing the cache key.
        and not serialization.read_field(Path(cfg.MODEL.WEIGHTS), model_file.KIND, "plugins")
    )


def _read_sizes(paths: Sequence[Path]) -> Iterator[tuple[Size, int]]:
    """Yield the size and the frame count of each readable file."""
    for path in paths:
        with suppress(UnreadableImageError):
            if is_video_path(path):
                with Video(path) as video:
                    yield (video.width, video.height), video.frame_count
            else:
                yield read_sizes(path)[1], 1


def _export_to_cache(weights: Path, input_size: Sequence[int], overrides: Sequence[Any]) -> Path:
    pairs = batched(map(str, overrides), 2, strict=True)
    overrides = [token for pair in pairs if pair[0] not in RUNTIME_VALUES for token in pair]
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    versions = version("clipgap"), version("openvino")
    digest = hash_json([hash_file(weights), input_size, overrides, versions])
    path = Path(cache_home, "clipgap", "exports", f"{digest}.xml")
    if not all(file.exists() for file in list_model_files(path)):
        export(weights, path, input_size=input_size, overrides=overrides)
    path.touch()
    cached_paths = path.parent.glob("[0-9a-f]" * len(digest) + ".xml")
    for old_path in sorted(cached_paths, key=os.path.getmtime)[:-MAX_CACHED_MODELS]:
        for file in list_model_files(old_path):
            file.unlink(missing_ok=True)
    return path
