"""Synthetic pedestrians in the layout of Market-1501. An identity is a pair of colors."""

import numpy as np

from tests.segmentation_data import save_image

TINY_RUN = """MODEL.DEVICE cpu  DATALOADER.NUM_WORKERS 0  EVAL.RESAMPLES 20  RUN.PRECISION fp32
    MODEL.TIMM.NAME resnet18  MODEL.TIMM.WEIGHTS random  REID.INPUT_SIZE [64,32]
    REID.EMBEDDING_DIM 32  SOLVER.IMS_PER_BATCH 6  SOLVER.MAX_ITER 1"""
TINY_REID = TINY_RUN.split()


def write_market(root, seed):
    rng = np.random.default_rng(seed)

    def write_person(directory, identity, camera, colors):
        pixels = colors.repeat(32, axis=0)[:, None] + rng.normal(0, 10, (64, 32, 3))
        name = f"{identity:04}" if identity >= 0 else "-1"
        path = root / directory / f"{name}_c{camera}s1_000451_03.jpg"
        save_image(pixels.clip(0, 255).astype(np.uint8), path)

    for identity, colors in enumerate(rng.integers(256, size=(12, 2, 3)), -1):
        directory = "bounding_box_train" if 0 < identity < 7 else "bounding_box_test"
        for camera in (1, 2, 3) if identity > 0 else (1,):
            write_person(directory, identity, camera, colors)
        if identity >= 7:
            write_person("query", identity, 1, colors)
