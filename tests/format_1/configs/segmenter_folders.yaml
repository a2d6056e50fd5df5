_BASE_: proca/base.yaml
RUN: {PRECISION: fp32, LOG_PERIOD: 1}
DATA:
  CLASSES: [sky, car, tree]
  VOID_ID: 1
  VALIDATION: validation
  FOLDERS:
    - {name: separate, domain: day, images: streets/separate/images, labels: streets/separate/labels}
    - {name: suffixed, images: streets/suffixed, labels: streets/suffixed, label_suffix: _ids}
    - {name: validation, domain: day, images: Streets/Validation/Images, labels: Streets/Validation/Labels}
    - {name: dusk, images: dusk}
    - {name: night train, domain: night, images: streets/night/images, labels: ""}
    - {name: night.test, domain: night, images: ~/data/streets/night/images, labels: ~/data/streets/night/labels}
    - {name: unused, images: missing/images}
DATASETS: {TRAIN: [separate, suffixed], TEST: [validation, suffixed, night.test]}
MODEL:
  DEVICE: cpu
  TIMM: {NAME: resnet18, WEIGHTS: weights/resnet18.safetensors}
SEGMENTER: {TEST_SCALES: [1.0, 1.5]}
PROCA:
  TARGET: [dusk, night train]
  SOURCE_SIZE: [48]
  TARGET_SIZE: [64, 48]
  SOURCE: {MAX_ITER: 4, STOP_AT: 1.0}
  ADAPT: {ENABLED: false}
  SELF_TRAIN: {CROP: [41, 41], WARM_START: true}
SOLVER: {MAX_ITER: 4, IMS_PER_BATCH: 2, BASE_LR: 0.05}
TEST: {EVAL_PERIOD: 2}
EVAL: {RESAMPLES: 20}
DATALOADER: {NUM_WORKERS: 0}
