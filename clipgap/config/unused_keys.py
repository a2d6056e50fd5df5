"""Declarations of the keys that have no effect under other settings, and those of shared keys."""

from collections.abc import Iterator
from dataclasses import dataclass

from detectron2.config import CfgNode

BUILT_IN_HOOKS = {"MixStyle", "SemanticAugmentation"}


@dataclass(frozen=True)
class UnusedKeys:
    keys: str  # Separated by whitespace. A name that ends in a dot is a sub-tree.
    reason: str  # Completes the sentence "KEY has no effect ...".
    # The commands that ignore the keys, of "train", "eval" and "predict". By default, all.
    commands: tuple[str, ...] = ()


def declare_training_keys(keys: str) -> UnusedKeys:
    return UnusedKeys(keys, "on a trained model: only training reads it", ("eval", "predict"))


def declare_evaluation_keys(keys: str) -> UnusedKeys:
    return UnusedKeys(keys, "on predictions: only `clipgap eval` reads it", ("predict",))


def lacks_hook(cfg: CfgNode, name: str) -> bool:
    """Return True if no hook reads the keys of the hook `name`. A plug-in's hook might."""
    return set(map(str, cfg.MODEL.ENCODER.HOOKS)) <= BUILT_IN_HOOKS - {name}


def find_unused_clip_keys(cfg: CfgNode, uses_text_encoder: bool) -> Iterator[UnusedKeys]:
    if cfg.MODEL.ENCODER.SOURCE != "clip" and not uses_text_encoder:
        reason = "with MODEL.ENCODER.SOURCE timm, in a model without a text encoder"
        yield UnusedKeys("MODEL.CLIP.", reason)


def find_unused_shared_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    yield declare_training_keys(
        """SOLVER. OPTIMIZER. MIXSTYLE. RUN.LOG_PERIOD RUN.TIME_BUDGET TEST.EVAL_PERIOD
        DATA.VALIDATION DATALOADER.ASPECT_RATIO_GROUPING DATALOADER.FILTER_EMPTY_ANNOTATIONS
        DATALOADER.BALANCE_DATASETS MODEL.CLIP.WEIGHTS MODEL.TIMM.WEIGHTS SEED"""
    )
    yield declare_evaluation_keys(
        "EVAL.RESAMPLES EVAL.STRESS DATASETS. DATA.SETS DATA.HOLDOUT_BY_CONTENT OUTPUT_DIR"
        + " DATALOADER.NUM_WORKERS" * (cfg.DATALOADER.NUM_WORKERS > 0)
    )
    # A model file does not store these, so `eval` cannot tell that they repeat training's values.
    for key in ("CUDNN_BENCHMARK", "RUN.CUDA_GRAPHS"):
        yield UnusedKeys(key, "on predictions: only training reads it", ("predict",))
    if cfg.MODEL.ENCODER.SOURCE == "clip":
        yield UnusedKeys("MODEL.TIMM.", "unless MODEL.ENCODER.SOURCE is timm")
    if cfg.MODEL.CLIP.NAME != "custom":
        yield UnusedKeys("MODEL.CLIP.CUSTOM.", "unless MODEL.CLIP.NAME is custom")
    if lacks_hook(cfg, "MixStyle"):
        yield UnusedKeys("MIXSTYLE.", "unless MODEL.ENCODER.HOOKS has MixStyle")
    if cfg.RUN.TIME_BUDGET:
        yield UnusedKeys("SOLVER.MAX_ITER", "with a time budget, which sets it")
    if cfg.MIXSTYLE.REPLACE:
        yield UnusedKeys("MIXSTYLE.ALPHA", "with MIXSTYLE.REPLACE True")
    if cfg.OPTIMIZER.NAME != "sgd":  # AdamW does read SOLVER.MOMENTUM, as its first beta.
        yield UnusedKeys("SOLVER.NESTEROV", "unless OPTIMIZER.NAME is sgd")
    if cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupMultiStepLR":
        reason = "unless SOLVER.LR_SCHEDULER_NAME is WarmupMultiStepLR"
        yield UnusedKeys("SOLVER.STEPS SOLVER.GAMMA", reason)


def find_unused_warmup_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    if not cfg.SOLVER.WARMUP_ITERS:
        yield UnusedKeys("SOLVER.WARMUP_FACTOR SOLVER.WARMUP_METHOD", "with SOLVER.WARMUP_ITERS 0")
