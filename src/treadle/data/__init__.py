"""Datasets, and the Loader that turns them into batches."""

from treadle.data.arrays import Arrays
from treadle.data.augment import Normalize, RandomCrop, RandomFlip
from treadle.data.collate import Pad, Ragged
from treadle.data.compact import Compact
from treadle.data.loader import Loader
from treadle.data.per_worker import per_worker
from treadle.data.samplers import ByLength, Weighted
from treadle.data.stream import Stream

__all__ = [
    "Arrays",
    "ByLength",
    "Compact",
    "Loader",
    "Normalize",
    "Pad",
    "Ragged",
    "RandomCrop",
    "RandomFlip",
    "Stream",
    "Weighted",
    "per_worker",
]
