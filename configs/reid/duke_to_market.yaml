_BASE_: market_to_duke.yaml
DATASETS:
  TRAIN: [dukemtmc]
SOLVER:
  STEPS: [10340]  # 20 epochs of 16,522 images.
OUTPUT_DIR: output/reid_duke_to_market
