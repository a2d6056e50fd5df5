# Config for `clipgap demo` on synthetic scenes. Runs in a few minutes on two CPU cores.
_BASE_: sdgod_mini.yaml
DATA:
  CLASSES: [bus, car, person, truck]
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[28, 48, 80]]
  RPN:
    POST_NMS_TOPK_TRAIN: 100
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 32
INPUT:
  MIN_SIZE_TRAIN: [192]
  MIN_SIZE_TEST: 192
SEMANTIC_AUG:
  MAX_ITER: 40
  CROP_SIZE: 128
SOLVER:
  WARMUP_ITERS: 30
  MAX_ITER: 400
OUTPUT_DIR: output/demo
