# ProCA as published: 16 classes, from SYNTHIA to Cityscapes. Also reports the 13-class mIoU.
_BASE_: gta5_to_cityscapes.yaml
DATA:
  CLASSES: [road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation,
            sky, person, rider, car, bus, motorcycle, bicycle]
DATASETS:
  TRAIN: [synthia_train]
PROCA:
  SOURCE_SIZE: [1280, 760]
OUTPUT_DIR: output/synthia_to_cityscapes
