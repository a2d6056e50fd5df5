# MixStyle in cross-dataset re-identification. For the other direction, pass reid/duke_to_market.
config: reid/market_to_duke
rows:
  baseline: {MODEL.ENCODER.HOOKS: []}
  mixstyle: {}
