# ProCA's prototype updates, before self-training.
config: proca/gta5_to_cityscapes
overrides:
  SEGMENTER.TEST_SCALES: [1.0]
  SEGMENTER.TEST_MIRROR: false
  PROCA.ADAPT.ENABLED: true
  PROCA.SELF_TRAIN.ENABLED: false
rows:
  fixed: {PROCA.ADAPT.PROTOTYPE_UPDATE: fixed}
  source: {PROCA.ADAPT.PROTOTYPE_UPDATE: mixed, PROCA.ADAPT.SOURCE_SHARE: 1.0}
  mixed: {PROCA.ADAPT.PROTOTYPE_UPDATE: mixed}
  cumulative: {PROCA.ADAPT.PROTOTYPE_UPDATE: cumulative}
