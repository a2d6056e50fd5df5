# The code release's other setting: cross-domain pairing, with larger batches and more epochs.
_BASE_: pacs.yaml
MIXSTYLE:
  CROSS_DOMAIN: true
CLASSIFIER:
  EPOCHS: 150
SOLVER:
  IMS_PER_BATCH: 128
OUTPUT_DIR: output/mixstyle_pacs_cross_domain
