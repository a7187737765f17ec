"""Encoders, devices, batched inference, ONNX and Ray."""
