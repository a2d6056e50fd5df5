"""Metrics, bootstrap confidence intervals, and per-domain result tables and reports."""
