# CLIP the Gap's published detector and optimizer. Other keys use detectron2's C4 defaults.
MODEL:
  META_ARCHITECTURE: ClipRCNN
  CLIP:
    NAME: RN101-quickgelu
  BACKBONE:
    NAME: ResNetEncoder
    FREEZE_AT: 3  # Freeze the stem, layer1 and layer2.
  ENCODER:
    BATCH_NORM: batch
    HOOKS: [SemanticAugmentation]
  RPN:
    HEAD_NAME: MixedPrecisionRPNHead
  ROI_HEADS:
    NAME: ClipROIHeads
INPUT:
  MIN_SIZE_TRAIN: [600]
  MIN_SIZE_TEST: 600
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0001
  WEIGHT_DECAY_NORM: 0.0001
  WARMUP_ITERS: 0
  MAX_ITER: 100000
  CHECKPOINT_PERIOD: 1000
