"""Training sets from reviewed boxes, with estimates of their missing-label and label error rates."""
