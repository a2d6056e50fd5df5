"""The one-stage, anchor-free detector."""
