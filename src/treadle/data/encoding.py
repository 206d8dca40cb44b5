"""A dataset's encoding: its class names and, for a Table, its fitted features. A run's datasets must agree on it."""

import json
import os
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, DataError, warn
from treadle.data.protocol import walk, wrapped_by
from treadle.runs.location import location_of

Encoding = dict[str, Any]  # of JSON values

FILE = "encoding.json"  # in a run's directory
FORMAT = 1


def encoding_of(dataset: Any) -> Encoding | None:
    """The encoding of one of Treadle's datasets, or of any other that has `classes`, also inside torch's wrappers."""
    found = [encoding for part in walk(dataset) if (encoding := _own_encoding(part)) is not None]
    found.sort(key=lambda encoding: -len(encoding.get("classes", ())))
    for other in found[1:]:
        check_agreement(found[0], other, "a part of the dataset", "another")
    return found[0] if found else None


def stored_encoding(run_dir: str | os.PathLike[str]) -> Encoding | None:
    """The encoding of a run's training data, or None if it has none. A folder needs only that one file."""
    is_url = "://" in str(run_dir)
    file = location_of(run_dir).to_read().file(FILE) if is_url else Path(run_dir, FILE).expanduser()
    if file is None or not file.exists():
        return None
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {file}: {error}. Continuing the run writes it again.") from None
    if not isinstance(found, dict) or "format" not in found:
        raise DataError(f"{file} is not an encoding that Treadle wrote. Continuing the run writes it again.")
    if found["format"] != FORMAT:
        raise DataError(f"{file} has an encoding of format {found['format']}. Upgrade Treadle to read it.")
    return found


def _own_encoding(dataset: Any) -> Encoding | None:
    attributes = {} if wrapped_by(dataset) else getattr(dataset, "__dict__", {})
    if isinstance(own := attributes.get("_encoding"), dict):
        return own
    classes = attributes.get("classes")
    if isinstance(classes, list | tuple) and classes and all(isinstance(name, str) for name in classes):
        return {"format": FORMAT, "classes": [str(name) for name in classes]}
    return None


def check_agreement(
    trained: Encoding | None, other: Encoding | None, name: str, first: str = "training", *, labels: bool = True
) -> None:
    """Refuse a dataset whose features, or with `labels` whose classes, are numbered differently from `trained`."""
    if trained is None or other is None:
        return
    ours, theirs = trained.get("classes", []), other.get("classes", [])
    remedy = "like=train_set" if "features" in other else "classes=train_set.classes"
    if "features" in trained and "features" in other and (difference := _difference(trained, other)):
        raise ConfigError(f"{name} is not encoded as {first} is: {difference}. Make it with {remedy}.")
    if not (ours and labels) or theirs == ours[: len(theirs)]:
        return
    number = next(number for number, each in enumerate(theirs) if [each] != ours[number : number + 1])
    was = repr(ours[number]) if number < len(ours) else "no class"
    difference = f"class {number} is {theirs[number]!r} in {name}, and {was} in {first}."
    if set(ours) & set(theirs):
        raise ConfigError(f"{difference} Make it with {remedy}.")
    warn("other-classes", f"{difference} The two share no class, so their labels cannot be compared.")


def _difference(trained: Encoding, other: Encoding) -> str | None:
    names = [[each["name"] for each in encoding["features"]] for encoding in (trained, other)]
    if [name.casefold() for name in names[0]] != [name.casefold() for name in names[1]]:
        return f"it has the features {names[1][:20]}, not {names[0][:20]}"
    for ours, theirs in zip(trained["features"], other["features"], strict=True):
        for key in ("categories", "mean", "std", "fill"):
            is_comparable = key != "fill" or (key in ours and key in theirs)
            if is_comparable and ours.get(key) != theirs.get(key):
                return f'"{ours["name"]}" has the {key} {str(theirs.get(key))[:80]}, not {str(ours.get(key))[:80]}'
    return None if trained["one_hot"] == other["one_hot"] else "one_hot differs"
