# MixStyle as released, with random pairing: one ResNet-18 per held-out domain.
_BASE_: ../base_classification.yaml
DATASETS:
  TRAIN: [pacs]
  TEST: [pacs]
MODEL:
  ENCODER:
    SOURCE: timm
    BATCH_NORM: batch
    HOOKS: [MixStyle]
  TIMM:
    NAME: resnet18.tv_in1k
MIXSTYLE:
  STAGES: [res2, res3, res4]
CLASSIFIER:
  LEAVE_ONE_OUT: true
  AUGMENTATION: translate
  EPOCHS: 50
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.001
OUTPUT_DIR: output/mixstyle_pacs
