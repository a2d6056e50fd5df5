"""Tiny configs and batches for the one-stage detector."""

import torch
from detectron2.structures import Boxes, Instances

from tests.helpers import TINY_CLIP, load_config_with_defaults

TINY_DENSE = """
    MODEL.DEVICE cpu  RUN.PRECISION fp32  EVAL.RESAMPLES 20  MODEL.TIMM.WEIGHTS random
    MODEL.PYRAMID.CHANNELS 16  SAMPLING.CROP_SIZE [64,96]  INPUT.MIN_SIZE_TRAIN [96,112]
    INPUT.MIN_SIZE_TEST 96  SOLVER.WARMUP_ITERS 2  SOLVER.IMS_PER_BATCH 2
"""
TINY_VIT = "MODEL.VIT.DEPTH 2  MODEL.VIT.WINDOW [4,6]  MODEL.VIT.CANVAS [6,10]"


def build_dense_config(output_directory, overrides="", size="nano"):
    tokens = f"""{TINY_DENSE} {TINY_VIT * (size != "nano")}  DATA.CLASSES [bus,car,person,truck]
        SOLVER.MAX_ITER 6  SOLVER.CHECKPOINT_PERIOD 2  {overrides}""".split()
    defaults = [*TINY_CLIP, *tokens, "OUTPUT_DIR", output_directory]
    return load_config_with_defaults(f"detector_{size}", defaults)


def generate_input(size, box_count, **extra):
    """Return a training input with a random image of `size` (height, width), and random boxes."""
    corners = torch.rand(box_count, 2) * (torch.tensor(size[::-1]) - 20)
    boxes = Boxes(torch.cat([corners, corners + 4 + 16 * torch.rand(box_count, 2)], dim=1))
    instances = Instances(size, gt_boxes=boxes, gt_classes=torch.randint(4, (box_count,)))
    image = torch.randint(256, (3, *size), dtype=torch.uint8)
    return {"image": image, "instances": instances} | extra
