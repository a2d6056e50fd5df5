# Every stage of ProCA, from CamVid's days to its dusk, at a size for two CPU cores.
_BASE_: base.yaml
DATA:
  CLASSES: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  VOID_ID: 11
  SETS:
    - {name: day_train, domain: day, images: camvid/day_train/images, labels: camvid/day_train/labels}
    - {name: day_test, domain: day, images: camvid/day_test/images, labels: camvid/day_test/labels}
    - {name: dusk_train, domain: dusk, images: camvid/dusk_train/images}
    - {name: dusk_test, domain: dusk, images: camvid/dusk_test/images, labels: camvid/dusk_test/labels}
DATASETS:
  TRAIN: [day_train]
  TEST: [day_test, dusk_test]
MODEL:
  ENCODER:
    BATCH_NORM: batch
  TIMM:
    NAME: resnet18.tv_in1k
SEGMENTER:
  OUTPUT_STRIDE: 16
  TEST_SCALES: [0.75, 1.0, 1.25]
PROCA:
  TARGET: [dusk_train]
  SOURCE_SIZE: [540]
  TARGET_SIZE: [540]
  COLOUR:
    HUE: 0.08
    GAMMA: 2.0
    GREYSCALE: 0.1
    BLUR: 0.0
  SOURCE:
    MAX_ITER: 1800
    STOP_AT: 1.0
    SCALE_RANGE: [0.7, 1.3]
    CROP: [257, 257]
    FLIP: true
  ADAPT:
    MAX_ITER: 400
    IMS_PER_BATCH: 0
    BASE_LR: 0.0002
    SCALE_RANGE: [0.7, 1.3]
    CROP: [257, 257]
    FLIP: true
  SELF_TRAIN:
    MAX_ITER: 400
    SCALE_RANGE: [0.7, 1.3]
    CROP: [257, 257]
    BASE_LR: 0.0002
    LOVASZ_WEIGHT: 0.75
    WARM_START: true
    CLASS_MIX: true
    TEACHER_DECAY: 0.99
OPTIMIZER:
  NAME: adamw
  PRETRAINED_LR_FACTOR: 1.0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0004
  WEIGHT_DECAY: 0.01
  WEIGHT_DECAY_NORM: 0.0
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 200
DATALOADER:
  NUM_WORKERS: 0
OUTPUT_DIR: output/camvid_mini
