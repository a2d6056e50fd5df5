"""Readers for label formats. They take no config. Importing this package registers them."""

from clipgap.data.formats import (
    bdd100k,
    box_csv,
    coco,
    cvat,
    dota,
    exdark,
    image_folder,
    kitti,
    label_studio,
    labelme,
    masks,
    mot,
    voc,
    wider_face,
    yolo,
)
from clipgap.data.formats.discovery import register_reader
from clipgap.data.formats.json_labels import register_json_format
from clipgap.data.formats.text_labels import build_text_reader

# A reader does not see the files that an earlier one has read, so for each suffix, the readers
# that recognize files by content come first. The order also breaks ties between formats.
register_reader(label_studio.READER)
register_reader(labelme.READER)
register_json_format(coco.JSON_FORMAT)
register_json_format(bdd100k.JSON_FORMAT)
register_reader(cvat.READER)
register_reader(voc.READER)
register_reader(mot.READER)
register_reader(build_text_reader(kitti.TEXT_FORMAT, dota.TEXT_FORMAT, exdark.TEXT_FORMAT))
register_reader(wider_face.READER)
register_reader(yolo.READER)
register_reader(box_csv.READER)
register_reader(masks.READER)
register_reader(image_folder.READER)
