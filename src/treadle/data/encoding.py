"""What a dataset's numbers stand for: its classes, and for a Table all that was fitted. Sets of one run must agree."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from treadle.core.errors import ConfigError, warn

Encoding = dict[str, Any]  # of JSON values

FILE = "encoding.json"  # in a run's directory
FORMAT = 1


def encoding_of(dataset: Any) -> Encoding | None:
    """The encoding of one of Treadle's datasets, or of any other that lists its `classes`."""
    if isinstance(dataset, Subset):
        return encoding_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        found = sorted(filter(None, map(encoding_of, dataset.datasets)), key=lambda each: -len(each.get("classes", ())))
        for other in found[1:]:
            check_agreement(found[0], other, "a part of the ConcatDataset", "another")
        return found[0] if found else None
    if isinstance(own := getattr(dataset, "__dict__", {}).get("_encoding"), dict):
        return own
    classes = getattr(dataset, "__dict__", {}).get("classes")
    is_listed = isinstance(classes, list | tuple) and classes and all(isinstance(name, str) for name in classes)
    return {"format": FORMAT, "classes": [str(name) for name in classes or ()]} if is_listed else None


def check_agreement(
    trained: Encoding | None, other: Encoding | None, name: str, first: str = "training", *, labels: bool = True
) -> None:
    """Refuse a dataset in which a number means something else than it did in training. `labels` are in use."""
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
        for key in ("categories", "mean", "std", *["fill"] * ("fill" in ours and "fill" in theirs)):
            if ours.get(key) != theirs.get(key):
                return f'"{ours["name"]}" has the {key} {str(theirs.get(key))[:80]}, not {str(ours.get(key))[:80]}'
    return None if trained["one_hot"] == other["one_hot"] else "one_hot differs"
