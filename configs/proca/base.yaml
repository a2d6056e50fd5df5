# ProCA's network, optimizer and stages, as in the code release behind the published results.
RUN:
  TASK: segmentation
MODEL:
  META_ARCHITECTURE: DeepLabV2
  BACKBONE:
    NAME: DilatedResNet
    FREEZE_AT: 0
  SEM_SEG_HEAD:
    NAME: DeepLabV2Head
  ENCODER:
    SOURCE: timm
    BATCH_NORM: sync
  TIMM:
    NAME: resnet101.tv_in1k
SEGMENTER:
  TEST_SCALES: [0.5, 0.75, 1.0, 1.25, 1.5, 1.75]
  TEST_MIRROR: true
PROCA:
  SOURCE:
    MAX_ITER: 31250
    STOP_AT: 0.64  # 20,000 iterations.
  ADAPT:
    IMS_PER_BATCH: 4
    BASE_LR: 0.0025
  SELF_TRAIN:
    SCALE_RANGE: [0.5, 1.5]
    CROP: [1024, 512]
    FLIP: true
OPTIMIZER:
  PRETRAINED_LR_FACTOR: 0.1
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.005  # Learning rate of the head.
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0005
  LR_SCHEDULER_NAME: WarmupPolyLR
  WARMUP_ITERS: 0
  MAX_ITER: 90000
  CHECKPOINT_PERIOD: 1000
