"""Inference on image and video files, writing visualizations and predictions.json."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from clipgap.data.images import UnreadableImageError
from clipgap.data.video import Frame, Video, is_video_path
from clipgap.deploy.backend import PreparedInput
from clipgap.deploy.inputs import PREDICTIONS_FILE, InputFile
from clipgap.deploy.json_writer import StreamingJsonWriter
from clipgap.deploy.predictor import Predictor
from clipgap.deploy.video_writer import open_video_writer
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError, format_names
from clipgap.utils.console import Progress, log_to_directory, log_warnings
from clipgap.utils.files import write_atomically
from clipgap.utils.output_directory import check_outputs, lock_directory, save_image
from clipgap.utils.signatures import SIGNATURE
from clipgap.utils.threads import iterate_in_background, map_in_background

logger = logging.getLogger(__name__)
UNSUPPORTED_SUFFIX = "not an image or video extension"


def predict_files(
    predictor: Predictor,
    files: Sequence[InputFile],
    output_directory: Path,
    other_files: Sequence[Path] = (),
    visualize: bool = True,
) -> Path:
    """Run `predictor` on `files`, write the outputs, and return the path of predictions.json.

    `other_files` are reported as skipped. Label maps are written even without `visualize`.
    """
    predictions_path = output_directory / PREDICTIONS_FILE
    output_paths = (path for file in files for path in file.list_outputs(output_directory))
    check_outputs([predictions_path, *output_paths])
    with lock_directory(output_directory), log_to_directory(output_directory):
        if other_files:
            names = format_names([str(path) for path in other_files])
            count = f"{len(other_files)} of {len(other_files) + len(files)} files"
            logger.warning(f"Skipping {count} ({UNSUPPORTED_SUFFIX}): {names}.")
        with (
            write_atomically(predictions_path) as partial_path,
            partial_path.open("w", encoding="utf-8", errors="backslashreplace") as json_file,
        ):
            writer = StreamingJsonWriter(json_file)
            runner = _PredictionRunner(predictor, output_directory, writer, visualize)
            runner.predict_all(files)
            if not runner.num_written and not runner.deferred_error:
                raise UserError(f"No image can be read. First error: {runner.skipped[0]}.")
            unsupported = [f"{path}: {UNSUPPORTED_SUFFIX}" for path in other_files]
            writer.finish({"skipped": runner.skipped + unsupported})
        log_warnings([f"Skipping {message}." for message in runner.skipped])
    if runner.deferred_error:
        raise runner.deferred_error
    return predictions_path


class _PredictionRunner:
    def __init__(
        self,
        predictor: Predictor,
        output_directory: Path,
        writer: StreamingJsonWriter,
        visualize: bool,
    ) -> None:
        self.predictor, self.output_directory, self.writer = predictor, output_directory, writer
        self.visualize = visualize
        self.lookahead = predictor.batch_size  # Each worker thread runs one batch ahead.
        self.skipped: list[str] = []
        self.num_written = 0
        self.deferred_error: BaseException | None = None

    def predict_all(self, files: Sequence[InputFile]) -> None:
        header = {"generator": SIGNATURE, "classes": self.predictor.class_names}
        self.writer.begin_object(header, "images")
        try:
            if images := [file for file in files if not is_video_path(file.path)]:
                self._predict_images(images)
            self.writer.begin_next_list("videos")
            for file in files:
                if is_video_path(file.path):
                    self._predict_video(file)
        except (KeyboardInterrupt, UserError) as error:
            # Finish the JSON file first, so that it covers the visualizations written so far.
            self.deferred_error = error

    def _predict_images(self, images: Sequence[InputFile]) -> None:
        pending_files: deque[InputFile] = deque()

        def prepare_image(file: InputFile) -> PreparedInput | None:
            try:
                return self.predictor.prepare(file.path)
            except UnreadableImageError as error:
                self.skipped.append(str(error))
                return None

        def iterate_readable_images() -> Iterator[PreparedInput]:
            prepared_images = map_in_background(prepare_image, images, self.lookahead)
            for file, prepared in zip(images, prepared_images, strict=True):
                progress.advance()
                if prepared is not None:
                    pending_files.append(file)
                    yield prepared

        def save_outputs(prediction: Prediction) -> dict[str, Any]:
            file = pending_files.popleft()
            metadata = {"file": str(file.path)}
            if self.visualize:
                image = prediction.draw(self.predictor.threshold)
                save_image(image, self.output_directory / file.visualization_path, quality=90)
                metadata["picture"] = file.visualization_path
            return metadata | self._serialize_prediction(prediction, file.get_label_map_path())

        with Progress("Predicting", len(images)) as progress:
            predictions = self.predictor.run(iterate_readable_images())
            with closing(map_in_background(save_outputs, predictions, self.lookahead)) as records:
                for record in records:
                    self.writer.write_item(record)
                    self.num_written += 1

    def _predict_video(self, file: InputFile) -> None:
        try:
            video = Video(file.path)
        except UnreadableImageError as error:
            self.skipped.append(str(error))
            return
        with video:
            try:
                self.predictor.prepare(video.first_frame)
            except UnreadableImageError as error:
                self.skipped.append(f"{file.path}: {error}")
                return
            self._predict_frames(file, video)

    def _predict_frames(self, file: InputFile, video: Video) -> None:
        pending_times: deque[tuple[float, float]] = deque()
        rejected_frame_count = 0

        def prepare_frame(frame: Frame) -> PreparedInput | None:
            nonlocal rejected_frame_count
            try:
                prepared = self.predictor.prepare(frame)
            except UnreadableImageError:
                rejected_frame_count += 1
                return None
            pending_times.append((frame.timestamp, frame.duration))
            return prepared

        def save_outputs(indexed_prediction: tuple[int, Prediction]) -> dict[str, Any]:
            index, prediction = indexed_prediction
            timestamp, duration = pending_times.popleft()
            if self.visualize:
                write_frame(prediction.draw(self.predictor.threshold), timestamp, duration)
            fields = self._serialize_prediction(prediction, file.get_label_map_path(index))
            return {"frame": index, "timestamp": round(timestamp, 6)} | fields

        size = video.width, video.height
        metadata = {"file": str(file.path), "width": size[0], "height": size[1], "fps": video.fps}
        with (
            Progress(f"Predicting {file.path.name}", video.frame_count) as progress,
            ExitStack() as stack,  # Stops the threads before their files are closed.
        ):
            if self.visualize:
                metadata["video"] = file.visualization_path
                output_path = self.output_directory / file.visualization_path
                write_frame = stack.enter_context(open_video_writer(output_path, size, video.fps))
            self.writer.begin_object(metadata, "frames")
            frames = stack.enter_context(closing(iterate_in_background(video, self.lookahead)))
            prepared = map_in_background(prepare_frame, frames, self.lookahead)
            stack.callback(prepared.close)
            predictions = enumerate(self.predictor.run(filter(None, prepared)))
            records = map_in_background(save_outputs, predictions, self.lookahead)
            stack.callback(records.close)
            try:
                for record in records:
                    self.writer.write_item(record)
                    self.num_written += 1
                    progress.advance()
                progress.total = progress.completed  # `frame_count` is only an estimate.
            except KeyboardInterrupt as error:  # Keep the frames written so far as a video.
                self.deferred_error = error
        self.writer.end_object()
        if self.deferred_error:
            raise self.deferred_error
        self.skipped += video.list_issues()
        if rejected_frame_count:
            self.skipped.append(
                f"{file.path}: {rejected_frame_count} of its frames, too narrow for the model"
            )

    def _serialize_prediction(self, prediction: Prediction, label_map_path: str) -> dict[str, Any]:
        """Return the JSON fields of `prediction`, and write its label map if it has one."""
        width, height = prediction.image_size
        fields: dict[str, Any] = {"width": width, "height": height}
        if (label_map := prediction.label_map()) is not None:
            save_image(label_map, self.output_directory / label_map_path)
            fields["label_map"] = label_map_path
        return fields | prediction.facts()
