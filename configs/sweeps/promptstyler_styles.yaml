# PromptStyler's number of styles, and its steps per style.
config: promptstyler/pacs
rows:
  styles_80: {}
  styles_1: {PROMPTSTYLER.STYLES: 1}
  styles_5: {PROMPTSTYLER.STYLES: 5}
  styles_20: {PROMPTSTYLER.STYLES: 20}
  steps_20: {PROMPTSTYLER.STEPS: 20}
