# The one-stage detector on DINOv2-S, with a schedule for two CPU cores.
MODEL:
  META_ARCHITECTURE: DenseDetector
  ENCODER:
    SOURCE: timm
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  CLIP:
    NAME: RN50-quickgelu  # Only the text encoder is used, to embed the class names.
  BACKBONE:
    NAME: FeaturePyramid
    FREEZE_AT: 99  # Freeze the entire backbone.
  VIT:
    DROPOUT: 0.25
  DENSE:
    REFINE: true
    AUGMENTATION_RATE: 0.5
    BALANCE_POWER: 0.2
  CLASSIFIER:
    TYPE: text_projection
  AVERAGE_DECAY: 0.998
DATA:
  CLASSES: [bus, bike, car, motor, person, rider, truck]
DATASETS:
  TRAIN: [daytime_clear_train]
  TEST:
    - daytime_clear_test
    - night_sunny_train
    - dusk_rainy_train
    - night_rainy_train
    - daytime_foggy_train
INPUT:
  MIN_SIZE_TRAIN: [310, 480]
  MIN_SIZE_TRAIN_SAMPLING: range
  MIN_SIZE_TEST: 378
  MAX_SIZE_TEST: 672
SAMPLING:
  BALANCED: true
  CROP_SIZE: [192, 256]
OPTIMIZER:
  NAME: muon
  PRETRAINED_LR_FACTOR: 0.02
  MAX_GRAD_NORM: 5.0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_NORM: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  MAX_ITER: 4500
  CHECKPOINT_PERIOD: 500
DATALOADER:
  NUM_WORKERS: 0
OUTPUT_DIR: output/detector_small
