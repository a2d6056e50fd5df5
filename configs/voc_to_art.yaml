# CLIP the Gap as published: train on photographs, test on comics and watercolors.
_BASE_: base_detection.yaml
DATA:
  CLASSES: [bicycle, bird, car, cat, dog, person]
  VALIDATION: voc_2012_val
DATASETS:
  TRAIN: [voc_2007_trainval, voc_2012_train]
  TEST: [voc_2007_test, comic_test, watercolor_test]
SEMANTIC_AUG:
  SOURCE_PROMPT: a realistic image
  TARGET_PROMPTS:
    - an image in the comics style
    - an image in the painting style
    - an image in the cartoon style
    - an image in the digital-art style
    - an image in the sketch style
    - an image in the watercolor painting style
    - an image in the oil painting style
SOLVER:
  BASE_LR: 0.0001
  STEPS: []
TEST:
  EVAL_PERIOD: 5000
OUTPUT_DIR: output/voc_to_art
