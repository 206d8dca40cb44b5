"""Datasets, and the Loader that turns them into batches."""

from treadle.data.arrays import Arrays
from treadle.data.augment import Normalize, RandomCrop, RandomFlip
from treadle.data.collate import Pad, Ragged
from treadle.data.compact import Compact
from treadle.data.files.images import ImageFolder
from treadle.data.files.lines import Lines
from treadle.data.files.packed import Packed
from treadle.data.files.packing import pack
from treadle.data.files.table import Table
from treadle.data.loader import Loader
from treadle.data.per_worker import per_worker
from treadle.data.samplers import ByLength, Weighted
from treadle.data.splitting import folds, split
from treadle.data.stream import Stream

__all__ = [
    "Arrays",
    "ByLength",
    "Compact",
    "ImageFolder",
    "Lines",
    "Loader",
    "Normalize",
    "Packed",
    "Pad",
    "Ragged",
    "RandomCrop",
    "RandomFlip",
    "Stream",
    "Table",
    "Weighted",
    "folds",
    "pack",
    "per_worker",
    "split",
]
