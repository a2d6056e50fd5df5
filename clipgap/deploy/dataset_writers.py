"""Writing model-labeled boxes in the COCO and YOLO formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from clipgap.utils.files import write_json, write_text

IMAGE_DIRECTORY = "images/train"
DESCRIPTION = "Model-labeled by clipgap. No person has checked these boxes."


@dataclass(frozen=True, slots=True)
class LabeledImage:
    file_name: str  # In IMAGE_DIRECTORY. The stem is unique.
    width: int
    height: int
    boxes: np.ndarray  # [D, 4] as x0, y0, x1, y1.
    scores: np.ndarray  # [D]
    classes: np.ndarray  # [D]


def write_coco(directory: Path, images: Sequence[LabeledImage], classes: Sequence[str]) -> None:
    records = []
    annotations: list[dict[str, object]] = []
    for image_id, image in enumerate(images, 1):
        size = {"width": image.width, "height": image.height}
        records.append({"id": image_id, "file_name": image.file_name} | size)
        rows = zip(image.boxes.tolist(), image.scores.tolist(), image.classes.tolist(), strict=True)
        for (x0, y0, x1, y1), score, class_index in rows:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_index + 1,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "iscrowd": 0,
                    "score": round(score, 4),
                }
            )
    content = {
        "info": {"description": DESCRIPTION},
        "licenses": [],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes, 1)],
        "images": records,
        "annotations": annotations,
    }
    write_json(directory / "annotations/instances_train.json", content, indent=None)


def write_yolo(directory: Path, images: Sequence[LabeledImage], classes: Sequence[str]) -> None:
    label_directory = directory / "labels/train"
    label_directory.mkdir(parents=True)
    for image in images:
        starts, ends = np.split(image.boxes / np.tile([image.width, image.height], 2), 2, axis=1)
        rows = np.column_stack([image.classes, (starts + ends) / 2, ends - starts])
        np.savetxt(label_directory / f"{Path(image.file_name).stem}.txt", rows, "%d" + " %.10f" * 4)
    # ultralytics requires `val`.
    content = {"train": IMAGE_DIRECTORY, "val": IMAGE_DIRECTORY, "names": dict(enumerate(classes))}
    text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
    write_text(directory / "data.yaml", f"# {DESCRIPTION}\n{text}")


WRITERS = {"coco": write_coco, "yolo": write_yolo}
