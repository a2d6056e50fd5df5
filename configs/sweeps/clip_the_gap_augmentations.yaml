# Random augmentations, and those of unrelated concepts, in place of the learned weather.
# The noise level and the unrelated prompts are our choices.
config: sdgod_day_clear
rows:
  none: {MODEL.ENCODER.HOOKS: []}
  random: {SEMANTIC_AUG.RANDOM_STD: 1.0}
  unrelated:
    SEMANTIC_AUG.TARGET_PROMPTS:
      - an image of a desert
      - an image of an ocean
      - an image of a forest
      - an image of a mountain
  weather: {}
