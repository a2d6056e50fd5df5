# The residual stages that MixStyle follows. The paper's stages 1 to 4 are res2 to res5.
config: mixstyle/pacs
rows:
  baseline: {MODEL.ENCODER.HOOKS: []}
  stage_1: {MIXSTYLE.STAGES: [res2]}
  stages_12: {MIXSTYLE.STAGES: [res2, res3]}
  stages_123: {MIXSTYLE.STAGES: [res2, res3, res4]}
  stages_1234: {MIXSTYLE.STAGES: [res2, res3, res4, res5]}
  stages_14: {MIXSTYLE.STAGES: [res2, res5]}
  stages_23: {MIXSTYLE.STAGES: [res3, res4]}
