"""A tiny config for each method, and an instrumented entry point for subprocess tests.

python -m tests.runs SIGNAL_NAME COMMAND...  Send that signal during the third training step.
python -m tests.runs DIRECTORY COMMAND...    Save each rank's weights to DIRECTORY after each stage.
"""

import signal
import subprocess
import sys
from pathlib import Path

import torch
from detectron2.utils import comm

from clipgap.cli import main
from clipgap.engine.trainer import Trainer
from tests.classification_data import (
    build_classifier_config,
    build_few_shot_config,
    build_styler_config,
)
from tests.helpers import build_tiny_config
from tests.segmentation_data import build_proca_config
from tests.test_robust_training import COMMON_OPTIONS, build_robust_config

CHECKPOINT_OVERRIDES = "SOLVER.CHECKPOINT_PERIOD", 2
CONFIG_BUILDERS = {
    "clip_the_gap": build_tiny_config,
    "robust": lambda output_directory: build_robust_config(
        output_directory, "clip_vit", COMMON_OPTIONS
    ),
    "proca": lambda output_directory: build_proca_config(
        output_directory, *CHECKPOINT_OVERRIDES, "MODEL.ENCODER.BATCH_NORM", "sync"
    ),
    "promptstyler": build_styler_config,
    "mixstyle": lambda output_directory: build_classifier_config(
        "mixstyle/pacs_cross_domain",
        output_directory,
        *["DATASETS.TRAIN", ["shapes"], "DATASETS.TEST", ["shapes"]],
        *["CLASSIFIER.HELD_OUT", ["dark", "grey"]],
    ),
    "applenet": build_few_shot_config,
}


def build_config_args(name, output_directory, *overrides):
    """Write the config of method `name` to `output_directory`, and return its CLI arguments."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "run.yaml").write_text(CONFIG_BUILDERS[name](output_directory).dump())
    return ["--config-file", str(output_directory / "run.yaml"), *map(str, overrides)]


def patch_trainer_to_save_rank_weights():
    train = Trainer.train

    def train_and_save_weights(trainer, *steps):
        train(trainer, *steps)
        model = trainer.model
        synchronized_tensors = dict(model.named_parameters())
        synchronized_tensors |= {
            name: buffer for name, buffer in model.named_buffers() if "prototypes" in name
        }
        path = Path(sys.argv[1], f"rank{comm.get_rank()}")
        torch.save([*(torch.load(path) if path.exists() else []), synchronized_tensors], path)

    Trainer.train = train_and_save_weights


def patch_trainer_to_signal_in_third_step(signal_number):
    """Signal the entire process group, as a terminal or a job scheduler does."""
    run_step = Trainer.run_step

    def signal_and_run_step(trainer):
        if trainer.iter == 2:
            # Send from a subprocess: a DataLoader worker exits on a SIGTERM from its parent.
            subprocess.run(
                ["sh", "-c", f"trap '' {signal_number:d}; kill -{signal_number:d} 0"], check=True
            )
        run_step(trainer)

    Trainer.run_step = signal_and_run_step


if __name__ == "__main__":
    if sys.argv[1] in signal.Signals.__members__:
        patch_trainer_to_signal_in_third_step(signal.Signals[sys.argv[1]])
    else:
        patch_trainer_to_save_rank_weights()
    main(sys.argv[2:])
