# ProCA's contrastive terms, before self-training. The first row has as many steps as the others,
# but neither color augmentation nor target images, like the paper's baseline.
config: proca/gta5_to_cityscapes
overrides:
  SEGMENTER.TEST_SCALES: [1.0]
  SEGMENTER.TEST_MIRROR: false
  PROCA.SOURCE.COLOUR: false
  PROCA.ADAPT.ENABLED: true
  PROCA.SELF_TRAIN.ENABLED: false
rows:
  plain_control: {PROCA.ADAPT.CONTROL: true, PROCA.ADAPT.COLOUR: false}
  source_only: {PROCA.ADAPT.ENABLED: false}
  color_control: {PROCA.ADAPT.CONTROL: true}
  no_contrast:  # Target images still update BatchNorm's running statistics.
    PROCA.ADAPT.CONTRAST: {FEATURE_SOURCE: 0, FEATURE_TARGET: 0, OUTPUT_SOURCE: 0, OUTPUT_TARGET: 0}
  feature_level:
    base: no_contrast
    PROCA.ADAPT.CONTRAST: {FEATURE_SOURCE: 1, FEATURE_TARGET: 1}
  output_level:
    base: no_contrast
    PROCA.ADAPT.CONTRAST: {OUTPUT_SOURCE: 1, OUTPUT_TARGET: 1}
  source_terms:
    base: no_contrast
    PROCA.ADAPT.CONTRAST: {FEATURE_SOURCE: 1, OUTPUT_SOURCE: 1}
  target_terms:
    base: no_contrast
    PROCA.ADAPT.CONTRAST: {FEATURE_TARGET: 1, OUTPUT_TARGET: 1}
  both_levels:
    base: no_contrast
    PROCA.ADAPT.CONTRAST: {FEATURE_SOURCE: 1, FEATURE_TARGET: 1, OUTPUT_SOURCE: 1, OUTPUT_TARGET: 1}
  dot_product: {base: both_levels, PROCA.ADAPT.SIMILARITY: dot}
