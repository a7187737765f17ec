"""Public functions that run and train detectors."""
