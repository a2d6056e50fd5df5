"""Plots of what a trained model represents."""
