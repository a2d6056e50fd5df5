"""Pixel transforms: corruptions, color jitter and simulated weather."""
