# APPLeNet's redundancy penalty, injection blocks and multi-scale features.
config: applenet/base_to_new
score: harmonic mean
rows:
  full: {}
  no_penalty: {APPLENET.PENALTY_WEIGHT: 0}
  blocks_0: {APPLENET.BLOCKS: 0}
  blocks_1: {APPLENET.BLOCKS: 1}
  blocks_3: {APPLENET.BLOCKS: 3}
  last_stage_only: {APPLENET.STAGES: [block12]}
