"""Helpers to run the production trainer one step at a time."""

import itertools
from dataclasses import dataclass

from detectron2.utils.events import EventStorage

from clipgap.engine.trainer import Trainer


@dataclass
class RepeatedBatches:
    """A data loader stub that cycles through fixed batches, to exclude loading from timings."""

    batches: list

    def iterate_steps(self, start, stop):
        return ((batch, []) for batch in itertools.cycle(self.batches))


def build_step_function(training, cfg):
    """Return a function that runs one `Trainer` step."""
    trainer = Trainer(training, cfg.RUN.PRECISION, cfg.SEED, cfg.RUN.CUDA_GRAPHS)
    trainer.max_iter = training.steps
    with EventStorage() as trainer.storage:
        trainer.before_train()

    def run_step():
        with trainer.storage:
            trainer.run_step()
        trainer.iter += 1

    return run_step
