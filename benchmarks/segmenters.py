"""Time the two segmenters of `train --data` on a 480×360 image, alternating in one run.

python benchmarks/segmenters.py
"""

import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from detectron2.modeling import build_model
from PIL import Image

from clipgap import config_for_data
from clipgap.precision import autocast
from proca_seg.config import get_inference_size

REPEAT_COUNT = 20


def write_dataset(directory):
    rng = np.random.default_rng(0)
    for name, value_count in (("images", 256), ("labels", 11)):
        (directory / name).mkdir(parents=True)
        for index in range(4):
            pixels = rng.integers(value_count, size=(360, 480), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")


def build_timer(cfg):
    model, (height,) = build_model(cfg).eval(), get_inference_size(cfg)
    image = torch.randint(256, (height, height * 4 // 3, 3), dtype=torch.uint8).permute(2, 0, 1)

    def measure_seconds():
        start_time = time.perf_counter()
        with torch.no_grad(), autocast(cfg.RUN.PRECISION, model.device):
            (output,) = model([{"image": image, "height": 360, "width": 480, "labels_only": True}])
        output["labels"].cpu()
        return time.perf_counter() - start_time

    return measure_seconds


def main():
    with TemporaryDirectory() as root:
        write_dataset(data := Path(root, "data"))
        overrides = ["OUTPUT_DIR", Path(root, "run")]
        configs = [
            config_for_data({"day": data}, overrides=overrides, model=x)
            for x in ("deeplab", "small")
        ]
    timers = list(map(build_timer, configs))
    _, *rounds = [[timer() for timer in timers] for _ in range(1 + REPEAT_COUNT)]
    deeplab, vit = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    print(f"DeepLabv2: {deeplab:.0f} ms, ViT: {vit:.0f} ms, speedup: {deeplab / vit:.2f}")


if __name__ == "__main__":
    main()
