"""PromptStyler's style tokens, which a classifier or a detector can learn from text alone."""
