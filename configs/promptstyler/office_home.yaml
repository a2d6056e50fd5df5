_BASE_: base.yaml
DATASETS:
  TEST: ["office_home:all"]
OUTPUT_DIR: output/promptstyler_office_home
