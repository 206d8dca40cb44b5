"""The text of a new recipe. Each reads the user's data first, so that what it writes will train."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, DataError
from treadle.data import ImageFolder, Lines, Table, split


def blank() -> str:
    return _filled("template", {})


def for_images(folder: Path, labels: Path | None, columns: list[str] | None) -> str:
    options: dict[str, Any] = {"labels": labels and labels.as_posix(), "columns": columns and tuple(columns)}
    images = ImageFolder(folder, size=8, **options)
    if len(images.classes) < 2:
        raise DataError(f"{folder} has only the class {images.classes[0]!r}. Give the folder that has one for each.")
    split(images, stratify=True)[0][0]
    return _filled("images", {'"images")': _literal(folder) + ")", "size=size)": f"size=size{_keywords(options)})"})


def for_table(path: Path, target: str, options: dict[str, Any]) -> str:
    table = Table(path, target, **{name: value for name, value in options.items() if value is not None})
    split(table, stratify=table.classes is not None)
    # Once it is written down, a change in the data cannot change what the target is.
    kind = "numeric" if table.classes is None else "categorical"
    options = options | {kind: list(dict.fromkeys([*(options.get(kind) or ()), target]))}
    changes = {
        '"table.csv"': _literal(path),
        '"target", standardize=True': f"{_literal(target)}, standardize=True{_keywords(options)}",
    }
    return _filled("table_amount" if table.classes is None else "table_classes", changes)


def for_text(path: Path, field: str | None, encoding: str | None) -> str:
    lines = Lines(path, encoding=encoding)
    first = split(lines)[0][0]
    changes = {'"text.txt"': _literal(path), "data, encode)": f"data, encode{_keywords({'encoding': encoding})})"}
    if isinstance(first, dict):
        field = "text" if field is None else field
        if field not in first:
            raise DataError(f'the lines of {path} have no text in "{field}". Give one of {list(first)} as --field.')
        changes['    return f"'] = f'    line = line[{_literal(field)}]\n    return f"'
    elif field is not None or not isinstance(first, str):
        raise DataError(f"--text takes lines of text, or with --field JSON objects, and {path} has {first!r:.60}.")
    for start in range(0, len(lines) if lines.json else 0, 1024):
        for number, line in enumerate(lines.__getitems__(range(len(lines))[start : start + 1024]), start + 1):
            if not isinstance(line.get(field) if isinstance(line, dict) else None if field else line, str):
                raise DataError(f"{path}: record {number:,} has no text: {line!r:.60}. Mend or remove it.")
    return _filled("text", changes)


def free_path(path: Path) -> Path:
    """Where a new recipe goes: never over an existing file."""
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


def _filled(name: str, changes: Mapping[str, str]) -> str:
    """A bundled recipe with its stand-ins replaced, last first, so that no user's text is ever searched."""
    text = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
    for place, old in sorted(((text.index(old), old) for old in changes), reverse=True):
        text = text[:place] + changes[old] + text[place + len(old) :]
    return text


def _keywords(options: Mapping[str, Any]) -> str:
    return "".join(f", {name}={_literal(value)}" for name, value in options.items() if value is not None)


def _literal(value: Any) -> str:
    """A value as Python source, with text in double quotes."""
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_literal, value)))
    value = value.as_posix() if isinstance(value, Path) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else ascii(value)
