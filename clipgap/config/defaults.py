"""The config keys that every task shares, and their validation."""

import math
import re
from typing import Any

import torch
from detectron2.config import CfgNode

from clipgap.config.roles import KeyRole
from clipgap.config.rules import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    STRINGS,
    Rule,
    check_rules,
    require_one_of,
)
from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name

RANDOM_WEIGHTS = "random"
SPLITS = ("train", "val", "test", "all")  # The valid splits of a dataset.
VALIDATION_SEPARATOR = " + "  # Between the dataset names in DATA.VALIDATION.
# In DATA.SETS only: the images that select the best weights, and the training split without them.
SELECTION_SPLITS = ("dev", "fit")

# The detectron2 keys that every task supports. A name that ends in a dot is a sub-tree.
DETECTRON2_KEYS = (
    *("VERSION", "SEED", "OUTPUT_DIR", "CUDNN_BENCHMARK", "TEST.EVAL_PERIOD"),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.META_ARCHITECTURE", "MODEL.BACKBONE."),
    *("DATASETS.TRAIN", "DATASETS.TEST", "DATALOADER.NUM_WORKERS"),
    *("SOLVER.IMS_PER_BATCH", "SOLVER.MAX_ITER", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.BASE_LR"),
    *("SOLVER.MOMENTUM", "SOLVER.NESTEROV", "SOLVER.WEIGHT_DECAY", "SOLVER.WEIGHT_DECAY_NORM"),
    *("SOLVER.LR_SCHEDULER_NAME", "SOLVER.STEPS", "SOLVER.GAMMA"),
    *("SOLVER.WARMUP_ITERS", "SOLVER.WARMUP_FACTOR", "SOLVER.WARMUP_METHOD"),
)
SHARED_ROLES = {
    "OUTPUT_DIR": KeyRole.RUNTIME,
    "MODEL.DEVICE": KeyRole.RUNTIME,
    "RUN.PRECISION": KeyRole.RUNTIME,
    "RUN.CUDA_GRAPHS": KeyRole.RUNTIME,
    "RUN.TIME_BUDGET": KeyRole.RUNTIME,  # The schedule that it sets enters the fingerprint.
    "DATALOADER.NUM_WORKERS": KeyRole.RUNTIME,
    "CUDNN_BENCHMARK": KeyRole.RUNTIME,
    "RUN.LOG_PERIOD": KeyRole.OUTPUT,
    "SOLVER.CHECKPOINT_PERIOD": KeyRole.OUTPUT,
    "EVAL.RESAMPLES": KeyRole.OUTPUT,
    "EVAL.STRESS": KeyRole.OUTPUT,
    "DATASETS.TEST": KeyRole.DATA_LOCATION,
    "DATA.SETS": KeyRole.DATA_LOCATION,
    "DATA.NAMES": KeyRole.DATA_LOCATION,
    "DATASETS.TRAIN": KeyRole.TRAINING_DATA,
    "DATA.VALIDATION": KeyRole.TRAINING_DATA,
    "DATA.HOLDOUT_BY_CONTENT": KeyRole.TRAINING_DATA,
    "TEST.EVAL_PERIOD": KeyRole.EVALUATION,
}
PRETRAINED_WEIGHT_KEYS = ("MODEL.CLIP.WEIGHTS", "MODEL.TIMM.WEIGHTS")
# The optional fields of an entry of DATA.SETS, by the field that locates its data.
DATASET_FIELDS = {
    "path": ("domain", "part", "where"),
    "images": ("domain", "labels", "label_suffix"),
}


def add_shared_config(cfg: CfgNode) -> None:
    cfg.SEED = 0
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

    cfg.RUN = CfgNode()
    cfg.RUN.TASK = "detection"
    # "auto" is fp16 or bf16 on CUDA, bf16 on a CPU with instructions for it, and fp32 elsewhere.
    cfg.RUN.PRECISION = "auto"
    cfg.RUN.CUDA_GRAPHS = True  # On one GPU, replay the one-stage detector's step as a graph.
    cfg.RUN.LOG_PERIOD = 20
    cfg.RUN.TIME_BUDGET = 0.0  # In minutes. If > 0, SOLVER.MAX_ITER is set to take this long.

    cfg.DATA = CfgNode()
    # Labels are matched by name, case-insensitively. Unmatched labels are counted and ignored.
    cfg.DATA.CLASSES = []
    # A source-domain dataset, evaluated every TEST.EVAL_PERIOD steps and after the last step.
    # If set, the best-scoring weights are saved; otherwise, the final weights. With several
    # datasets, as in "day_val + night_val", their mean score counts.
    cfg.DATA.VALIDATION = ""
    cfg.DATA.NAMES = []  # Each entry is {class name in the dataset: name in DATA.CLASSES}.
    cfg.DATA.SETS = []  # Custom datasets. Each has a name and the fields in DATASET_FIELDS.
    # Keep near-duplicates and the frames of a video on one side of an automatic split.
    cfg.DATA.HOLDOUT_BY_CONTENT = True

    # Draw training images equally often from each dataset, instead of in proportion to its size.
    cfg.DATALOADER.BALANCE_DATASETS = False

    cfg.MODEL.ENCODER = CfgNode()
    cfg.MODEL.ENCODER.SOURCE = "clip"  # Or "timm", for ImageNet weights.
    # "frozen", or "batch" for batch statistics in training, even in frozen layers.
    # "sync" is "batch" with statistics synchronized across processes.
    cfg.MODEL.ENCODER.BATCH_NORM = "frozen"
    cfg.MODEL.ENCODER.HOOKS = []  # Names in BACKBONE_HOOK_REGISTRY.

    cfg.MODEL.CLIP = CfgNode()
    cfg.MODEL.CLIP.NAME = "RN50-quickgelu"  # One of OpenAI's ResNets or ViTs, or "custom".
    cfg.MODEL.CLIP.WEIGHTS = "openai"  # An open_clip tag, a file, or "random".
    cfg.MODEL.CLIP.CUSTOM = CfgNode()
    cfg.MODEL.CLIP.CUSTOM.LAYERS = [1, 1, 1, 1]  # A single value selects a ViT.
    cfg.MODEL.CLIP.CUSTOM.WIDTH = 8
    cfg.MODEL.CLIP.CUSTOM.IMAGE_SIZE = 64
    cfg.MODEL.CLIP.CUSTOM.EMBED_DIM = 32
    cfg.MODEL.CLIP.CUSTOM.TEXT_LAYERS = 1

    cfg.MODEL.TIMM = CfgNode()
    cfg.MODEL.TIMM.NAME = "resnet101.tv_in1k"
    cfg.MODEL.TIMM.WEIGHTS = "timm"  # "timm" to download them, a file, or "random".

    # Used when MODEL.ENCODER.HOOKS has MixStyle.
    cfg.MIXSTYLE = CfgNode()
    cfg.MIXSTYLE.STAGES = ["res2", "res3"]
    cfg.MIXSTYLE.PROBABILITY = 0.5  # Per stage and batch.
    cfg.MIXSTYLE.ALPHA = 0.1  # An image's mixing weight is sampled from Beta(ALPHA, ALPHA).
    cfg.MIXSTYLE.REPLACE = False  # Use the paired image's statistics without mixing.
    cfg.MIXSTYLE.CROSS_DOMAIN = False  # Pair images across domains. Classifiers only.

    cfg.OPTIMIZER = CfgNode()
    cfg.OPTIMIZER.NAME = "sgd"  # Or "adamw", or "muon".
    cfg.OPTIMIZER.PRETRAINED_LR_FACTOR = 1.0  # Scales SOLVER.BASE_LR for pre-trained layers.
    cfg.OPTIMIZER.MAX_GRAD_NORM = 0.0  # The global norm over all parameters; 0 disables clipping.

    cfg.EVAL = CfgNode()
    cfg.EVAL.RESAMPLES = 1000  # For bootstrap confidence intervals; 0 disables them.
    cfg.EVAL.STRESS = False  # Also evaluate source-domain test sets under simulated weather.


NAMES_RULE: Rule = (
    lambda items: all(
        isinstance(item, dict)
        and all(type(k) in (str, int) and isinstance(v, str) and v.strip() for k, v in item.items())
        for item in items
    ),
    "a list of mappings such as `- storagetanks: storage tanks`",
)


def validate_shared_config(cfg: CfgNode) -> None:
    rules = {
        "SEED": NON_NEGATIVE,
        "RUN.PRECISION": require_one_of("auto", "fp32", "bf16", "fp16"),
        "RUN.LOG_PERIOD": POSITIVE,
        "RUN.TIME_BUDGET": (lambda minutes: 0 <= minutes < math.inf, "0 or more minutes"),
        "DATA.CLASSES": STRINGS,
        "DATA.NAMES": NAMES_RULE,
        "DATASETS.TRAIN": STRINGS,
        "DATASETS.TEST": STRINGS,
        "DATALOADER.NUM_WORKERS": NON_NEGATIVE,
        "MODEL.DEVICE": require_one_of("cpu", "cuda"),
        "MODEL.ENCODER.SOURCE": require_one_of("clip", "timm"),
        "MODEL.ENCODER.BATCH_NORM": require_one_of("frozen", "batch", "sync"),
        "MIXSTYLE.STAGES": (
            lambda names: STRINGS[0](names) and 0 < len(names) == len(set(names)),
            "a non-empty list of unique stage names",
        ),
        "MIXSTYLE.PROBABILITY": FRACTION,
        "MIXSTYLE.ALPHA": POSITIVE,
        "OPTIMIZER.NAME": require_one_of("sgd", "adamw", "muon"),
        "OPTIMIZER.PRETRAINED_LR_FACTOR": NON_NEGATIVE,
        "OPTIMIZER.MAX_GRAD_NORM": NON_NEGATIVE,
        "SOLVER.BASE_LR": POSITIVE,
        "SOLVER.MAX_ITER": POSITIVE,
        "SOLVER.IMS_PER_BATCH": POSITIVE,
        "SOLVER.CHECKPOINT_PERIOD": POSITIVE,
        "SOLVER.LR_SCHEDULER_NAME": require_one_of(
            "WarmupMultiStepLR", "WarmupCosineLR", "WarmupPolyLR"
        ),
        "SOLVER.STEPS": (
            lambda steps: all(type(step) is int for step in steps) and steps == sorted(set(steps)),
            "a list of integers in strictly increasing order",
        ),
        "SOLVER.WARMUP_METHOD": require_one_of("linear", "constant"),
        "TEST.EVAL_PERIOD": NON_NEGATIVE,
        "EVAL.RESAMPLES": NON_NEGATIVE,
    }
    check_rules(cfg, rules)
    _validate_datasets(cfg.DATA.SETS)
    names = [normalize_name(name) for name in cfg.DATA.CLASSES]
    if len(set(names)) < len(names):
        raise UserError(f"DATA.CLASSES is {cfg.DATA.CLASSES!r}, but must list each class once.")
    if cfg.MODEL.DEVICE == "cuda" and not torch.cuda.is_available():
        raise UserError("MODEL.DEVICE is cuda, but PyTorch detects no GPU. Set MODEL.DEVICE cpu.")


def _validate_datasets(entries: list[Any]) -> None:
    for entry in entries:
        if not (
            isinstance(entry, dict)
            and all(isinstance(value, str) for value in entry.values())
            and STRINGS[0](value for key, value in entry.items() if not key.startswith("label"))
            and any(
                {"name", location} <= entry.keys() <= {"name", location, *optional}
                for location, optional in DATASET_FIELDS.items()
            )
            and entry.get("part", "all") in SPLITS + SELECTION_SPLITS
        ):
            raise UserError(
                f"DATA.SETS has the entry {entry!r}, but it must have the form "
                "`- {name: day, path: frames/}`, with optional domain, where and part "
                f"({', '.join(SPLITS)}); or have name and images, "
                f"with optional {', '.join(DATASET_FIELDS['images'])}."
            )
        if "images" in entry and not re.fullmatch(r"\w[\w .-]{0,99}", entry["name"]):
            raise UserError(
                f"DATA.SETS has the invalid name {entry['name']!r}. "
                "Use letters, digits, spaces and _.-"
            )
    names = [normalize_name(e["name"]) if "images" in e else e["name"] for e in entries]
    if len(set(names)) < len(names):
        raise UserError(f"DATA.SETS must list each dataset once, but has {', '.join(names)}.")
