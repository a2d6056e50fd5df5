# PromptStyler against zero-shot CLIP.
config: promptstyler/pacs
rows:
  photo_prompt: {MODEL.META_ARCHITECTURE: ZeroShotClip}
  class_name: {base: photo_prompt, CLASSIFIER.TEMPLATES: ["{}"]}
  template_ensemble: {base: photo_prompt, CLASSIFIER.TEMPLATES: [imagenet]}
  promptstyler: {}
