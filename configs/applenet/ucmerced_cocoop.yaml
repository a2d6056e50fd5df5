# CoCoOp's own recipe.
_BASE_: ucmerced.yaml
MODEL:
  META_ARCHITECTURE: CoCoOp
CLASSIFIER:
  EPOCHS: 10
SOLVER:
  IMS_PER_BATCH: 1
  BASE_LR: 0.002
  WARMUP_FACTOR: 0.005
OUTPUT_DIR: output/ucmerced_cocoop
