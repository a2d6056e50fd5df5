"""An exported file with its pre- and post-processing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from clipgap.errors import UserError
from clipgap.runtimes.files import read_metadata
from clipgap.runtimes.metadata import DetectionSettings
from clipgap.runtimes.pipelines import GraphInput, Outputs, build_pipeline
from clipgap.runtimes.sessions import SessionOptions, get_thread_count, load_session
from clipgap.utils.threads import map_in_background

MAX_STREAM_COUNT = 8  # Each stream has its own activations.

type InferenceFunction = Callable[[GraphInput], Outputs]


class ExportedModel:
    """Runs one image on all threads, or several images concurrently on a share of them each.

    A small network has a higher throughput that way, as its layers do not wait for each other's
    threads. A dynamic graph, whose memory grows with the image, runs one image at a time.
    """

    def __init__(self, path: Path, runtime: str = "auto") -> None:
        self.path, self.metadata = path, read_metadata(path)
        self.pipeline = build_pipeline(self.metadata, path)
        is_static = self.metadata.graph == "static"
        self.stream_count = min(get_thread_count(), MAX_STREAM_COUNT) if is_static else 1
        self._threshold: float | None = None
        self._options = SessionOptions(batch_size=1)
        session = load_session(path, self.metadata, runtime, self._options)
        self.runtime, self._sessions = session.runtime, {1: session}  # By stream count.
        if missing := set(self.pipeline.output_names).difference(session.output_names):
            raise UserError(f"{path} has no output named {min(missing)!r}, which its task needs.")

    def set_threshold(self, threshold: float | None) -> None:
        """Set the score that a detection must exceed. None selects the file's."""
        settings = self.metadata.settings
        needs_new_constant = threshold is not None and not self.metadata.input_size
        if threshold is not None and isinstance(settings, DetectionSettings):
            needs_new_constant &= threshold < settings.score_threshold
        constant = threshold if needs_new_constant else None
        if constant != self._options.score_threshold:
            options = SessionOptions(score_threshold=constant)
            self._sessions = {1: load_session(self.path, self.metadata, self.runtime, options)}
            self._options = options
        self._threshold = threshold

    def map[Item, Result](
        self,
        function: Callable[[InferenceFunction, Item], Result],
        items: Iterable[Item],
        batch_size: int,
    ) -> Iterator[Result]:
        """Yield `function(infer, item)` in order, reading up to `batch_size` items at a time."""
        iterator = iter(items)
        first_items = list(islice(iterator, min(2, batch_size)))
        stream_count = self.stream_count if len(first_items) > 1 else 1
        if stream_count not in self._sessions:
            options = SessionOptions(batch_size=1, stream_count=stream_count)
            self._sessions[stream_count] = load_session(
                self.path, self.metadata, self.runtime, options
            )
        bound_function = partial(function, partial(self._infer, stream_count))
        items = chain(first_items, iterator)
        if len(first_items) < 2:
            return map(bound_function, items)
        return map_in_background(bound_function, items, batch_size - 1, stream_count)

    def _infer(self, stream_count: int, source: GraphInput) -> Outputs:
        outputs = self._sessions[stream_count].run(source.pixels)
        if self.metadata.input_size:
            outputs = {name: batch[0] for name, batch in outputs.items()}
        outputs = self.pipeline.postprocess(outputs, source, self._threshold)
        if self.pipeline.count_classes(outputs) > (count := len(self.metadata.classes)):
            raise UserError(f"{self.path} predicts more classes than the {count} that it names.")
        return outputs
