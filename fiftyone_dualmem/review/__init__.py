"""The review queue: active learning from review decisions, and grouping into candidate classes."""
