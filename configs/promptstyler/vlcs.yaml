_BASE_: base.yaml
DATA:
  # Dassl names the class directories by index.
  NAMES: [{"0": bird}, {"1": car}, {"2": chair}, {"3": dog}, {"4": person}]
DATASETS:
  TEST: ["vlcs:all"]
OUTPUT_DIR: output/promptstyler_vlcs
