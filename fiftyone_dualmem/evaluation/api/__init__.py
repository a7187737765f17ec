"""Evaluation, explanation and recalibration of an unknown stream and its filter."""
