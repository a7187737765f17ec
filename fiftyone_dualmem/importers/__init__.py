"""Import of images, predictions and ground truth into a dataset."""
