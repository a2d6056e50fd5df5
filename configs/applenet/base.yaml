# APPLeNet with the optimizer and inputs of the official code release.
# Each test set is evaluated against only the classes it contains.
_BASE_: ../base_classification.yaml
DATA:
  SHOTS: 16
MODEL:
  META_ARCHITECTURE: APPLeNet
  CLIP:
    NAME: ViT-B-16-quickgelu
CLASSIFIER:
  EPOCHS: 100
  WARMUP_EPOCHS: 1
  TEST_CLASSES: own
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0002
  WARMUP_METHOD: constant
  WARMUP_FACTOR: 0.0005
OUTPUT_DIR: output/applenet
