"""One training step: forward, backward, the optimizer, and all that changes the weights."""
