"""What the best model gets wrong on the first validation set: its confusion matrix and its worst examples."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.runs.media import worst_pictures
from treadle.runs.report.media import data_url
from treadle.runs.stored import StoredRun, as_text

_GREEN, _RED = "26,158,102", "214,51,108"
_MAX_CLASSES, _MAX_WORST = 100, 10
_LABELS = {"target": "label", "predicted": "predicted"}
_MAX_NAME = 60  # characters of a class's name


class Worst(NamedTuple):
    caption: str
    picture: str  # a data URL
    text: str
    facts: list[tuple[str, str]]


def errors_of(run: StoredRun) -> dict[str, Any]:
    classes, analysis = _classes(run), run.section("analysis")
    found: dict[str, Any] = {}
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):  # run.json may have been edited
        rows = enumerate((analysis.get("confusion") or [])[:_MAX_CLASSES])
        found["confusion"] = [(_name(target, classes), list(_shaded(row, target))) for target, row in rows]
    if isinstance(worst := analysis.get("worst"), list):
        pictures, measure = worst_pictures(run.path), as_text(analysis.get("measure") or "cross-entropy")
        examples = [each for each in worst[:_MAX_WORST] if isinstance(each, dict)]
        found["worst"] = [_worst(each, measure, classes, pictures) for each in examples]
    return found


def _worst(example: dict[str, Any], measure: str, classes: list[str], pictures: dict[str, bytes]) -> Worst:
    facts = [(title, _name(example[key], classes)) for key, title in _LABELS.items() if key in example]
    loss = example.get("loss")
    facts.append((measure, f"{loss:.5g}" if type(loss) is float else "not finite"))
    index = None if example.get("index") is None else f"example {as_text(example['index'])}"
    caption = ": ".join(filter(None, [index, as_text(example.get("file"))]))
    png = pictures.get(as_text(example.get("picture")))
    return Worst(caption, data_url(png) if png else "", as_text(example.get("input")), facts)


def _classes(run: StoredRun) -> list[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return [str(name)[:_MAX_NAME] for name in json.loads((run.path / "encoding.json").read_bytes())["classes"]]
    return []


def _name(label: Any, classes: list[str]) -> str:
    return classes[label] if type(label) is int and 0 <= label < len(classes) else as_text(label)


def _shaded(row: list[int], target: int) -> Iterator[tuple[int, str]]:
    """Yields each count in a row of the confusion matrix, with its cell's colour."""
    total = max(sum(row), 1)
    for predicted, count in enumerate(row[:_MAX_CLASSES]):
        yield count, f"rgba({_GREEN if predicted == target else _RED},{0.6 * (count / total) ** 0.5:.2f})"
