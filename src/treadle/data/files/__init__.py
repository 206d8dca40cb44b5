"""Datasets from the files that people have, and packs."""
