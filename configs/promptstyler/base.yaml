# PromptStyler as published, with RN50. Requires only the class names, from DATA.CLASSES or the
# test dataset's directories.
_BASE_: ../base_classification.yaml
MODEL:
  META_ARCHITECTURE: PromptStyler
CLASSIFIER:
  EPOCHS: 50
SOLVER:
  IMS_PER_BATCH: 128
  BASE_LR: 0.005
  WEIGHT_DECAY: 0.0
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  STEPS: []
OUTPUT_DIR: output/promptstyler
