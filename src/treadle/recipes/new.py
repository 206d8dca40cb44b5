"""Writing a recipe for `treadle new`. The user's data is read first, so that any error in it shows at once."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, DataError, missing_extra, note
from treadle.data import ImageFolder, Lines, Table, split
from treadle.data.datasets.tables.table import identifiers_in

BACKBONE = "resnet18.a1_in1k"  # the one in pretrained.py

_OF_THE_FILE = ("delimiter", "decimal", "encoding", "header")  # a table's options that new files are read with too


def for_images(folder: Path, labels: Path | None, columns: list[str] | None, backbone: str | None) -> str:
    options: dict[str, Any] = {"labels": labels and labels.as_posix(), "columns": columns and tuple(columns)}
    images = ImageFolder(folder, size=8, **options)
    if len(images.classes) < 2:
        raise DataError(f"{folder} has only the class {images.classes[0]!r}. Give the folder that has one for each.")
    split(images, stratify=True)[0][0]  # fails now if the recipe could not split the images, or decode one
    replacements = {'"images")': _literal(folder) + ")"}
    if backbone is None:
        return from_template("images", replacements | {"size=size)": f"size=size{_keywords(options)})"})
    _download(backbone)
    replacements |= {f'"{BACKBONE}"': _literal(backbone), "size, data)": f"size, data{_keywords(options)})"}
    return from_template("pretrained", replacements)


def _download(backbone: str) -> None:
    if importlib.util.find_spec("timm") is None:
        raise missing_extra("timm", "pretrained")
    from treadle.recipes.pretrained import download

    download(backbone)


def for_table(path: Path, target: str, options: dict[str, Any]) -> str:
    for identifier in identifiers_in(path, target, **options):
        note(f"{identifier.problem} The recipe leaves it out. To keep it, name it in --numeric or --categorical.")
        options = options | {"exclude": [*(options["exclude"] or ()), identifier.column]}
    table = Table(path, target, **{name: value for name, value in options.items() if value is not None})
    split(table, stratify=table.classes is not None)
    # The recipe states the target's kind, so that new data cannot turn classification into regression.
    kind = "numeric" if table.classes is None else "categorical"
    options = options | {kind: list(dict.fromkeys([*(options.get(kind) or ()), target]))}
    replacements = {
        '"table.csv"': _literal(path),
        '"target", standardize=True': f"{_literal(target)}, standardize=True{_keywords(options)}",
        'exclude="target"': f"exclude={_literal(target)}{_keywords({name: options[name] for name in _OF_THE_FILE})}",
    }
    return from_template("table_amount" if table.classes is None else "table_classes", replacements)


def for_text(path: Path, field: str | None, encoding: str | None) -> str:
    lines = Lines(path, encoding=encoding)
    first = split(lines)[0][0]
    replacements = {'"text.txt"': _literal(path), "data, encode)": f"data, encode{_keywords({'encoding': encoding})})"}
    if isinstance(first, dict):
        field = "text" if field is None else field
        if field not in first:
            raise DataError(f'the lines of {path} have no text in "{field}". Give one of {list(first)} as --field.')
        replacements['    return f"'] = f'    line = line[{_literal(field)}]\n    return f"'
    elif field is not None or not isinstance(first, str):
        raise DataError(f"--text takes lines of text, or with --field JSON objects, and {path} has {first!r:.60}.")
    if lines.json:
        batches = (lines.__getitems__(range(len(lines))[k : k + 1024]) for k in range(0, len(lines), 1024))
        for number, record in enumerate((record for batch in batches for record in batch), 1):
            fields = record if isinstance(record, dict) else {None: record}  # without --field, a record is the text
            if not isinstance(fields.get(field), str):
                raise DataError(f"{path}: record {number:,} has no text: {record!r:.60}. Mend or remove it.")
    return from_template("text", replacements)


def free_path(path: Path) -> Path:
    """Return the .py file to write for the user's `path`. An existing file is an error."""
    if path.is_dir():
        path /= "recipe.py"
    elif path.suffix != ".py":
        path = path.with_name(f"{path.name}.py")
    if path.exists():
        raise ConfigError(f"{path} exists already, and is left as it is. Give another name: treadle new NAME.py")
    return path


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(text.encode())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}. Give another path.") from error


def from_template(name: str, replacements: Mapping[str, str]) -> str:
    """Return a bundled recipe with placeholders replaced. All are located first, so user text is never matched."""
    text = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
    for start, old in sorted(((text.index(old), old) for old in replacements), reverse=True):
        text = text[:start] + replacements[old] + text[start + len(old) :]
    return text


def _keywords(options: Mapping[str, Any]) -> str:
    return "".join(f", {name}={_literal(value)}" for name, value in options.items() if value is not None)


def _literal(value: Any) -> str:
    """Return a value as Python source, with strings in double quotes."""
    if isinstance(value, list | tuple):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    value = value.as_posix() if isinstance(value, Path) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else ascii(value)
