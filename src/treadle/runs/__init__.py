"""A run on disk and on screen: checkpoints, history, logs, progress, signals."""
