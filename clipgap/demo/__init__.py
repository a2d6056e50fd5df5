"""Synthetic street scenes for running the pipeline without a dataset."""
