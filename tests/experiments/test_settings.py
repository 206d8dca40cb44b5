"""A run's recorded settings, turned back into the recipe's types."""

import dataclasses
import enum
import json
import math
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pytest
import torch

import treadle
from treadle.experiments.settings import restored_settings
from treadle.runs.experiment import plain


class Kind(enum.Enum):
    SMALL = 1
    LARGE = 2


class Size(NamedTuple):
    folder: Path
    side: int


@dataclasses.dataclass(frozen=True)
class Adam:
    betas: tuple[float, float]
    kind: Kind = Kind.SMALL


@dataclasses.dataclass(frozen=True)
class Sgd:
    momentum: float


def restored(value, annotation=None, default=None):
    def build(x=default): ...

    build.__annotations__ = {} if annotation is None else {"x": annotation}
    return restored_settings(build, json.loads(json.dumps(plain({"x": value}, ""))), "runs/a")["x"]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Path, Path("a/b.csv")),
        (Path | None, Path("a")),
        (int | None, None),
        (int | str, "12"),
        (int | float, 2.5),
        (bool | int, True),
        (int | Literal["auto"], "auto"),
        (Literal[Kind.LARGE, 3], Kind.LARGE),
        (float, math.inf),
        (Kind, Kind.LARGE),
        (tuple[int, ...], (1, 2)),
        (tuple[int, ...], ()),
        (tuple[Path, int], (Path("a"), 2)),
        (list[Path] | None, [Path("a")]),
        (Sequence[Kind], [Kind.SMALL]),
        (set[int], {1, 20, 3}),
        (dict[int, Path], {3: Path("a")}),
        (Size, Size(Path("a"), 3)),
        (Adam | Sgd, Sgd(0.9)),
        (Annotated[Adam, "help"], Adam((0.9, 0.99), Kind.LARGE)),
        (date, date(2024, 1, 31)),
        (timedelta, timedelta(days=-2, seconds=3723.5)),
        (torch.dtype, torch.bfloat16),
        (torch.device, torch.device("cpu")),
    ],
)
def test_a_setting_comes_back_as_it_was_given(annotation, value):
    assert repr(restored(value, annotation)) == repr(value)


@pytest.mark.parametrize(
    ("default", "value"),
    [(Path("a"), Path("b")), ((Path("a"),), (Path("b"), Path("c"))), (None, "b"), (torch.relu, torch.relu)],
)
def test_without_an_annotation_the_default_gives_the_type(default, value):
    assert restored(value, default=default) == value


@pytest.mark.parametrize(("annotation", "value"), [(int, 2.5), (Kind, "HUGE"), (Literal["a"], "b"), (list[str], "ab")])
def test_a_value_that_the_recipe_no_longer_takes_is_refused(annotation, value):
    with pytest.raises(treadle.ConfigError, match="runs/a recorded x as"):
        restored(value, annotation)


def test_a_new_setting_gets_its_default_and_must_have_one():
    assert restored_settings(lambda old=1, new=2: None, {"old": 5, "gone": 6}, "runs/a") == {"old": 5, "new": 2}
    with pytest.raises(treadle.ConfigError, match="recorded no setting new"):
        restored_settings(lambda new: None, {}, "runs/a")
