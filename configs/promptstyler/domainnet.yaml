_BASE_: base.yaml
DATASETS:
  TEST: ["domainnet:test"]
OUTPUT_DIR: output/promptstyler_domainnet
