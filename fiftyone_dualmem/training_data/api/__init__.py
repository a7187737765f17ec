"""The public functions that complete, promote, check and export a training set."""
