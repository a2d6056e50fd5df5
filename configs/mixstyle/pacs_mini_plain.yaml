# Baseline: the same config without the MixStyle hook.
_BASE_: pacs_mini.yaml
MODEL:
  ENCODER:
    HOOKS: []
OUTPUT_DIR: output/mixstyle_pacs_mini_plain
