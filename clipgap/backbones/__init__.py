"""Pretrained image encoders that implement detectron2's `Backbone` interface."""
