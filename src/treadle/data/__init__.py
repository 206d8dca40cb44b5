"""Datasets, and the Loader that turns them into batches."""

from treadle.data.arrays import Arrays
from treadle.data.loader import Loader

__all__ = ["Arrays", "Loader"]
