APPLENET:
  BLOCKS: 2
  PENALTY_WEIGHT: 0.1
  STAGES: []
ARCFACE:
  ENABLED: true
  MARGIN: 0.5
  SCALE: 5.0
CLASSIFIER:
  AUGMENTATION: resized_crop
  EPOCHS: 0
  FEATURE_CACHE: ''
  HELD_OUT: []
  IMAGE_SIZE: 0
  LEAVE_ONE_OUT: false
  TEMPLATES:
  - a photo of a {}
  TEST_CLASSES: model
  VIEWS: 0
  WARMUP_EPOCHS: 0
CONTEXT:
  CLASS_POSITION: end
  LENGTH: 4
  WORDS: a photo of a
CUDNN_BENCHMARK: false
DATA:
  CLASSES:
  - sky
  - car
  - tree
  FOLDERS: []
  LABEL_NAMES:
  - - 0
    - sky
  - - 7
    - car
  - - 100
    - tree
  NAMES: []
  SETS:
  - domain: day
    name: day:train
    part: train
    path: data/day
  - domain: day
    name: day
    part: val
    path: data/day
  - domain: unlabelled (dusk)
    name: unlabelled (dusk)
    part: all
    path: data/dusk
  SHOTS: 0
  VALIDATION: ''
  VOID_ID: 200
DATALOADER:
  ASPECT_RATIO_GROUPING: true
  FILTER_EMPTY_ANNOTATIONS: true
  NUM_WORKERS: 0
  REPEAT_THRESHOLD: 0.0
  SAMPLER_TRAIN: TrainingSampler
DATASETS:
  PRECOMPUTED_PROPOSAL_TOPK_TEST: 1000
  PRECOMPUTED_PROPOSAL_TOPK_TRAIN: 2000
  PROPOSAL_FILES_TEST: []
  PROPOSAL_FILES_TRAIN: []
  TEST:
  - day
  TRAIN:
  - day:train
DIVERSIFY:
  ALIGN_WEIGHT: 0.0
  FAMILIES:
  - filter
  - blur
  - colour
  - noise
  - digital
  PROBABILITY: 0.0
  STRENGTH: 1.0
EVAL:
  AP_RULE: voc07
  COCO: false
  RESAMPLES: 20
  STRESS: false
GLOBAL:
  HACK: 1.0
INPUT:
  CROP:
    ENABLED: false
    SIZE:
    - 0.9
    - 0.9
    TYPE: relative_range
  FORMAT: BGR
  MASK_FORMAT: polygon
  MAX_SIZE_TEST: 1333
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MIN_SIZE_TRAIN:
  - 800
  MIN_SIZE_TRAIN_SAMPLING: choice
  RANDOM_FLIP: horizontal
MIXSTYLE:
  ALPHA: 0.1
  CROSS_DOMAIN: false
  PROBABILITY: 0.5
  REPLACE: false
  STAGES:
  - res2
  - res3
MODEL:
  ANCHOR_GENERATOR:
    ANGLES:
    - - -90
      - 0
      - 90
    ASPECT_RATIOS:
    - - 0.5
      - 1.0
      - 2.0
    NAME: DefaultAnchorGenerator
    OFFSET: 0.0
    SIZES:
    - - 32
      - 64
      - 128
      - 256
      - 512
  AVERAGE_DECAY: 0.0
  BACKBONE:
    FREEZE_AT: 0
    NAME: DilatedResNet
  CLASSIFIER:
    CONDITIONS: []
    PROMPTS: []
    STYLED: false
    TEMPLATE: a photo of a {}
    TYPE: text_attention
  CLIP:
    CUSTOM:
      EMBED_DIM: 32
      IMAGE_SIZE: 64
      LAYERS:
      - 1
      - 1
      - 1
      - 1
      TEXT_LAYERS: 1
      WIDTH: 8
    NAME: RN50-quickgelu
    WEIGHTS: openai
  DEVICE: cpu
  ENCODER:
    BATCH_NORM: batch
    HOOKS: []
    SOURCE: timm
  FPN:
    FUSE_TYPE: sum
    IN_FEATURES: []
    NORM: ''
    OUT_CHANNELS: 256
  KEYPOINT_ON: false
  LOAD_PROPOSALS: false
  MASK_ON: false
  META_ARCHITECTURE: DeepLabV2
  PANOPTIC_FPN:
    COMBINE:
      ENABLED: true
      INSTANCES_CONFIDENCE_THRESH: 0.5
      OVERLAP_THRESH: 0.5
      STUFF_AREA_LIMIT: 4096
    INSTANCE_LOSS_WEIGHT: 1.0
  PIXEL_MEAN:
  - 103.53
  - 116.28
  - 123.675
  PIXEL_STD:
  - 1.0
  - 1.0
  - 1.0
  PROPOSAL_GENERATOR:
    MIN_SIZE: 0
    NAME: RPN
  PYRAMID:
    CHANNELS: 128
  RESNETS:
    DEFORM_MODULATED: false
    DEFORM_NUM_GROUPS: 1
    DEFORM_ON_PER_STAGE:
    - false
    - false
    - false
    - false
    DEPTH: 50
    NORM: FrozenBN
    NUM_GROUPS: 1
    OUT_FEATURES:
    - res4
    RES2_OUT_CHANNELS: 256
    RES5_DILATION: 1
    STEM_OUT_CHANNELS: 64
    STRIDE_IN_1X1: true
    WIDTH_PER_GROUP: 64
  RETINANET:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_WEIGHTS: &id002
    - 1.0
    - 1.0
    - 1.0
    - 1.0
    FOCAL_LOSS_ALPHA: 0.25
    FOCAL_LOSS_GAMMA: 2.0
    IN_FEATURES:
    - p3
    - p4
    - p5
    - p6
    - p7
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.4
    - 0.5
    NMS_THRESH_TEST: 0.5
    NORM: ''
    NUM_CLASSES: 80
    NUM_CONVS: 4
    PRIOR_PROB: 0.01
    SCORE_THRESH_TEST: 0.05
    SMOOTH_L1_LOSS_BETA: 0.1
    TOPK_CANDIDATES_TEST: 1000
  ROI_BOX_CASCADE_HEAD:
    BBOX_REG_WEIGHTS:
    - &id001
      - 10.0
      - 10.0
      - 5.0
      - 5.0
    - - 20.0
      - 20.0
      - 10.0
      - 10.0
    - - 30.0
      - 30.0
      - 15.0
      - 15.0
    IOUS:
    - 0.5
    - 0.6
    - 0.7
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id001
    CLS_AGNOSTIC_BBOX_REG: false
    CONV_DIM: 256
    FC_DIM: 1024
    NAME: ''
    NORM: ''
    NUM_CONV: 0
    NUM_FC: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
    SMOOTH_L1_BETA: 0.0
    TRAIN_ON_PRED_BOXES: false
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 512
    IN_FEATURES:
    - res4
    IOU_LABELS:
    - 0
    - 1
    IOU_THRESHOLDS:
    - 0.5
    NAME: Res5ROIHeads
    NMS_THRESH_TEST: 0.5
    NUM_CLASSES: 80
    POSITIVE_FRACTION: 0.25
    PROPOSAL_APPEND_GT: true
    SCORE_THRESH_TEST: 0.05
  ROI_KEYPOINT_HEAD:
    CONV_DIMS:
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    LOSS_WEIGHT: 1.0
    MIN_KEYPOINTS_PER_IMAGE: 1
    NAME: KRCNNConvDeconvUpsampleHead
    NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS: true
    NUM_KEYPOINTS: 17
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: false
    CONV_DIM: 256
    NAME: MaskRCNNConvUpsampleHead
    NORM: ''
    NUM_CONV: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  RPN:
    BATCH_SIZE_PER_IMAGE: 256
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id002
    BOUNDARY_THRESH: -1
    CONV_DIMS:
    - -1
    HEAD_NAME: StandardRPNHead
    IN_FEATURES:
    - res4
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.3
    - 0.7
    LOSS_WEIGHT: 1.0
    NMS_THRESH: 0.7
    POSITIVE_FRACTION: 0.5
    POST_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 6000
    PRE_NMS_TOPK_TRAIN: 12000
    SMOOTH_L1_BETA: 0.0
  SEM_SEG_HEAD:
    COMMON_STRIDE: 4
    CONVS_DIM: 128
    IGNORE_VALUE: 255
    IN_FEATURES:
    - p2
    - p3
    - p4
    - p5
    LOSS_WEIGHT: 1.0
    NAME: DeepLabV2Head
    NORM: GN
    NUM_CLASSES: 54
  TIMM:
    NAME: resnet18.tv_in1k
    WEIGHTS: weights/resnet18.safetensors
  VIT:
    CANVAS:
    - 24
    - 42
    DETAIL: 32
    LORA_RANK: 0
    WINDOW:
    - 12
    - 16
  WEIGHTS: ''
OPTIMIZER:
  MAX_GRAD_NORM: 0.0
  NAME: adamw
  PRETRAINED_LR_FACTOR: 1.0
OUTPUT_DIR: runs/segmenter_default
PROCA:
  ADAPT:
    BASE_LR: 0.0002
    COLOUR: true
    CONFIDENCE: logit
    CONTRAST:
      FEATURE_SOURCE: 1.0
      FEATURE_TARGET: 1.0
      OUTPUT_SOURCE: 1.0
      OUTPUT_TARGET: 1.0
    CROP:
    - 41
    - 41
    ENABLED: true
    FLIP: true
    IMS_PER_BATCH: 0
    LOVASZ_WEIGHT: 0.75
    MAX_ITER: 4
    PROTOTYPE_UPDATE: cumulative
    SCALE_RANGE:
    - 0.7
    - 1.3
    SOURCE_SHARE: 0.5
    STOP_AT: 1.0
    TEMPERATURE: 50.0
    THRESHOLD: 0.0
  BALANCE_CLASSES: true
  CACHE_GB: 20.0
  COLOUR:
    BLUR: 0.0
    BRIGHTNESS: 0.5
    CONTRAST: 0.5
    GAMMA: 2.0
    GREYSCALE: 0.1
    HUE: 0.08
    SATURATION: 0.5
  PSEUDO_LABELS:
    CAP: 0.9
    QUANTILE: 0.6
  SELF_TRAIN:
    BASE_LR: 0.0002
    CLASS_MIX: true
    COLOUR: true
    CROP:
    - 41
    - 41
    ENABLED: true
    FLIP: true
    IMS_PER_BATCH: 0
    LOVASZ_WEIGHT: 0.75
    MAX_ITER: 4
    SCALE_RANGE:
    - 0.7
    - 1.3
    SOURCE_WEIGHT: 0.0
    STOP_AT: 1.0
    TARGET_SIZE: &id004 []
    TEACHER_DECAY: 0.99
    WARM_START: true
  SOURCE:
    BASE_LR: 0.0
    COLOUR: false
    CROP:
    - 41
    - 41
    FLIP: true
    IMS_PER_BATCH: 0
    LOVASZ_WEIGHT: 0.75
    MAX_ITER: 4
    SCALE_RANGE:
    - 0.7
    - 1.3
    STOP_AT: 1.0
  SOURCE_SIZE: &id003
  - 48
  TARGET:
  - unlabelled (dusk)
  TARGET_SIZE: *id003
PROMPTSTYLER:
  BASE_LR: 0.002
  CONTENT_WEIGHT: 1.0
  DIVERSITY_WEIGHT: 1.0
  STEPS: 100
  STYLES: 80
  TEMPLATES:
  - a {style} style of a {}
RUN:
  LOG_PERIOD: 1
  PRECISION: fp32
  TASK: segmentation
SAMPLING:
  BALANCED: false
  CROP_SIZE: []
SEED: 0
SEGMENTER:
  OUTPUT_STRIDE: 16
  TEST_MIRROR: false
  TEST_SCALES:
  - 1.0
  TEST_SIZE: *id004
SEMANTIC_AUG:
  BASE_LR: 0.01
  BATCH_NORM: frozen
  CROPS_PER_IMAGE: 15
  CROPS_PER_PROMPT: 4
  CROP_SIZE: 400
  IMS_PER_BATCH: 4
  MAX_ITER: 1000
  PROBABILITY: 0.5
  SOURCE_PROMPT: ''
  TARGET_PROMPTS: []
SOLVER:
  AMP:
    ENABLED: false
  BASE_LR: 0.0004
  BIAS_LR_FACTOR: 1.0
  CHECKPOINT_PERIOD: 200
  CLIP_GRADIENTS:
    CLIP_TYPE: value
    CLIP_VALUE: 1.0
    ENABLED: false
    NORM_TYPE: 2.0
  GAMMA: 0.1
  IMS_PER_BATCH: 2
  LR_SCHEDULER_NAME: WarmupPolyLR
  MAX_ITER: 4
  MOMENTUM: 0.9
  NESTEROV: false
  REFERENCE_WORLD_SIZE: 0
  STEPS:
  - 30000
  WARMUP_FACTOR: 0.001
  WARMUP_ITERS: 1
  WARMUP_METHOD: linear
  WEIGHT_DECAY: 0.01
  WEIGHT_DECAY_BIAS: null
  WEIGHT_DECAY_NORM: 0.0
TEST:
  AUG:
    ENABLED: false
    FLIP: true
    MAX_SIZE: 4000
    MIN_SIZES:
    - 400
    - 500
    - 600
    - 700
    - 800
    - 900
    - 1000
    - 1100
    - 1200
  DETECTIONS_PER_IMAGE: 100
  EVAL_PERIOD: 0
  EXPECTED_RESULTS: []
  KEYPOINT_OKS_SIGMAS: []
  PRECISE_BN:
    ENABLED: false
    NUM_ITER: 200
VERSION: 2
VIS_PERIOD: 0
