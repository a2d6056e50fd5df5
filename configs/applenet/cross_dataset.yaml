_BASE_: base.yaml
DATASETS:
  TRAIN: [PatternNet]
  TEST: [PatternNet, RSICD, RESISC45, MLRSNet]
OUTPUT_DIR: output/applenet_cross_dataset
