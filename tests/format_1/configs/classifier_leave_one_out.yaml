_BASE_: mixstyle/pacs_cross_domain.yaml
RUN: {PRECISION: fp32, LOG_PERIOD: 1}
DATASETS: {TRAIN: [shapes], TEST: [shapes]}
MODEL:
  DEVICE: cpu
  ENCODER: {SOURCE: clip}
  CLIP: {NAME: custom, WEIGHTS: random, CUSTOM: {WIDTH: 2, EMBED_DIM: 8}}
CLASSIFIER: {HELD_OUT: [dark, light]}
SOLVER: {MAX_ITER: 4, IMS_PER_BATCH: 4}
EVAL: {RESAMPLES: 20}
DATALOADER: {NUM_WORKERS: 0}
