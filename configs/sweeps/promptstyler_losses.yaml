# PromptStyler's two style losses, and its classification loss.
config: promptstyler/pacs
rows:
  random_styles: {PROMPTSTYLER.DIVERSITY_WEIGHT: 0, PROMPTSTYLER.CONTENT_WEIGHT: 0}
  diversity_only: {PROMPTSTYLER.CONTENT_WEIGHT: 0}
  content_only: {PROMPTSTYLER.DIVERSITY_WEIGHT: 0}
  both: {}
  softmax: {base: both, ARCFACE.ENABLED: false}
