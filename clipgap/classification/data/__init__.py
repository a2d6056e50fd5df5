"""Classification datasets, transforms, batches and the feature cache."""
