# MixStyle against the same training without it.
config: mixstyle/pacs
rows:
  baseline: {MODEL.ENCODER.HOOKS: []}
  mixstyle: {}
