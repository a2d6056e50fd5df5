"""Training progress and metric logging."""

from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

from clipgap.utils.console import Progress

METRICS_FILE = "metrics.json"


class MetricsHook(HookBase):
    """Advances `progress`, and writes the losses to metrics.json and TensorBoard in `directory`."""

    def __init__(self, progress: Progress, directory: Path, period: int) -> None:
        self.progress, self.directory, self.period = progress, directory, period
        self._writers: list[EventWriter] = []

    def before_train(self) -> None:
        if comm.is_main_process():
            self.directory.mkdir(parents=True, exist_ok=True)  # The TensorBoard writer may be lazy.
            # Purge the events of the steps that a resumed run repeats.
            tensorboard = TensorboardXWriter(
                str(self.directory), purge_step=self.trainer.start_iter
            )
            self._writers = [tensorboard, JSONWriter(str(self.directory / METRICS_FILE))]

    def after_step(self) -> None:
        if self.trainer.is_due(self.period):
            self.trainer.collect_losses()
            self.progress.status_text = f"loss {self.trainer.storage.latest()['total_loss'][0]:.3f}"
            for writer in self._writers:
                writer.write()
        self.progress.advance()

    def after_train(self) -> None:
        for writer in self._writers:
            writer.close()
