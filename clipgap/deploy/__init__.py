"""Deployment of trained models: inference, ONNX export and checkpoint import."""
