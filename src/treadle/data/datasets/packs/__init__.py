"""Packs: a dataset that is computed once, and then read from memory-mapped files."""
