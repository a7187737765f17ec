"""Readers and writers of annotation and image files, and the matching of annotations to images."""
