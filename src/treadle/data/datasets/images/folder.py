"""The `ImageFolder` dataset: finding the images in a folder, and their classes."""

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
from treadle.data.datasets.text import PathLike, as_path, check_transform, name_key, nfc, read_error
from treadle.data.encoding import encoding_of, stored_encoding

NO_LABEL = -100  # the default ignore_index of torch's losses

_IMAGE_NAME = re.compile(r"\.(jpg|jpeg|jpe|jfif|png|webp|bmp|gif|tif|tiff|avif|jp2|ppm|pgm|pbm|pnm)\Z")
# Files that often lie beside images, and are left out without a warning.
_SIDECAR_NAME = re.compile(r"(\.(txt|md|csv|tsv|parquet|json|xml|xmp|aae|db|ini)|license|readme)\Z")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}

_Labelled = tuple[list[str], Sequence[str | None], list[str]]  # image paths, the class of each, and all classes


class ImageFolder(Dataset[Any]):
    """A dataset of `(image, label)`, from one subfolder for each class, or from any folder and a table of labels.

    An image is a `(3, height, width)` uint8 tensor in sRGB, rotated as its EXIF says. A label indexes `classes`.

    Args:
        transform: A function applied to each image tensor.
        size: The side of a square, or `(height, width)`, to resize to. Large JPEGs then decode faster.
        classes: The class names in label order, such as `train_set.classes`. By default, those found, sorted.
        crop: Whether resizing keeps the aspect ratio and crops the centre. By default it stretches the image.
        labels: A CSV, TSV or Parquet file with a column of file names and a column of classes.
        columns: The names of those two columns, if the table has more.
        max_pixels: A larger image is an error, raised before it is decoded.
        like: The training set, or the directory of a run trained on it, to take `classes` from. `root` may then be
            any folder, or one image. Its images have labels only if all are in folders named for those classes.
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
        like: Any = None,
    ) -> None:
        check_transform(transform, " A size goes in size=.")
        if (crop and size is None) or (columns and labels is None):
            raise ConfigError("crop=True needs size, and columns needs labels.")
        self.root, self.transform, self.crop = as_path(root, "root"), transform, crop
        height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        self.size = None if size is None else (whole_number("size", height), whole_number("size", width))
        self.max_pixels = whole_number("max_pixels", max_pixels)

        if like is not None:
            classes = _classes_like(like, classes)
        if like is not None and self.root.is_file():
            self.root, paths = self.root.parent, [self.root.name]
        else:
            paths = _find_images(self.root)
        if labels is None and like is not None:
            paths, names, found = _labels_if_sorted(paths, classes or ())
        elif labels is None:
            paths, names, found = _labels_from_folders(self.root, paths, classes is not None)
        else:
            from treadle.data.datasets.images.labels import labels_from_table

            declared = () if classes is None else classes
            paths, names, found = labels_from_table(self.root, paths, as_path(labels, "labels"), columns, declared)
        self.classes = found if classes is None else _check_classes(classes, names, self.root)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.paths = Compact(paths)  # relative to the root
        self.labels = np.array([NO_LABEL if name is None else numbers[name] for name in names], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from treadle.data.datasets.images.photo import read_image

        image = read_image(os.path.join(self.root, self.paths[index]), self.size, self.crop, self.max_pixels)
        return image if self.transform is None else self.transform(image), int(self.labels[index])

    def _fingerprint(self) -> dict[str, bytes]:
        files = nfc("\n".join(self.paths)).encode(errors="backslashreplace")
        return {"files": files, "values": repr((self.size, self.crop)).encode() + self.labels.astype("<i8").tobytes()}


def _find_images(root: Path) -> list[str]:
    """Return the relative paths of the images at any depth, with the same separators and order on every system."""
    images: list[str] = []
    others: list[str] = []
    for path in _walk(str(root), "", ()):
        if _IMAGE_NAME.search(path.lower()):
            images.append(path)
        elif not _SIDECAR_NAME.search(path.lower()):
            others.append(path)
    unread = f"{len(others):,} files, such as {min(others, default='')}, are not named as JPEG, PNG, TIFF or the like"
    if not images:
        raise DataError(f"{root} has no images. " + (f"{unread}. Convert them." if others else "Check the path."))
    if others:
        warn("files-left-out", f"in {root}, {unread}, and are left out. Convert any that are images.")
    return sorted(images, key=nfc)


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in ancestors:  # a symbolic link that forms a cycle
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
        else:
            yield prefix + entry.name


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise read_error(Path(folder), error) from error


def _labels_from_folders(root: Path, paths: list[str], has_classes: bool) -> _Labelled:
    """Label each image by its top folder. Unless the user listed the classes, check for the usual mistakes."""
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
    splits = [name for name in found if _SPLIT_NAMES & set(re.findall("[a-z]+", name.lower()))]
    looks_like_splits = len(splits) > 1 or splits == found  # among other classes, one "train" is a vehicle
    if not has_classes and looks_like_splits:
        raise DataError(
            f"{root} has the folders {', '.join(found[:5])}, which look like splits and not classes. Give one of "
            "them as the root. If they are classes, list them in classes=."
        )
    spellings = {name_key(name): name for name in found if len(name) > 1}  # "A" and "a" can be two classes
    if not has_classes and (variants := [name for name in found if spellings.get(name_key(name), name) != name]):
        raise DataError(
            f"{root} has the folders {variants[0]!r} and {spellings[name_key(variants[0])]!r}. Merge them, or if they "
            "are two classes, list them in classes=."
        )
    empty = {nfc(entry.name) for entry in _entries(str(root)) if entry.is_dir()} - set(found)
    if empty and not has_classes:
        warn("files-left-out", f"{root / min(empty)} has no images, so it is not a class.")
    return inside, names, found


def _classes_like(like: Any, given: Sequence[str] | None) -> list[str]:
    if given is not None:
        raise ConfigError("like= decides the classes. Leave out classes=.")
    encoding = stored_encoding(like) if isinstance(like, str | os.PathLike) else encoding_of(like)
    if encoding is None or "classes" not in encoding:
        raise ConfigError(f"like must be a dataset with classes, or the directory of a run on one, but is {like!r}.")
    return list(encoding["classes"])


def _labels_if_sorted(paths: list[str], classes: Sequence[str]) -> _Labelled:
    """Keep every image. Label all or none, so that no score is ever that of only some."""
    folders = [nfc(path.partition("/")[0]) for path in paths]
    return paths, folders if set(folders) <= set(classes) else [None] * len(paths), list(classes)


def _check_classes(classes: Sequence[str], names: Sequence[str | None], root: Path) -> list[str]:
    given = [nfc(str(name)) for name in classes] if isinstance(classes, list | tuple | np.ndarray) else []
    if not given or len(set(given)) < len(given):
        raise ConfigError(f"classes must be a list that names each class once, but is {classes!r}.")
    if unknown := {name for name in names if name is not None} - set(given):
        raise DataError(
            f"{root} has images of the class {min(unknown)!r}, which is not in classes: {given[:20]}. "
            "Rename it, move it away, or add it to the classes of every set."
        )
    return given
