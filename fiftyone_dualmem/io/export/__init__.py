"""Export of boxes and images to other tools' formats."""
