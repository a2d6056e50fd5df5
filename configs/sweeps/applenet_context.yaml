# APPLeNet's context length, and the position of the class name.
config: applenet/base_to_new
score: harmonic mean
rows:
  length_4: {}
  length_1: {CONTEXT.LENGTH: 1, CONTEXT.WORDS: a}
  length_8: {CONTEXT.LENGTH: 8}
  length_16: {CONTEXT.LENGTH: 16}
  class_in_middle: {CONTEXT.CLASS_POSITION: middle}
  class_in_front: {CONTEXT.CLASS_POSITION: front}
