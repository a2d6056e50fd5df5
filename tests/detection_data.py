"""Synthetic detection scenes, and a writer for each label format."""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from clipgap.demo.scenes import draw_scene


def generate_scenes(count=6, class_renames=None):
    """Return {name: (image, [(class name, box), ...])}. The last image has no boxes."""
    rng, scenes = np.random.default_rng(0), {}
    for index in range(count):
        pixels, objects = draw_scene(rng)
        image = Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8))
        boxes = [
            ((class_renames or {}).get(name, name), [round(x) for x in box])
            for name, box in objects
        ]
        scenes[f"frame {index} é"] = image, boxes * (index < count - 1)
    return scenes


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_images(directory, scenes):
    directory.mkdir(parents=True, exist_ok=True)
    for name, (image, _) in scenes.items():
        image.save(directory / f"{name}.png")


def list_classes(scenes):
    return sorted({name for _, boxes in scenes.values() for name, _ in boxes}, reverse=True)


def write_voc(root, scenes, images="JPEGImages", labels="Annotations"):
    write_images(root / images, scenes)
    for name, (_, boxes) in scenes.items():
        objects = "".join(
            f"<object>\n<name>{escape(label)}</name>\n<bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}"
            f"</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>\n</object>\n"
            for label, (x0, y0, x1, y1) in boxes
        )
        write_text_file(root / labels / f"{name}.xml", f"<annotation>\n{objects}</annotation>\n")


def write_coco(root, scenes, images="images", labels="annotations/instances.json"):
    write_images(root / images, scenes)
    category_ids = {name: 7 * index for index, name in enumerate(list_classes(scenes))}
    content = {"images": [], "annotations": []}
    content["categories"] = [
        {"id": record_id, "name": name} for name, record_id in category_ids.items()
    ]
    for record_id, (name, (image, boxes)) in enumerate(reversed(scenes.items())):
        size = {"width": image.width, "height": image.height}
        content["images"].append({"id": record_id, "file_name": f"{name}.png", **size})
        for label, (x0, y0, x1, y1) in boxes:
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
            annotation_ids = {"id": 1 + len(content["annotations"]), "image_id": record_id}
            content["annotations"].append(
                annotation_ids | {"category_id": category_ids[label]} | box
            )
    write_text_file(root / labels, json.dumps(content, indent=1, ensure_ascii=False))


def write_bdd(root, scenes, images="images/100k", labels="labels/det.json"):
    write_images(root / images, scenes)
    frames = []
    for name, (_, boxes) in scenes.items():
        corners = ("x1", "y1", "x2", "y2")
        objects = [{"category": c, "box2d": dict(zip(corners, b, strict=True))} for c, b in boxes]
        lane = {"category": "lane", "poly2d": [{"vertices": [[0, 0], [9, 9]]}]}
        frames.append({"name": f"{name}.png"} | ({"labels": [*objects, lane]} if boxes else {}))
    write_text_file(root / labels, json.dumps(frames, indent=1, ensure_ascii=False))


def write_yolo(root, scenes, images="images", labels="labels", polygons=False, classes=None):
    write_images(root / images, scenes)
    classes = classes or list_classes(scenes)
    for name, (image, boxes) in scenes.items():
        lines = []
        for label, box in boxes:
            x0, y0, x1, y1 = np.divide(box, image.size * 2)
            values = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
            values = [x0, y0, x1, (y0 + y1) / 2, (x0 + x1) / 2, y1] if polygons else values
            lines.append(" ".join(map(str, [classes.index(label), *values])) + "\n")
        if lines:
            write_text_file(root / labels / f"{name}.txt", "".join(lines))
    write_text_file(root / "data.yaml", f"names: {json.dumps(classes)}\n")


def write_polygons(root, scenes, **directories):
    write_yolo(root, scenes, polygons=True, **directories)


WRITERS = {
    "voc": write_voc,
    "coco": write_coco,
    "bdd": write_bdd,
    "yolo": write_yolo,
    "polygons": write_polygons,
}


def add_formatting_noise(root):
    """Add OS metadata files, BOMs, CRLF line endings and case changes; return the new root."""
    for path in sorted(root.rglob("*"), reverse=True):
        if path.is_dir():
            (path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
            (path / "Thumbs.db").write_bytes(b"\xd0\xcf")
        elif path.suffix == ".png":
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        else:
            text = path.read_text("utf-8").replace("\n", "\r\n\r\n").replace("car", "Car")
            path.write_bytes(f"\ufeff\r\n{text}".encode())
        # macOS also stores file names in NFD, where é is two code points.
        name = (
            path.name.upper()
            if path.suffix != ".png"
            else path.stem.replace("é", "e\u0301") + ".PNG"
        )
        path.rename(path.with_name(name))
    return root.rename(root.with_name(f"{root.name} données (1)"))
