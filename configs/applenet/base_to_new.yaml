# The paper's first protocol. For its other datasets, replace PatternNet with RSICD, RESISC45
# or MLRSNet.
_BASE_: base.yaml
DATASETS:
  TRAIN: ["PatternNet:base"]
  TEST: ["PatternNet:base", "PatternNet:new"]
OUTPUT_DIR: output/applenet_base_to_new
