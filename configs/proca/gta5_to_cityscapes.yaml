# ProCA as published: 19 classes, from GTA5 to Cityscapes.
_BASE_: base.yaml
DATA:
  CLASSES: [road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation,
            terrain, sky, person, rider, car, truck, bus, train, motorcycle, bicycle]
DATASETS:
  TRAIN: [gta5_train]
  TEST: [cityscapes_val]
PROCA:
  TARGET: [cityscapes_train]
  SOURCE_SIZE: [1280, 720]
  TARGET_SIZE: [512]
  SELF_TRAIN:
    TARGET_SIZE: [1024]
OUTPUT_DIR: output/gta5_to_cityscapes
