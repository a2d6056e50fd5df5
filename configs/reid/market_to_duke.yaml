# MixStyle's cross-dataset re-identification with ResNet-50, and random pairing.
_BASE_: ../base_classification.yaml
RUN:
  TASK: reid
DATASETS:
  TRAIN: [market1501]
  TEST: [market1501, dukemtmc]
MODEL:
  META_ARCHITECTURE: IdentityEmbedder
  ENCODER:
    SOURCE: timm
    BATCH_NORM: batch
    HOOKS: [MixStyle]
  TIMM:
    NAME: resnet50.tv_in1k
CLASSIFIER:
  EPOCHS: 60
OPTIMIZER:
  PRETRAINED_LR_FACTOR: 0.2
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.05
  WEIGHT_DECAY: 0.00001
  WEIGHT_DECAY_NORM: 0.00001
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  STEPS: [8100]  # 20 epochs of 12,936 images.
OUTPUT_DIR: output/reid_market_to_duke
