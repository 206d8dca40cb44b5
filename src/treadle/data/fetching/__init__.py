"""Making one batch. The same code runs in the training process and in workers."""
