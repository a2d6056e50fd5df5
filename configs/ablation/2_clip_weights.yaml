# CLIP's weights, with a linear classifier on each RoI's spatial mean.
_BASE_: 4_attention_pooling.yaml
MODEL:
  CLASSIFIER: {TYPE: linear}
OUTPUT_DIR: output/ablation/2_clip_weights
