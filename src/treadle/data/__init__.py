"""Datasets, and the Loader that turns them into batches."""

from typing import TYPE_CHECKING

from treadle.core.lazy import on_use
from treadle.data.arrays import Arrays
from treadle.data.collate import Pad, Ragged
from treadle.data.compact import Compact
from treadle.data.loader import Loader
from treadle.data.per_worker import per_worker
from treadle.data.samplers import ByLength, Weighted
from treadle.data.stream import Stream

if TYPE_CHECKING:
    from treadle.data.augment import Normalize, RandomCrop, RandomFlip
    from treadle.data.files.images import ImageFolder
    from treadle.data.files.lines import Lines
    from treadle.data.files.packed import Packed
    from treadle.data.files.packing import pack
    from treadle.data.files.table import Table
    from treadle.data.splitting import folds, split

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

_ON_USE = {
    "ImageFolder": "files.images",
    "Lines": "files.lines",
    "Normalize": "augment",
    "Packed": "files.packed",
    "RandomCrop": "augment",
    "RandomFlip": "augment",
    "Table": "files.table",
    "folds": "splitting",
    "pack": "files.packing",
    "split": "splitting",
}

if not TYPE_CHECKING:  # or a checker would accept any name
    __getattr__, __dir__ = on_use(__name__, _ON_USE), __all__.copy
