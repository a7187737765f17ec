"""Export of the queue to annotation tools, and import of their labels as review decisions."""
