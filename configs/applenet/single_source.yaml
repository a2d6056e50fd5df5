# The v2 datasets have 16 classes in common.
_BASE_: base.yaml
DATASETS:
  TRAIN: [PatternNetv2]
  TEST: [PatternNetv2, RSICDv2, RESISC45v2, MLRSNetv2]
CLASSIFIER:
  TEST_CLASSES: model
OUTPUT_DIR: output/applenet_single_source
