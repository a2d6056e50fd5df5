# This project's detector, scaled down to train in 30 minutes on two CPU cores.
_BASE_: sdgod_day_clear.yaml
MODEL:
  ENCODER:
    SOURCE: timm
    BATCH_NORM: frozen
    HOOKS: []
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  CLIP:
    NAME: RN50-quickgelu  # Only the text encoder is used, to embed the class names.
  BACKBONE:
    NAME: FeaturePyramid
    FREEZE_AT: 99  # Freeze the entire backbone.
  CLASSIFIER:
    TYPE: text_projection
  ANCHOR_GENERATOR:
    SIZES: [[10, 19], [35, 64], [115, 210]]
    OFFSET: 0.5
  RPN:
    IN_FEATURES: [p3, p4, p5]
    IOU_THRESHOLDS: [0.3, 0.5]
    BATCH_SIZE_PER_IMAGE: 128
    PRE_NMS_TOPK_TRAIN: 150
    POST_NMS_TOPK_TRAIN: 150
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TEST: 200
    LOSS_WEIGHT: 2.0
  ROI_HEADS:
    NAME: LightROIHeads
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 96
    POSITIVE_FRACTION: 0.33
    SCORE_THRESH_TEST: 0.01
    NMS_THRESH_TEST: 0.4
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 5
    FC_DIM: 512
    BBOX_REG_LOSS_WEIGHT: 0.5
    CLS_AGNOSTIC_BBOX_REG: true
INPUT:
  MIN_SIZE_TRAIN: [330, 460]
  MIN_SIZE_TRAIN_SAMPLING: range
  MIN_SIZE_TEST: 378
  MAX_SIZE_TEST: 672
SAMPLING:
  BALANCED: true
  CROP_SIZE: [192, 256]
SEMANTIC_AUG:  # Used only with a CLIP ResNet and the SemanticAugmentation hook.
  MAX_ITER: 100
  CROPS_PER_IMAGE: 2
  CROP_SIZE: 240
  CROPS_PER_PROMPT: 2
OPTIMIZER:
  NAME: adamw
  PRETRAINED_LR_FACTOR: 0.05
  MAX_GRAD_NORM: 5.0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_NORM: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 8000
  CHECKPOINT_PERIOD: 500
DATALOADER:
  NUM_WORKERS: 0
OUTPUT_DIR: output/robust_mini
