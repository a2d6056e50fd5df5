# CLIP the Gap as published: train on daytime-clear images, test on five weather conditions.
_BASE_: base_detection.yaml
DATA:
  CLASSES: [bus, bike, car, motor, person, rider, truck]
DATASETS:
  TRAIN: [daytime_clear_train]
  # The benchmark evaluates the unseen domains on their train.txt splits.
  TEST:
    - daytime_clear_test
    - night_sunny_train
    - dusk_rainy_train
    - night_rainy_train
    - daytime_foggy_train
SEMANTIC_AUG:
  SOURCE_PROMPT: an image taken during the day
  TARGET_PROMPTS:
    - an image taken on a snow night
    - an image taken on a fog night
    - an image taken on a cloudy night
    - an image taken on a rain night
    - an image taken on a stormy night
    - an image taken on a snow day
    - an image taken on a fog day
    - an image taken on a cloudy day
    - an image taken on a rain day
    - an image taken on a stormy day
    - an image taken on a snow evening
    - an image taken on a fog evening
    - an image taken on a cloudy evening
    - an image taken on a rain evening
    - an image taken on a stormy evening
SOLVER:
  STEPS: [39000]  # The authors' 40,000 includes the 1,000 iterations of stage 1.
OUTPUT_DIR: output/sdgod_day_clear
