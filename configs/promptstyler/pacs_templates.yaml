# Each style uses a different one of CLIP's 80 prompt templates.
# Not in the paper, and no improvement in our experiment.
_BASE_: pacs.yaml
PROMPTSTYLER:
  TEMPLATES: [imagenet]
OUTPUT_DIR: output/promptstyler_pacs_templates
