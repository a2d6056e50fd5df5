# The one-stage detector on MobileNetV4, with a schedule for two CPU cores.
_BASE_: detector_small.yaml
MODEL:
  ENCODER:
    BATCH_NORM: batch
  TIMM:
    NAME: mobilenetv4_conv_small.e2400_r224_in1k
  BACKBONE:
    FREEZE_AT: 0
  PYRAMID:
    CHANNELS: 48
    NORM: batch
  VIT:
    DROPOUT: 0.0
  DENSE:
    REFINE: false
    AUGMENTATION_RATE: 1.0
    MOSAIC: true
INPUT:
  MIN_SIZE_TRAIN: [280, 540]
  MIN_SIZE_TEST: 360
  MAX_SIZE_TEST: 640
SAMPLING:
  CROP_SIZE: [128, 160]
OPTIMIZER:
  PRETRAINED_LR_FACTOR: 0.1  # These weights are small, so a higher rate erases them.
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.1
  MAX_ITER: 5000
OUTPUT_DIR: output/detector_nano
