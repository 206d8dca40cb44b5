"""What happens between steps: logging, validation, checkpoints, progress and the user's callbacks."""
