# A light decoder on frozen DINOv2-S, with self-training, at a size for two CPU cores.
_BASE_: camvid_mini.yaml
MODEL:
  META_ARCHITECTURE: PyramidSegmenter
  ENCODER:
    BATCH_NORM: frozen
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  BACKBONE:
    NAME: FeaturePyramid
    FREEZE_AT: 99  # Freeze the entire backbone.
  SEM_SEG_HEAD:
    NAME: LightDecoder
  VIT:
    CANVAS: [24, 32]
    DROPOUT: 0.1
SEGMENTER:
  OUTPUT_STRIDE: 8  # The default, which this network does not read.
  TEST_SCALES: [1.0]
  TEST_MIRROR: false
PROCA:
  SOURCE_SIZE: [384]
  TARGET_SIZE: [384]
  SOURCE:
    CROP: [256, 192]
    SCALE_RANGE: [0.8, 1.3]
    COLOUR: true
  ADAPT:
    ENABLED: false
    CROP: [256, 192]
    SCALE_RANGE: [0.8, 1.3]
    BASE_LR: 0.0003
  SELF_TRAIN:
    CROP: [256, 192]
    SCALE_RANGE: [0.8, 1.3]
    BASE_LR: 0.0003
OPTIMIZER:
  NAME: muon
  PRETRAINED_LR_FACTOR: 0.02
  MAX_GRAD_NORM: 5.0
SOLVER:
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
OUTPUT_DIR: output/camvid_vit
