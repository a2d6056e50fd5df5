_BASE_: promptstyler/base.yaml
RUN: {PRECISION: fp32}
DATA: {CLASSES: [car, bus]}
MODEL:
  DEVICE: cpu
  CLIP: {NAME: custom, WEIGHTS: random, CUSTOM: {WIDTH: 2, EMBED_DIM: 8}}
PROMPTSTYLER: {STYLES: 2, STEPS: 2}
SOLVER: {MAX_ITER: 2}
