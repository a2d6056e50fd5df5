# robust_mini scaled up for one GPU and the full Diverse Weather dataset.
# NOT YET RUN at that scale: the values are extrapolated and have not been tuned.
_BASE_: robust_mini.yaml
MODEL:
  TIMM:
    NAME: vit_base_patch14_dinov2.lvd142m
  VIT:
    WINDOW: [24, 32]
    CANVAS: [46, 80]
    DETAIL: 64
  PYRAMID:
    CHANNELS: 256
  ANCHOR_GENERATOR:
    SIZES: [[12, 20, 34], [56, 88, 136], [200, 300, 450]]
  RPN:
    BATCH_SIZE_PER_IMAGE: 256
    PRE_NMS_TOPK_TRAIN: 500
    POST_NMS_TOPK_TRAIN: 400
    PRE_NMS_TOPK_TEST: 1500
    POST_NMS_TOPK_TEST: 500
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 192
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 7
    FC_DIM: 1024
INPUT:
  MIN_SIZE_TRAIN: [630, 880]
  MAX_SIZE_TRAIN: 1600
  MIN_SIZE_TEST: 720
  MAX_SIZE_TEST: 1280
SAMPLING:
  CROP_SIZE: [384, 512]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0005
  WARMUP_ITERS: 500
  MAX_ITER: 30000
  CHECKPOINT_PERIOD: 1000
DATALOADER:
  NUM_WORKERS: 8
OUTPUT_DIR: output/robust_day_clear
