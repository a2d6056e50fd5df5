"""The training schedule of a one-stage detector under `train --data`, which follows the device."""

from dataclasses import dataclass

from detectron2.config import CfgNode

from clipgap.backbones.mobile import uses_mobile_network
from clipgap.backbones.vit import uses_vit

FREEZE_EMBEDDINGS, FREEZE_ALL = 1, 99  # Values of MODEL.BACKBONE.FREEZE_AT.


@dataclass(frozen=True)
class Schedule:
    crop_size: tuple[int, int]
    batch_size: int
    iter_scale: float  # Multiplies sqrt(image count).
    fine_tunes_vit: bool = False


# By device, for a ViT and for a MobileNet. The CPU schedules are those of the shipped configs.
VIT_SCHEDULES = {
    "cpu": Schedule((192, 256), 4, 116),
    "cuda": Schedule((256, 384), 16, 300, fine_tunes_vit=True),
}
MOBILE_SCHEDULES = {
    "cpu": Schedule((128, 160), 16, 130),
    "cuda": Schedule((192, 256), 32, 400),
}


def apply_schedule(cfg: CfgNode) -> float:
    """Set the crop size, the batch size and how a ViT trains. Return the iteration scale."""
    schedules = MOBILE_SCHEDULES if uses_mobile_network(cfg) else VIT_SCHEDULES
    schedule = schedules.get(cfg.MODEL.DEVICE, schedules["cpu"])  # Validation rejects others.
    cfg.SAMPLING.CROP_SIZE = list(schedule.crop_size)
    cfg.SOLVER.IMS_PER_BATCH = schedule.batch_size
    if uses_vit(cfg):
        cfg.MODEL.BACKBONE.FREEZE_AT = FREEZE_EMBEDDINGS if schedule.fine_tunes_vit else FREEZE_ALL
        cfg.OPTIMIZER.NAME = "adamw" if schedule.fine_tunes_vit else "muon"
    return schedule.iter_scale
