"""The training configurations of detectors, which users import and pass to `train_detector`."""
