_BASE_: pacs.yaml
DATASETS:
  TRAIN: [office_home]
  TEST: [office_home]
MIXSTYLE:
  STAGES: [res2, res3]
OUTPUT_DIR: output/mixstyle_office_home
