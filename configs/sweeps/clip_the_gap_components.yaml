# CLIP the Gap's ablation. Each row adds one component.
rows:
  imagenet: {config: ablation/1_imagenet}
  clip_weights: {base: imagenet, config: ablation/2_clip_weights}
  text_classifier: {base: clip_weights, config: ablation/3_text_classifier}
  attention_pooling: {base: text_classifier, config: ablation/4_attention_pooling}
  semantic_augmentation: {base: attention_pooling, config: sdgod_day_clear}
