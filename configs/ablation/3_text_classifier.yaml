# The text classifier, on a learned projection of each RoI's spatial mean.
_BASE_: 4_attention_pooling.yaml
MODEL:
  CLASSIFIER: {TYPE: text_projection}
OUTPUT_DIR: output/ablation/3_text_classifier
