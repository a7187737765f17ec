"""Parsers and serializers, with one module for each file format."""
