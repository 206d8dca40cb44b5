"""Matching a table of labels to the images in a folder."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from treadle.core.errors import ConfigError, DataError, note
from treadle.data.datasets.tables.cells import read_cells
from treadle.data.datasets.tables.columns import category_name, sorted_categories
from treadle.data.datasets.tables.layout import FormatOptions
from treadle.data.datasets.tables.numerals import NO_CLASS
from treadle.data.datasets.text import name_key, nfc


def labels_from_table(
    root: Path, paths: list[str], table: Path, columns: tuple[str, str] | None, declared: Collection[str]
) -> tuple[list[str], list[str], list[str]]:
    """Return the images that the table names, the class of each, and all classes. `declared` is the user's list."""
    if columns is not None and (isinstance(columns, str) or len(columns) != 2):
        raise ConfigError(f'columns must name two, as in ("file", "class"), but is {columns!r}.')
    cells = read_cells(table, FormatOptions(required=tuple(columns or ())), lambda _: False)
    if columns is None and len(cells.names) != 2:
        raise DataError(f"{table} has the columns {cells.names}. Say which two with columns=(file, class).")
    names = [cells.require(name) for name in columns or cells.names]
    find = _ImageIndex(root, paths)
    if columns is None and any(map(find, cells.names)):
        raise DataError(f"{table} starts with an image's name. Add a first row that names its two columns.")
    files, labels = (cells.text(name).to_pylist() for name in names)
    if columns is None and not find(files[0]) and find(labels[0]):  # the classes come first
        files, labels = labels, files
        names.reverse()

    classes: dict[str, str] = {}
    for row, (file, label) in enumerate(zip(files, map(category_name, labels), strict=True)):
        if len(found := find(file)) != 1:
            problem = f"could be {' or '.join(found[:2])}" if found else f"is no image in {root}"
            raise cells.error(row, names[0], f"{file!r} {problem}. Correct the row, or remove it.")
        if not label or re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", label):  # empty, or a fraction
            raise cells.error(row, names[1], f"{label!r} is no class. Give a name or a whole number.")
        if NO_CLASS.fullmatch(label) and label not in declared:
            remedy = "Give the row its class, or remove it. If it is one, list it in classes=."
            raise cells.error(row, names[1], f"{label!r} is no class. {remedy}")
        if (earlier := classes.setdefault(found[0], label)) != label:
            raise cells.error(row, names[1], f"{file} is {label!r} here and {earlier!r} above. Keep one.")
    if left_out := [path for path in paths if path not in classes]:
        note(f"{table.name} does not name {len(left_out):,} of the images, such as {left_out[0]}. They are left out.")
    all_classes = sorted_categories(set(classes.values()))
    if len({name_key(name) for name in all_classes}) < len(all_classes):
        pair = next((a, b) for a in all_classes for b in all_classes if a != b and name_key(a) == name_key(b))
        raise DataError(f"{table} has the classes {pair[0]!r} and {pair[1]!r}. Spell them alike, or further apart.")
    kept = [path for path in paths if path in classes]
    return kept, [classes[path] for path in kept], all_classes


class _ImageIndex:
    """Finds the images that a cell names: by exact path, or else ignoring case, the folder and the file extension."""

    def __init__(self, root: Path, paths: list[str]) -> None:
        self.prefixes = (f"{root.as_posix()}/", f"{root.name}/")
        self.exact = {nfc(path): path for path in paths}
        self.loose: dict[str, list[str]] = {}

    def __call__(self, cell: str) -> list[str]:
        cell = posixpath.normpath(nfc(cell).replace("\\", "/"))
        for name in (cell, *(cell.removeprefix(prefix) for prefix in self.prefixes)):
            if name in self.exact:
                return [self.exact[name]]
        if not self.loose:  # built on first use
            for name, path in self.exact.items():
                whole, base = name.casefold(), posixpath.basename(name).casefold()
                for key in {whole, base, posixpath.splitext(whole)[0], posixpath.splitext(base)[0]}:
                    self.loose.setdefault(key, []).append(path)
        return self.loose.get(cell.casefold(), [])
