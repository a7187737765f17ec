"""Proposals for objects that a detector does not know."""
