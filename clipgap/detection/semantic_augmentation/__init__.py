"""Stage 1 of CLIP the Gap: feature augmentations learned from text."""
