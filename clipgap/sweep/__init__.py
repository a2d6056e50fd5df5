"""Sweeps: training and evaluating variants of a config over several seeds."""
