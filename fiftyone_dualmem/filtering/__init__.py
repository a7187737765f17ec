"""The DualMem filter: memories, scorers, calibration, drift detection, the file format and inference."""
