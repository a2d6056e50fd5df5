# Zero-shot baseline. Set CLASSIFIER.TEMPLATES to ['{}'] for class names only, or to [imagenet]
# for the 80-template ensemble.
_BASE_: pacs.yaml
MODEL:
  META_ARCHITECTURE: ZeroShotClip
OUTPUT_DIR: output/pacs_zero_shot
