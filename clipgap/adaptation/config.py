"""The config keys of self-training and distillation."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from clipgap.config.roles import KeyRole
from clipgap.config.rules import FRACTION, POSITIVE, STRINGS, Rule, check_rules
from clipgap.config.schema import register_config
from clipgap.config.unused_keys import UnusedKeys, declare_training_keys
from clipgap.engine.task import get_task
from clipgap.errors import UserError

FRAME_KEYS = ("ADAPTATION.FRAME_INTERVAL", "ADAPTATION.MAX_FRAMES")
# The teacher's fingerprint and the digests of the footage cover these.
INPUT_KEYS = ("ADAPTATION.UNLABELED", "ADAPTATION.TEACHER", "ADAPTATION.TEACHER_OVERRIDES")


def add_adaptation_config(cfg: CfgNode) -> None:
    cfg.ADAPTATION = CfgNode()
    cfg.ADAPTATION.UNLABELED = []  # Videos, and directories of images or videos.
    # A model file, or a config to train first. By default, the teacher is MODEL.WEIGHTS or else
    # this config, trained on the labeled data.
    cfg.ADAPTATION.TEACHER = ""
    cfg.ADAPTATION.TEACHER_OVERRIDES = []  # KEY VALUE pairs for the teacher.
    cfg.ADAPTATION.FRAME_INTERVAL = 1.0  # The minimum seconds between two frames of a video.
    cfg.ADAPTATION.MAX_FRAMES = 3000  # Longer footage is sampled more sparsely.
    cfg.ADAPTATION.THRESHOLD = 0.0  # The minimum score of a pseudo-label; 0 lets the task choose.
    # Scales SOLVER.MAX_ITER for a student that starts from the teacher's weights.
    cfg.ADAPTATION.ITER_FACTOR = 0.25
    cfg.ADAPTATION.CONTROL = False  # Train the same student, but without the pseudo-labels.


def has_teacher(cfg: CfgNode) -> bool:
    return bool(cfg.ADAPTATION.TEACHER or cfg.ADAPTATION.UNLABELED)


def validate_adaptation_config(cfg: CfgNode) -> None:
    rules: dict[str, Rule] = {
        "ADAPTATION.UNLABELED": STRINGS,
        "ADAPTATION.TEACHER_OVERRIDES": (
            lambda tokens: len(tokens) % 2 == 0 and STRINGS[0](tokens[::2]),
            "a list of KEY, VALUE pairs",
        ),
        "ADAPTATION.THRESHOLD": FRACTION,
    }
    check_rules(cfg, rules | dict.fromkeys((*FRAME_KEYS, "ADAPTATION.ITER_FACTOR"), POSITIVE))
    if has_teacher(cfg) and get_task(cfg).pseudo_labeler is None:
        raise UserError(f"The task {cfg.RUN.TASK} has no pseudo_labeler, so it takes no teacher.")


def find_unused_adaptation_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    yield declare_training_keys("ADAPTATION.")
    if not cfg.ADAPTATION.UNLABELED:
        yield UnusedKeys(" ".join(FRAME_KEYS), "without ADAPTATION.UNLABELED (--unlabelled)")
    if not has_teacher(cfg):
        yield UnusedKeys("ADAPTATION.", "without ADAPTATION.TEACHER or ADAPTATION.UNLABELED")


register_config(
    add_adaptation_config,
    validate_adaptation_config,
    dict.fromkeys(INPUT_KEYS, KeyRole.TRAINING_DATA),
    find_unused_keys=find_unused_adaptation_keys,
)
