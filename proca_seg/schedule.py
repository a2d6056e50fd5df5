"""Which training stages a config runs, for how long, and which keys that leaves without effect."""

from collections.abc import Collection, Iterator

from detectron2.config import CfgNode

from clipgap.config.keys import flatten
from proca_seg.config import TRAINED_STAGES

STAGE_SOLVER_KEYS = ("MAX_ITER", "IMS_PER_BATCH", "BASE_LR")


def get_active_stages(cfg: CfgNode) -> dict[str, CfgNode]:
    """Return the settings of each training stage that runs, by its key in PROCA."""
    proca = cfg.PROCA
    later_keys = [key for key in TRAINED_STAGES[1:] if proca.TARGET and proca[key].ENABLED]
    return {key: proca[key] for key in ("SOURCE", *later_keys)}


def link_max_iter(cfg: CfgNode, keys: Collection[str]) -> None:
    """Make SOLVER.MAX_ITER, or a stage's MAX_ITER, take effect if `keys` has only one of them."""
    stages = {f"PROCA.{key}.MAX_ITER": cfg.PROCA[key] for key in TRAINED_STAGES}
    if "SOLVER.MAX_ITER" in keys:
        is_inherited = any(not stage.MAX_ITER for stage in get_active_stages(cfg).values())
        if not is_inherited and "PROCA.SOURCE.MAX_ITER" not in keys:
            cfg.PROCA.SOURCE.MAX_ITER = 0
        return
    limit = cfg.SOLVER.MAX_ITER
    if (longest := max((stages[key].MAX_ITER for key in keys if key in stages), default=0)) > limit:
        cfg.SOLVER.MAX_ITER = longest
        for key, stage in stages.items():
            if key not in keys:  # It keeps its length.
                stage.MAX_ITER = min(stage.MAX_ITER or limit, limit)


def find_inactive_keys(cfg: CfgNode) -> Iterator[tuple[str, str]]:
    """Yield keys and sub-trees that no stage reads, separated by spaces, and the reason."""
    proca, stages = cfg.PROCA, get_active_stages(cfg)
    if len(stages) == 1:
        yield "PROCA.TARGET_SIZE", "without a stage that trains on PROCA.TARGET (--unlabelled)"
    for key in TRAINED_STAGES[1:]:
        if key not in stages:
            names = [name for name, _ in flatten(proca[key], f"PROCA.{key}.")]
            if not proca[key].ENABLED:
                names.remove(f"PROCA.{key}.ENABLED")
            names += ["PROCA.PSEUDO_LABELS."] * (key == "SELF_TRAIN")
            reason = f"without PROCA.TARGET (--unlabelled) and PROCA.{key}.ENABLED True"
            yield " ".join(names), reason
    if proca.ADAPT.CONTROL:
        names = ["CONTRAST.", "PROTOTYPE_UPDATE", "SIMILARITY", "TEMPERATURE", "CONFIDENCE"]
        keys = (f"PROCA.ADAPT.{name}" for name in (*names, "THRESHOLD"))
        yield " ".join(keys), "with PROCA.ADAPT.CONTROL True"
    if proca.ADAPT.PROTOTYPE_UPDATE != "mixed":
        yield "PROCA.ADAPT.SOURCE_SHARE", "unless PROCA.ADAPT.PROTOTYPE_UPDATE is mixed"
    if not any(stage.COLOUR for stage in stages.values()):
        yield "PROCA.COLOUR.", "unless a stage uses it, as with PROCA.SOURCE.COLOUR True"
    for key in STAGE_SOLVER_KEYS:
        limit = cfg.SOLVER.MAX_ITER if key == "MAX_ITER" else float("inf")
        if all(0 < stage[key] < limit for stage in stages.values()):
            yield f"SOLVER.{key}", f"when every stage has its own {key}, as PROCA.SOURCE.{key}"
