"""Synthetic datasets of any size. Images are hard links to a few files, to save disk space."""

import json
import os
from functools import partial
from itertools import cycle

import numpy as np
from PIL import Image

from clipgap.demo.scenes import draw_scene

CLASSES = ["bus", "bike", "car", "motor", "person", "rider", "truck"]
MEAN_BOXES_PER_IMAGE = 10.4  # Matches the night images of Diverse Weather.
NUM_UNIQUE_FILES = 32
FRAMES_PER_VIDEO = 100


def generate_frame(rng, size):
    """Return a synthetic image, with noise so that its JPEG file is as large as a photograph's."""
    scene = Image.fromarray((255 * draw_scene(rng)[0].clip(0, 1)).astype(np.uint8))
    pixels = np.array(scene.resize(size)) + rng.normal(0, 6, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_files(paths, save, unique_count=NUM_UNIQUE_FILES):
    """Call `save` on the first `unique_count` paths and hard-link the rest to those files."""
    for directory in {path.parent for path in paths}:
        directory.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(paths):
        if index < unique_count:
            save(path)
        else:
            os.link(paths[index % unique_count], path)


def write_frames(directory, count, size, seed=0):
    rng, paths = np.random.default_rng(seed), [directory / f"{i:06}.jpg" for i in range(count)]
    write_files(paths, lambda path: generate_frame(rng, size).save(path, quality=90))
    return paths


def generate_boxes(rng, count, size):
    corners = rng.uniform(0, 0.85, (count, 2))
    normalized_boxes = np.hstack([corners, corners + rng.uniform(0.02, 0.15, (count, 2))])
    return (normalized_boxes * (size * 2)).round().astype(int)


def write_detection_dataset(root, count, size=(640, 360), annotation_format="voc"):
    names = [path.stem for path in write_frames(root / "JPEGImages", count, size)]
    write_annotations(root, names, size, annotation_format)
    return root


def write_video_frames(root, count, size):
    """Write one directory per video, with the same file names in each. Return the image ids."""
    rng = np.random.default_rng(0)
    names = [f"video_{i // FRAMES_PER_VIDEO}/frame_{i % FRAMES_PER_VIDEO}" for i in range(count)]
    paths = [root / f"JPEGImages/{name}.jpg" for name in names]
    write_files(paths, lambda path: generate_frame(rng, size).save(path))
    return names


def write_annotations(root, names, size, annotation_format, link_files=False):
    """Write `root`/Annotations. With `link_files`, the per-image files are hard links too."""
    rng, directory = np.random.default_rng(0), root / "Annotations"
    directory.mkdir(parents=True)
    unique_count, unique_objects = NUM_UNIQUE_FILES if link_files else len(names), []
    for _ in range(unique_count):
        boxes = generate_boxes(rng, rng.poisson(MEAN_BOXES_PER_IMAGE), size).tolist()
        classes = rng.integers(7, size=len(boxes)).tolist()
        unique_objects.append(list(zip(classes, boxes, strict=True)))
    annotations = dict(zip(names, cycle(unique_objects)))
    if annotation_format in ("coco", "bdd"):
        {"coco": _write_coco, "bdd": _write_bdd}[annotation_format](directory, annotations)
        return
    if annotation_format == "voc":
        suffix, format_objects = ".xml", _format_voc
        (root / "ImageSets/Main").mkdir(parents=True)
        (root / "ImageSets/Main/train.txt").write_text("\n".join(names))
    else:
        suffix, format_objects = ".txt", partial(_format_yolo, size=size)
        (directory / "classes.txt").write_text("\n".join(CLASSES))
    texts = map(format_objects, unique_objects)
    paths = [directory / f"{name}{suffix}" for name in names]
    write_files(paths, lambda path: path.write_text(next(texts)), unique_count)


def _format_voc(objects):
    tags = "<pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>"
    text = "".join(
        f"<object><name>{CLASSES[index]}</name>{tags}<bndbox><xmin>{x0 + 1}</xmin><ymin>"
        f"{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for index, (x0, y0, x1, y1) in objects
    )
    return f"<annotation>\n{text}</annotation>\n"


def _format_yolo(objects, size):
    rows = (
        (index, np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], size * 2))
        for index, (x0, y0, x1, y1) in objects
    )
    return "".join(f"{index} {' '.join(f'{x:.6f}' for x in box)}\n" for index, box in rows)


def _write_coco(directory, annotations):
    content = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "images": [{"id": name, "file_name": f"{name}.jpg"} for name in annotations],
        "annotations": [
            {"image_id": name, "category_id": index, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, objects in annotations.items()
            for index, (x0, y0, x1, y1) in objects
        ],
    }
    (directory / "coco.json").write_text(json.dumps(content))


def _write_bdd(directory, annotations):
    def to_label(index, box):
        return {
            "category": CLASSES[index],
            "box2d": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)),
        }

    frames = [
        {"name": f"{name}.jpg", "labels": [to_label(*obj) for obj in objects]}
        for name, objects in annotations.items()
    ]
    (directory / "bdd.json").write_text(json.dumps(frames))


def write_segmentation_dataset(root, count, size=(640, 360)):
    rng = np.random.default_rng(0)

    def save_label_map(path):
        label_map = Image.fromarray(rng.integers(7, size=(9, 16), dtype=np.uint8))
        label_map.resize(size, Image.Resampling.NEAREST).save(path)

    frame_paths = write_frames(root / "images", count, size)
    write_files([root / f"masks/{path.stem}.png" for path in frame_paths], save_label_map)
    return root


def write_classification_dataset(root, count, size=(640, 360)):
    for seed, name in enumerate(CLASSES[:4]):
        write_frames(root / name, count // 4, size, seed)
    return root


def generate_detections(samples, per_image=100):
    """Return detection columns, `per_image` rows each: jittered ground truth, then random boxes."""
    rng, count = np.random.default_rng(1), per_image * len(samples)
    boxes = generate_boxes(rng, count, (samples[0].width, samples[0].height)).astype(np.float32)
    classes, scores = rng.integers(7, size=count), rng.random(count, np.float32) ** 4
    for start, sample in zip(range(0, count, per_image), samples, strict=True):
        rows = slice(start, start + len(sample.boxes))
        boxes[rows] = sample.boxes + rng.normal(0, 2, sample.boxes.shape)
        classes[rows], scores[rows] = sample.classes, scores[rows] ** 0.1
    images = np.arange(len(samples)).repeat(per_image)
    return {"images": images, "boxes": boxes, "scores": scores, "classes": classes}
