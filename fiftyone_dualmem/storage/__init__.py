"""The storage layout of boxes, embeddings, review decisions and runs in FiftyOne."""
