"""Task-independent training, serialization and evaluation."""
