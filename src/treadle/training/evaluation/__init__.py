"""Passes over data that change no weights: validation scores, predictions and error analysis."""
