# The one-stage detector on DINOv2-B, fine-tuned on one GPU.
_BASE_: detector_small.yaml
MODEL:
  TIMM:
    NAME: vit_base_patch14_dinov2.lvd142m
  BACKBONE:
    FREEZE_AT: 1  # Freeze the patch and position embeddings.
  VIT:
    WINDOW: [24, 32]
    CANVAS: [36, 64]
    DETAIL: 64
    DROPOUT: 0.0
  PYRAMID:
    CHANNELS: 192
  DENSE:
    NUM_CONVS: 2
    AUGMENTATION_RATE: 1.0
INPUT:
  MIN_SIZE_TRAIN: [460, 760]
  MAX_SIZE_TRAIN: 1600
  MIN_SIZE_TEST: 576
  MAX_SIZE_TEST: 1024
SAMPLING:
  CROP_SIZE: [384, 512]
OPTIMIZER:
  NAME: adamw
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 3000
DATALOADER:
  NUM_WORKERS: 8
OUTPUT_DIR: output/detector_base
