# APPLeNet's iteration count, batch size and initial context, with CoOp's learning rate.
_BASE_: ucmerced.yaml
MODEL:
  META_ARCHITECTURE: CoOp
SOLVER:
  BASE_LR: 0.002
  WARMUP_FACTOR: 0.005
OUTPUT_DIR: output/ucmerced_coop
