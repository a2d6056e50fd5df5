# No training. The few-shot images are sampled only to keep the test images the same.
_BASE_: ucmerced.yaml
MODEL:
  META_ARCHITECTURE: ZeroShotClip
CLASSIFIER:
  TEMPLATES: ["a photo of a {}."]
OUTPUT_DIR: output/ucmerced_zero_shot
