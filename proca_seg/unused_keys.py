"""The keys that a segmenter ignores."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from clipgap.backbones.vit import uses_vit
from clipgap.config.keys import flatten
from clipgap.config.unused_keys import (
    UnusedKeys,
    declare_evaluation_keys,
    declare_training_keys,
    find_unused_clip_keys,
    find_unused_warmup_keys,
)
from proca_seg.schedule import find_inactive_keys


def find_unused_segmentation_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    yield declare_evaluation_keys("DATA.VOID_ID DATA.LABEL_NAMES DATA.NAMES")
    # PROCA's sizes are only the defaults of SEGMENTER.TEST_SIZE, but they do apply to inference.
    size_keys = {"SOURCE_SIZE", "TARGET_SIZE", "TARGET"}
    keys = [key for key, _ in flatten(cfg.PROCA, "PROCA.") if key.split(".")[-1] not in size_keys]
    yield declare_training_keys(" ".join(key for key in keys if key != "PROCA.SELF_TRAIN.ENABLED"))
    yield from (UnusedKeys(keys, reason) for keys, reason in find_inactive_keys(cfg))
    yield from find_unused_clip_keys(cfg, uses_text_encoder=False)
    yield from find_unused_warmup_keys(cfg)
    if cfg.MODEL.META_ARCHITECTURE == "DeepLabV2":
        yield UnusedKeys("MODEL.PYRAMID. MODEL.VIT.", "with MODEL.META_ARCHITECTURE DeepLabV2")
    elif cfg.MODEL.META_ARCHITECTURE == "PyramidSegmenter":
        yield UnusedKeys("SEGMENTER.OUTPUT_STRIDE", "except on DeepLabV2 (--model deeplab)")
        if not uses_vit(cfg):
            yield UnusedKeys("MODEL.VIT.", "unless the image encoder is a ViT")
