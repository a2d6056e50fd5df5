"""A `detector_nano` model file with random weights, and 640×360 frames to run it on."""

import numpy as np
import torch
import yaml
from detectron2.modeling import build_model
from PIL import Image

from benchmarks import generated
from clipgap import load_config
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import FILE_NAME, save_model

FRAME_SIZE, INPUT_SIZE = (640, 360), (384, 640)  # (width, height), and (height, width).


def generate_frames(count):
    """Return uint8 RGB [count, 360, 640, 3]."""
    rng = np.random.default_rng(0)
    return np.stack([generated.generate_frame(rng, FRAME_SIZE) for _ in range(count)])


def calibrate_batch_norm(model, run_network, frames):
    """Set the BatchNorm statistics of `model` to those of `frames`.

    With the initial statistics, all scores of a random network are equal, so that no threshold
    selects a given number of them.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None
    height = frames.shape[1] // 32 * 32
    with torch.no_grad():
        model.train()
        run_network(torch.from_numpy(frames[:, :height]).permute(0, 3, 1, 2))
    model.eval()


def write_nano_model(directory, frames, overrides=()):
    """Return the path of the model file, and its classes."""
    cfg = load_config("detector_nano", ["MODEL.DEVICE", "cpu", *overrides])
    torch.manual_seed(0)
    model = build_model(cfg)
    if (embeddings := getattr(model.head.classifier, "embeddings", None)) is not None:
        embeddings.copy_(torch.nn.functional.normalize(torch.randn_like(embeddings), dim=-1))
    calibrate_batch_norm(model, model.predict_candidates, frames)
    save_model(directory / FILE_NAME, cfg, model, {}, DataHistory())
    return directory / FILE_NAME, list(cfg.DATA.CLASSES)


def write_calibration_data(directory, frames, classes):
    """Write `frames` as a YOLO dataset, whose last image is the validation split."""
    for index, frame in enumerate(frames):
        split = "val" if index == len(frames) - 1 else "train"
        for name in ("images", "labels"):
            (directory / name / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(directory / f"images/{split}/{index}.jpg")
        (directory / f"labels/{split}/{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    content = {"train": "images/train", "val": "images/val", "names": classes}
    (directory / "data.yaml").write_text(yaml.safe_dump(content))
    return directory / "data.yaml"
