"""Segmentation datasets, mappers and the image cache."""
