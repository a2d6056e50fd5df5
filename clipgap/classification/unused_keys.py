"""The keys that a classifier ignores. A method from a plug-in may read any key."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from clipgap.config.origin import get_origin
from clipgap.config.unused_keys import (
    UnusedKeys,
    declare_evaluation_keys,
    declare_training_keys,
    find_unused_clip_keys,
    find_unused_warmup_keys,
)
from clipgap.errors import UserError

PROMPT_LEARNERS = ("CoOp", "CoCoOp", "APPLeNet")
IMAGE_TRAINED = ("LinearClassifier", "LeaveOneOut", *PROMPT_LEARNERS)
TRAINED = (*IMAGE_TRAINED, "PromptStyler")
METHODS = (*TRAINED, "ZeroShotClip")
# The values of MODEL.META_ARCHITECTURE that read each group of keys.
METHODS_BY_KEYS = {
    "PROMPTSTYLER. ARCFACE.": ("PromptStyler",),
    "CLASSIFIER.TEMPLATES": ("ZeroShotClip",),
    "CONTEXT.": PROMPT_LEARNERS,
    "APPLENET.": ("APPLeNet",),
    "CLASSIFIER.AUGMENTATION CLASSIFIER.FLIP CLASSIFIER.VIEWS": IMAGE_TRAINED,
    "SOLVER.WEIGHT_DECAY_NORM": ("LinearClassifier", "LeaveOneOut", "APPLeNet"),
    "DATALOADER.BALANCE_DATASETS": IMAGE_TRAINED,
    "DATA.SHOTS": (*IMAGE_TRAINED, "ZeroShotClip"),
    "MODEL.BACKBONE.FREEZE_AT OPTIMIZER.PRETRAINED_LR_FACTOR": ("LinearClassifier", "LeaveOneOut"),
    "CLASSIFIER.FEATURE_CACHE": (*PROMPT_LEARNERS, "PromptStyler", "ZeroShotClip"),
    "SOLVER. OPTIMIZER. CLASSIFIER.EPOCHS CLASSIFIER.WARMUP_EPOCHS RUN.LOG_PERIOD": TRAINED,
    "RUN.CUDA_GRAPHS": TRAINED,
}


def find_unused_classification_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    method = cfg.MODEL.META_ARCHITECTURE
    yield declare_training_keys(
        """PROMPTSTYLER. ARCFACE.SCALE ARCFACE.MARGIN CONTEXT.WORDS APPLENET.PENALTY_WEIGHT
        CLASSIFIER.AUGMENTATION CLASSIFIER.EPOCHS CLASSIFIER.WARMUP_EPOCHS CLASSIFIER.VIEWS
        CLASSIFIER.FLIP DATA.SHOTS"""
    )
    yield declare_evaluation_keys("CLASSIFIER.TEST_CLASSES CLASSIFIER.FEATURE_CACHE")
    if method in METHODS:
        yield from find_unused_clip_keys(cfg, uses_text_encoder=False)
        for keys, methods in METHODS_BY_KEYS.items():
            if method not in methods:
                yield UnusedKeys(keys, f"with MODEL.META_ARCHITECTURE {method}")
    if not cfg.ARCFACE.ENABLED:
        yield UnusedKeys("ARCFACE.SCALE ARCFACE.MARGIN", "with ARCFACE.ENABLED False")
    if cfg.CLASSIFIER.WARMUP_EPOCHS:
        yield UnusedKeys("SOLVER.WARMUP_ITERS", "unless CLASSIFIER.WARMUP_EPOCHS is 0")
    else:
        yield from find_unused_warmup_keys(cfg)


def check_run_length(cfg: CfgNode, iters_per_epoch: int) -> None:
    """Raise `UserError` if the user set one of the two run lengths, but the other is shorter."""
    epochs, max_iter = cfg.CLASSIFIER.EPOCHS, cfg.SOLVER.MAX_ITER
    iters_by_key = {"CLASSIFIER.EPOCHS": epochs * iters_per_epoch, "SOLVER.MAX_ITER": max_iter}
    stated_iters = [n for key, n in iters_by_key.items() if key in get_origin(cfg).stated_keys]
    if epochs and stated_iters and min(stated_iters) > min(iters_by_key.values()):
        raise UserError(
            f"Training ends after CLASSIFIER.EPOCHS={epochs} ({epochs * iters_per_epoch} "
            f"iterations) or SOLVER.MAX_ITER={max_iter}, whichever is fewer, so the one that you "
            "set has no effect. Raise the other too, or use CLASSIFIER.EPOCHS 0."
        )
