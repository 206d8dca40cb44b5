"""A folder of images as a dataset."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from treadle.core.errors import ConfigError, DataError, warn, whole_number
from treadle.data.compact import Compact
from treadle.data.datasets.text import PathLike, as_path, name_key, nfc, read_error

NO_LABEL = -100  # which torch's losses ignore

_IMAGES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2")
_IMAGES += (".ppm", ".pgm", ".pbm", ".pnm")  # type: ignore[assignment]
_BESIDE = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".parquet",
    ".json",
    ".xml",
    ".xmp",
    ".aae",
    ".db",
    ".ini",
    "license",
    "readme",
)
_OF_SYSTEMS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFolder(Dataset[Any]):
    """Examples of `(image, label)`, from a folder for each class, or from any folder with a table of labels.

    An image is a `(3, height, width)` uint8 tensor, upright and in sRGB. A label is a position in `classes`.

    Args:
        transform: A function of each image tensor.
        size: A side, or a height and a width, to resize to. JPEGs are then decoded at a reduced scale.
        classes: The names in the order of their numbers, as `train_set.classes`. By default, those found, sorted.
        crop: Whether `size` keeps the proportions and cuts off the edges. By default it stretches.
        labels: A CSV, TSV or Parquet file with a column of file names and a column of classes.
        columns: The names of those two, if the table has more.
        max_pixels: A larger image is refused before it is decoded.
    """

    def __init__(
        self,
        root: PathLike,
        transform: Callable[[Tensor], Any] | None = None,
        size: int | tuple[int, int] | None = None,
        classes: Sequence[str] | None = None,
        *,
        crop: bool = False,
        labels: PathLike | None = None,
        columns: tuple[str, str] | None = None,
        max_pixels: int = 250_000_000,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise ConfigError(f"transform must be a function or None, but is {transform!r}. A size goes in size=.")
        if (crop and size is None) or (columns and labels is None):
            raise ConfigError("crop=True needs size, and columns needs labels.")
        self.root, self.transform, self.crop = as_path(root, "root"), transform, crop
        height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        self.size = None if size is None else (whole_number("size", height), whole_number("size", width))
        self.max_pixels = whole_number("max_pixels", max_pixels)

        paths = _images_in(self.root)
        if labels is None:
            paths, names, found = _by_folder(self.root, paths, classes is not None)
        else:
            from treadle.data.datasets.images.labels import by_table

            paths, names, found = by_table(
                self.root, paths, as_path(labels, "labels"), columns, () if classes is None else classes
            )
        self.classes = found if classes is None else _checked(classes, names, self.root)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.paths = Compact(paths)  # below the root
        self.labels = np.array([NO_LABEL if name is None else numbers[name] for name in names], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from treadle.data.datasets.images.photo import read_photo

        image = read_photo(os.path.join(self.root, self.paths[index]), self.size, self.crop, self.max_pixels)
        return image if self.transform is None else self.transform(image), int(self.labels[index])

    def _fingerprint(self) -> dict[str, bytes]:
        files = nfc("\n".join(self.paths)).encode(errors="backslashreplace")
        return {"files": files, "values": repr((self.size, self.crop)).encode() + self.labels.astype("<i8").tobytes()}


def _images_in(root: Path) -> list[str]:
    """The images at any depth, with forward slashes, in an order that is the same on every system."""
    images, others = list[str](), list[str]()
    for path in _walk(str(root), "", ()):
        if path.lower().endswith(_IMAGES):
            images.append(path)
        elif not path.lower().endswith(_BESIDE):
            others.append(path)
    unread = f"{len(others):,} files, such as {min(others, default='')}, are not named as JPEG, PNG, TIFF or the like"
    if not images:
        raise DataError(f"{root} has no images. " + (f"{unread}. Convert them." if others else "Check the path."))
    if others:
        warn("files-left-out", f"in {root}, {unread}, and are left out. Convert any that are images.")
    return sorted(images, key=nfc)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # a link back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _OF_SYSTEMS]
    except OSError as error:
        raise read_error(Path(folder), error) from error


def _by_folder(root: Path, paths: list[str], has_classes: bool) -> tuple[list[str], Sequence[str | None], list[str]]:
    """The images, the class of each, and all classes."""
    inside = [path for path in paths if "/" in path]
    if not inside and has_classes:
        return paths, [None] * len(paths), []
    if not inside:
        raise DataError(
            f"{root} has images but no class folders. Give a table with labels=, or to predict, the training "
            "set's classes with classes=."
        )
    if len(inside) < len(paths):
        stray = f"{len(paths) - len(inside):,} images, such as {min(set(paths) - set(inside))}"
        warn("files-left-out", f"in {root}, {stray}, are in no class folder, and are left out.")
    names = [nfc(path.partition("/")[0]) for path in inside]
    found = sorted(set(names))
    splits = [name for name in found if _SPLITS & set(re.findall("[a-z]+", name.lower()))]
    if not has_classes and len(splits) > (len(found) > 1):
        raise DataError(
            f"{root} has the folders {', '.join(found[:5])}, which look like splits and not classes. Give one of "
            "them as the root. If they are classes, list them in classes=."
        )
    spellings = {name_key(name): name for name in found if len(name) > 1}  # A and a are two letters to tell apart
    if not has_classes and (twins := [name for name in found if spellings.get(name_key(name), name) != name]):
        raise DataError(
            f"{root} has the folders {twins[0]!r} and {spellings[name_key(twins[0])]!r}. Merge them, or if they are "
            "two classes, list them in classes=."
        )
    empty = {nfc(entry.name) for entry in _entries(str(root)) if entry.is_dir()} - set(found)
    if empty and not has_classes:
        warn("files-left-out", f"{root / min(empty)} has no images, so it is not a class.")
    return inside, names, found


def _checked(classes: Sequence[str], names: Sequence[str | None], root: Path) -> list[str]:
    given = [nfc(str(name)) for name in classes] if isinstance(classes, list | tuple | np.ndarray) else []
    if not given or len(set(given)) < len(given):
        raise ConfigError(f"classes must be a list that names each class once, but is {classes!r}.")
    if unknown := {name for name in names if name is not None} - set(given):
        raise DataError(
            f"{root} has images of the class {min(unknown)!r}, which is not in classes: {given[:20]}. "
            "Rename it, move it away, or add it to the classes of every set."
        )
    return given
