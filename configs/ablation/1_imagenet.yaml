# Standard Faster R-CNN C4, initialized from ImageNet weights.
_BASE_: 2_clip_weights.yaml
MODEL:
  ENCODER: {SOURCE: timm, BATCH_NORM: frozen}
  TIMM: {NAME: resnet101.tv_in1k}
  BACKBONE: {FREEZE_AT: 2}
OUTPUT_DIR: output/ablation/1_imagenet
