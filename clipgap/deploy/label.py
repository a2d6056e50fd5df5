"""Writing a detector's predictions as a dataset, for people to correct or a model to train on."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from clipgap.adaptation.footage import FootageSampler, list_footage
from clipgap.adaptation.selection import (
    compute_class_uncertainty,
    compute_descriptor,
    select_images,
)
from clipgap.data.images import UnreadableImageError, is_plain_image, read_rgb
from clipgap.data.video import is_video_path
from clipgap.deploy.backend import PreparedInput
from clipgap.deploy.dataset_writers import IMAGE_DIRECTORY, WRITERS, LabeledImage
from clipgap.deploy.inputs import InputFile, assign_unique_names
from clipgap.deploy.predictor import Predictor
from clipgap.detection.prediction import DetectionPrediction
from clipgap.errors import UserError
from clipgap.utils.console import Progress, log_warnings
from clipgap.utils.output_directory import check_outside_inputs, lock_directory, save_image
from clipgap.utils.threads import map_in_background

logger = logging.getLogger(__name__)
BOX_RESOLUTION = 1 / 8  # In pixels. Both formats then store the same coordinates.


@dataclass(frozen=True, slots=True)
class _Candidate:
    file: InputFile
    labels: LabeledImage
    uncertainty: np.ndarray
    descriptor: np.ndarray


def label_files(
    predictor: Predictor,
    inputs: Sequence[Path],
    output_directory: Path,
    label_format: str,
    *,
    threshold: float | None = None,
    select: int | None = None,
    frame_interval: float = 1.0,
) -> int:
    """Write the images and their boxes into an empty directory, and return the image count.

    `threshold` defaults to the model's suggested one. `select` limits the number of images.
    """
    if not predictor.is_detector:
        raise UserError("`label` writes boxes, so --weights must be a detector.")
    files = assign_unique_names([(path.stem, path) for path in list_footage(inputs)])
    _check_output_directory(output_directory, inputs)
    # The dataset appears only when it is complete.
    with (
        lock_directory(output_directory),
        TemporaryDirectory(prefix=".partial.", dir=output_directory) as temporary_name,
    ):
        dataset = Path(temporary_name, "dataset")
        sampler = FootageSampler(Path(temporary_name, "frames"), frame_interval)
        images = [(file.name, file.path) for file in files if not is_video_path(file.path)]
        if videos := {file.name: file.path for file in files if is_video_path(file.path)}:
            images += [(frame.image_id, frame.path) for frame in sampler.sample_videos(videos)]
        files = assign_unique_names(images)
        candidates = list(_predict_candidates(predictor, files, threshold, sampler.skipped))
        if not candidates:
            raise UserError(f"No image can be read, such as {sampler.skipped[0]}.")
        log_warnings([f"Skipping {message}." for message in sampler.skipped])
        if select:
            uncertainties = [candidate.uncertainty for candidate in candidates]
            indices = select_images(uncertainties, [x.descriptor for x in candidates], select)
            candidates = [candidates[index] for index in indices]
        try:
            (dataset / IMAGE_DIRECTORY).mkdir(parents=True)
            labels = [_copy_image(x, dataset / IMAGE_DIRECTORY) for x in candidates]
            WRITERS[label_format](dataset, labels, predictor.class_names)
            for path in list(dataset.iterdir()):
                path.move_into(output_directory)
        except OSError as error:
            raise UserError(f"Cannot write to {output_directory}: {error}") from error
    logger.info(f"Labeled {len(labels)} images with {sum(len(x.boxes) for x in labels)} boxes.")
    return len(labels)


def _check_output_directory(directory: Path, inputs: Sequence[Path]) -> None:
    check_outside_inputs(directory, inputs, "input")
    if directory.is_dir() and any(directory.glob("[!.]*")):
        raise UserError(
            f"{directory} is not empty, and may have corrected labels. Choose another --output."
        )


def _predict_candidates(
    predictor: Predictor, files: Sequence[InputFile], threshold: float | None, skipped: list[str]
) -> Iterator[_Candidate]:
    pending: deque[tuple[InputFile, np.ndarray]] = deque()

    def prepare_image(file: InputFile) -> PreparedInput | None:
        try:
            prepared = predictor.prepare(file.path)
        except UnreadableImageError as error:
            skipped.append(str(error))
            return None
        pending.append((file, compute_descriptor(prepared[0])))
        return prepared

    with Progress("Labeling", len(files)) as progress:
        prepared_images = map_in_background(prepare_image, files, predictor.batch_size)
        for prediction in predictor.run(filter(None, prepared_images)):
            assert isinstance(prediction, DetectionPrediction)
            file, descriptor = pending.popleft()
            min_score = prediction.default_threshold if threshold is None else threshold
            uncertainty = compute_class_uncertainty(
                prediction.scores, prediction.classes, len(predictor.class_names), min_score
            )
            labels = _to_labels(prediction[prediction.scores > min_score])
            yield _Candidate(file, labels, uncertainty, descriptor)
            progress.advance()


def _to_labels(prediction: DetectionPrediction) -> LabeledImage:
    boxes = np.round(prediction.boxes.astype(float) / BOX_RESOLUTION) * BOX_RESOLUTION
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    columns = boxes[keep], prediction.scores[keep], prediction.classes[keep]
    return LabeledImage("", *prediction.image_size, *columns)


def _copy_image(candidate: _Candidate, directory: Path) -> LabeledImage:
    """Copy the image, or convert it if labeling tools could display it differently."""
    source, name = candidate.file.path, candidate.file.name
    if is_plain_image(source):
        path = Path(shutil.copyfile(source, directory / f"{name}{source.suffix.lower()}"))
    else:
        save_image(Image.fromarray(read_rgb(source)), path := directory / f"{name}.jpg", quality=95)
    return replace(candidate.labels, file_name=path.name)
