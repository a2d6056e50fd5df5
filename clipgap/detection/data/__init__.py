"""Detection datasets, crops and batches."""
