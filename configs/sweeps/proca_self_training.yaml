# Self-training without and with ProCA's contrastive stage, and multi-scale testing.
config: proca/gta5_to_cityscapes
overrides:
  SEGMENTER.TEST_SCALES: [1.0]
  SEGMENTER.TEST_MIRROR: false
rows:
  without_contrast: {PROCA.ADAPT.ENABLED: false}
  with_contrast: {PROCA.ADAPT.ENABLED: true}
  multi_scale:
    base: with_contrast
    SEGMENTER.TEST_SCALES: [0.5, 0.75, 1.0, 1.25, 1.5, 1.75]
    SEGMENTER.TEST_MIRROR: true
