"""Reading datasets and building batches. Dataset directories are never written to."""
