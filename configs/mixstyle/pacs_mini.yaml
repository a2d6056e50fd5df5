# All four leave-one-out folds, scaled down for two CPU cores.
# A short schedule needs a high learning rate for the head and a low one for the backbone.
_BASE_: pacs.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 2
  ENCODER:
    BATCH_NORM: frozen
CLASSIFIER:
  IMAGE_SIZE: 192
  EPOCHS: 8
  WARMUP_EPOCHS: 1
OPTIMIZER:
  PRETRAINED_LR_FACTOR: 0.15
  MAX_GRAD_NORM: 10.0
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.004
DATALOADER:
  NUM_WORKERS: 0
OUTPUT_DIR: output/mixstyle_pacs_mini
