"""A writer for each box format of annotation tools and public datasets.

Each takes a root directory and scenes as in `tests.detection_data`.
"""

import csv
import io
import json
from xml.sax.saxutils import quoteattr

from tests.detection_data import list_classes, write_images, write_text_file


def to_xywh(box):
    return box[0], box[1], box[2] - box[0], box[3] - box[1]


def join_fields(*fields, separator=" "):
    return separator.join(map(str, fields))


def write_lines(path, lines):
    write_text_file(path, "".join(f"{line}\n" for line in lines))


def write_kitti(root, scenes, images="image_2", labels="label_2"):
    write_images(root / images, scenes)
    for stem, (_, boxes) in scenes.items():
        rows = [join_fields(name, 0.1, 2, -1.5, *box, 1, 2, 3, 4, 5, 6, 0.5) for name, box in boxes]
        write_lines(root / labels / f"{stem}.txt", rows)


def write_dota(root, scenes):
    write_images(root / "images", scenes)
    for stem, (_, boxes) in scenes.items():
        rows = ["imagesource:GF", "gsd:null"]
        for name, (x0, y0, x1, y1) in boxes:  # A rhombus that touches each side of the box.
            x, y = (x0 + x1) / 2, (y0 + y1) / 2
            rows.append(join_fields(x, y0, x1, y, x, y1, x0, y, name, 0))
        write_lines(root / f"labelTxt/{stem}.txt", rows)


def write_exdark(root, scenes):
    write_images(root / "ExDark/Bus", scenes)
    for stem, (_, boxes) in scenes.items():
        rows = [join_fields(name, *to_xywh(box), *[0] * 7) for name, box in boxes]
        write_lines(root / f"ExDark_Annno/Bus/{stem}.png.txt", ["% bbGt version=3", *rows])


def write_mot(root, scenes):
    """Write CVAT's variant, which has class names. Scene i is frame i + 1."""
    write_images(root / "img1", scenes)
    classes = list_classes(scenes)
    rows = [
        join_fields(frame, 1, *to_xywh(box), 1, classes.index(name) + 1, 1.0, separator=",")
        for frame, (_, boxes) in enumerate(scenes.values(), 1)
        for name, box in boxes
    ]
    write_lines(root / "gt/gt.txt", rows)
    write_lines(root / "gt/labels.txt", classes)


def write_wider_face(root, scenes):
    write_images(root / "WIDER_train/images/3--Riot", scenes)
    lines = []
    for stem, (_, boxes) in scenes.items():
        rows = [join_fields(*to_xywh(box), 2, 0, 1, 0, 2, 1, name) for name, box in boxes]
        lines += [f"3--Riot/{stem}.png", len(rows), *(rows or ["0 " * 10])]
    write_lines(root / "wider_face_split/wider_face_train_bbx_gt.txt", lines)


def write_labelme_file(path, shapes, image_path, size=(None, None)):
    content = {"version": "5.8", "shapes": shapes, "imagePath": image_path, "imageData": None}
    content |= {"imageWidth": size[0], "imageHeight": size[1]}
    write_text_file(path, json.dumps(content, indent=1, ensure_ascii=False))


def write_labelme(root, scenes):
    write_images(root, scenes)
    for stem, (image, boxes) in scenes.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [box[2:], box[:2]]}
            for name, box in boxes
        ]
        write_labelme_file(root / f"{stem}.json", shapes, f"{stem}.png", image.size)


def write_cvat_file(path, *elements):
    write_lines(path, ["<annotations>", "<version>1.1</version>", *elements, "</annotations>"])


def format_cvat_box(box, attributes=""):
    return '<box xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}/>'.format(*box, attributes)


def write_cvat(root, scenes):
    write_images(root / "images", scenes)
    elements = []
    for stem, (image, boxes) in scenes.items():
        elements.append(f'<image name="{stem}.png" width="{image.width}" height="{image.height}">')
        elements += [format_cvat_box(box, f"label={quoteattr(name)}") for name, box in boxes]
        elements.append("</image>")
    write_cvat_file(root / "annotations.xml", *elements)


def list_label_studio_regions(image, boxes):
    keys = ("x", "y", "width", "height")
    return [
        {k: 100 * v / size for k, v, size in zip(keys, to_xywh(box), image.size * 2, strict=True)}
        | {"rotation": 0, "rectanglelabels": [name]}
        for name, box in boxes
    ]


def build_label_studio_task(url, values, size=(100, 50)):
    metadata = {"from_name": "tag", "original_width": size[0], "original_height": size[1]}
    results = [metadata | {"value": value} for value in values]
    return {"data": {"image": url}, "annotations": [{"result": results}]}


def write_label_studio(root, scenes):
    write_images(root / "images", scenes)
    tasks = [
        build_label_studio_task(
            f"/data/upload/3/0badc0de-{stem.replace(' ', '_')}.png",
            list_label_studio_regions(image, boxes),
            image.size,
        )
        for stem, (image, boxes) in scenes.items()
    ]
    write_text_file(root / "export.json", json.dumps(tasks, indent=1, ensure_ascii=False))


def write_label_studio_min(root, scenes):
    write_images(root / "images", scenes)
    tasks = [
        {"id": index, "annotation_id": index, "img": f"/data/local-files/?d=images/{stem}.png"}
        | ({"tag": list_label_studio_regions(image, boxes)} if boxes else {})
        for index, (stem, (image, boxes)) in enumerate(scenes.items(), 1)
    ]
    write_text_file(root / "export.json", json.dumps(tasks, indent=1, ensure_ascii=False))


def write_csv_file(path, rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    write_text_file(path, text.getvalue())


def write_tensorflow_csv(root, scenes, delimiter=","):
    write_images(root, scenes)
    rows = [("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax")]
    for stem, (image, boxes) in scenes.items():
        objects = [(name, *box) for name, box in boxes] or [("",) * 5]
        rows += [(f"{stem}.png", *image.size, *fields) for fields in objects]
    write_csv_file(root / "_annotations.csv", rows, delimiter)


def write_retinanet_csv(root, scenes):
    write_images(root / "images", scenes)
    rows = [
        (f"images/{stem}.png", *box, name)
        for stem, (_, boxes) in scenes.items()
        for name, box in boxes or [("", ("",) * 4)]
    ]
    write_csv_file(root / "annotations.csv", rows)


# Writer -> the format's display name.
FORMAT_NAMES = {
    write_kitti: "KITTI",
    write_dota: "DOTA",
    write_exdark: "ExDark",
    write_mot: "MOT",
    write_wider_face: "WIDER FACE",
    write_labelme: "labelme JSON",
    write_cvat: "CVAT XML",
    write_label_studio: "Label Studio JSON",
    write_label_studio_min: "Label Studio JSON",
    write_tensorflow_csv: "CSV",
    write_retinanet_csv: "CSV",
}
