# Base config for all classifiers. CLASSIFIER.EPOCHS sets the training length.
RUN:
  TASK: classification
MODEL:
  META_ARCHITECTURE: LinearClassifier
  BACKBONE:
    NAME: build_image_encoder
    FREEZE_AT: 0
SOLVER:
  MAX_ITER: 10000000
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0005
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 0
  CHECKPOINT_PERIOD: 1000
