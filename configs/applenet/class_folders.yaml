# Base config of `train --data` for classification: CoOp's learned context on a frozen CLIP ViT.
_BASE_: ../base_classification.yaml
MODEL:
  META_ARCHITECTURE: CoOp
  CLIP:
    NAME: ViT-B-16-quickgelu
CLASSIFIER:
  AUGMENTATION: translate
  VIEWS: 2
  EPOCHS: 30
  WARMUP_EPOCHS: 1
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.002
OUTPUT_DIR: output/class_folders
