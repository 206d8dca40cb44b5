"""Datasets, and the Loader that turns them into batches."""

from typing import TYPE_CHECKING

from treadle.core.lazy import on_use
from treadle.data.collate import Pad, Ragged
from treadle.data.compact import Compact
from treadle.data.datasets.arrays import Arrays
from treadle.data.datasets.mix import Mix
from treadle.data.datasets.stream import Stream
from treadle.data.fetching.per_worker import per_worker
from treadle.data.loader import Loader
from treadle.data.samplers import ByLength, Weighted

if TYPE_CHECKING:
    from treadle.data.augment import Normalize, RandomCrop, RandomFlip
    from treadle.data.datasets.images.folder import ImageFolder
    from treadle.data.datasets.lines import Lines
    from treadle.data.datasets.packs.packed import Packed
    from treadle.data.datasets.packs.packing import pack
    from treadle.data.datasets.tables.table import Table
    from treadle.data.splitting import folds, split

__all__ = [
    "Arrays",
    "ByLength",
    "Compact",
    "ImageFolder",
    "Lines",
    "Loader",
    "Mix",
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
    "ImageFolder": "datasets.images.folder",
    "Lines": "datasets.lines",
    "Normalize": "augment",
    "Packed": "datasets.packs.packed",
    "RandomCrop": "augment",
    "RandomFlip": "augment",
    "Table": "datasets.tables.table",
    "folds": "splitting",
    "pack": "datasets.packs.packing",
    "split": "splitting",
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name
    __getattr__, __dir__ = on_use(__name__, _ON_USE), __all__.copy
