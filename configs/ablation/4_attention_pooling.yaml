# The full method except semantic augmentation. Row 5, which adds it, is sdgod_day_clear.yaml.
_BASE_: ../sdgod_day_clear.yaml
MODEL:
  ENCODER: {HOOKS: []}
OUTPUT_DIR: output/ablation/4_attention_pooling
