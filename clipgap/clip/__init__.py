"""CLIP's image and text encoders, built on open_clip."""
