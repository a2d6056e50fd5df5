# Our two-stage detector, one change at a time, on a tenth of its schedule.
config: robust_mini
seeds: [0]
overrides:
  SOLVER.MAX_ITER: 800
  MODEL.CLASSIFIER.TYPE: linear
  DIVERSIFY.STRENGTH: 0.7
  DATASETS.TEST: [daytime_clear_val, night_sunny_train, dusk_rainy_train, night_rainy_train, daytime_foggy_train]
  EVAL.STRESS: true
  EVAL.AP_RULE: area  # The 11-point rule jumps by 9 points when a rare class's top detection is correct.
rows:
  imagenet: {MODEL.TIMM.NAME: resnet50.a1_in1k}
  clip: {base: imagenet, MODEL.ENCODER.SOURCE: clip}
  clip_text: {base: clip, MODEL.CLASSIFIER.TYPE: text_projection}
  clip_semantic: {base: clip_text, MODEL.ENCODER.HOOKS: [SemanticAugmentation]}
  dinov2: {base: imagenet, MODEL.TIMM.NAME: vit_small_patch14_dinov2.lvd142m}
  whole_images: {base: dinov2, SAMPLING.CROP_SIZE: [], SOLVER.IMS_PER_BATCH: 1}
  unbalanced: {base: dinov2, SAMPLING.BALANCED: false}
  no_detail: {base: dinov2, MODEL.VIT.DETAIL: 0}
  text: {base: dinov2, MODEL.CLASSIFIER.TYPE: text_projection}
  lora: {base: dinov2, MODEL.BACKBONE.FREEZE_AT: 7, MODEL.VIT.LORA_RANK: 16}
  average: {base: dinov2, MODEL.AVERAGE_DECAY: 0.999}
  diversify: {base: dinov2, DIVERSIFY.PROBABILITY: 0.5}
  align: {base: diversify, DIVERSIFY.PROBABILITY: 1.0, DIVERSIFY.ALIGN_WEIGHT: 1.0}
