"""Self-training and distillation for every task: a teacher labels images for a student."""
