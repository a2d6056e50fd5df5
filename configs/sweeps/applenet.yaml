# APPLeNet against zero-shot CLIP, CoOp and CoCoOp. The last two have their own learning rate.
config: applenet/base_to_new
score: harmonic mean
rows:
  zero_shot: {MODEL.META_ARCHITECTURE: ZeroShotClip, CLASSIFIER.TEMPLATES: ["a photo of a {}."]}
  coop: {MODEL.META_ARCHITECTURE: CoOp, SOLVER.BASE_LR: 0.002, SOLVER.WARMUP_FACTOR: 0.005}
  cocoop: {MODEL.META_ARCHITECTURE: CoCoOp, SOLVER.BASE_LR: 0.002, SOLVER.WARMUP_FACTOR: 0.005}
  applenet: {}
