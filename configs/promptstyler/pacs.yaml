_BASE_: base.yaml
DATA:
  CLASSES: [dog, elephant, giraffe, guitar, horse, house, person]
DATASETS:
  TEST: ["pacs:all"]
OUTPUT_DIR: output/promptstyler_pacs
