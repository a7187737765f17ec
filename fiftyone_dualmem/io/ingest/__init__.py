"""Import of a file's boxes onto the available images: image matching, coordinate frames and class ids."""
