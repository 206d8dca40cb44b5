"""`treadle predict`: a run's predictions for new rows or files, as a CSV with a row for each."""

import csv
import heapq
import inspect
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from treadle.core.errors import CheckpointError, ConfigError, DataError, note, warn
from treadle.data import ImageFolder, Table
from treadle.data.datasets.tables.table import file_rows, rows_left_out
from treadle.data.encoding import check_agreement
from treadle.data.protocol import length_of
from treadle.data.sources.clone import arguments_of, clone_loader, is_indexed
from treadle.data.sources.factory import source_for
from treadle.experiments.outputs import Cells, Meaning, as_rows, meaning_of
from treadle.experiments.recipe_run import RecipeRun
from treadle.experiments.weights import load_weights
from treadle.runs.files import replacing
from treadle.training.functions import predict

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_BETWEEN_NOTES = 15.0  # seconds


class Inputs(NamedTuple):
    """What the first column calls the examples."""

    column: str
    names: Iterable[Any]
    blank_rows: Sequence[int] = ()  # among the examples of a table


def write_predictions(run: RecipeRun, for_prediction: Callable[..., Any], source: Path, out: Path) -> int:
    """Predict for the file or folder `source` with a recipe's `for_prediction`. Returns the number of predictions."""
    run.seed()
    model, loader = _model_and_loader(run, for_prediction, source)
    check_agreement(run.encoding, source_for(loader, "loader").encoding, "for_prediction's loader", labels=False)
    meaning = meaning_of(run)
    dataset = getattr(loader, "dataset", None)
    reduced = _Reduced(load_weights(model, run.run_dir), meaning)
    reduced.register_forward_hook(_ShowProgress(length_of(dataset)))
    kept, skipped = _predict(reduced, loader)
    inputs = _inputs_of(dataset, len(kept) + len(skipped))
    header = [inputs.column, *meaning.header(kept)]
    _write_csv(out, header, _rows(inputs, meaning.cells(kept), skipped))
    return len(kept)


class _Reduced(nn.Module):
    """A model of whose outputs only what goes in the table is kept."""

    def __init__(self, model: nn.Module, meaning: Meaning) -> None:
        super().__init__()
        self.model, self._meaning = model, meaning

    def forward(self, inputs: Any) -> Tensor:
        return self._meaning.reduce(as_rows(self.model(inputs)))


class _ShowProgress:
    """A forward hook that says now and then how many examples are done."""

    def __init__(self, total: int | None) -> None:
        self._of_total = f" of {total:,}" if total else ""
        self._done, self._due = 0, time.monotonic() + _BETWEEN_NOTES

    def __call__(self, model: nn.Module, inputs: Any, outputs: Tensor) -> None:
        self._done += len(outputs)
        if time.monotonic() >= self._due:
            note(f"Predicted {self._done:,}{self._of_total}.")
            self._due = time.monotonic() + _BETWEEN_NOTES


def prepare_output(out: Path, in_use: Iterable[Any]) -> None:
    """Refuse, before the work, a file that must not or cannot be written."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise ConfigError(f"--out must name a file that ends in .csv, but is {out}.")
    paths = [os.path.expanduser(each) for each in in_use if isinstance(each, str | Path)]
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in paths):
        raise ConfigError(
            f"{out} is the input or a file of the recipe's, and is left as it is. Give another name as --out."
        )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(out, error) from None


def _model_and_loader(run: RecipeRun, function: Callable[..., Any], source: Path) -> tuple[nn.Module, Any]:
    """Call `for_prediction` with the settings that it takes."""
    signature = inspect.signature(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    own, others = list(signature.parameters)[:2], list(signature.parameters)[2:]
    settings = {name: each for name, each in run.settings.items() if name in others or (takes_all and name not in own)}
    try:
        signature.bind(source, run.run_dir, **settings)
    except TypeError as error:
        raise ConfigError(f"for_prediction must take (input, run_dir), then settings of build: {error}.") from None
    match function(source, run.run_dir, **settings):
        case (nn.Module() as model, loader):
            return model, loader
        case other:
            raise ConfigError(f"for_prediction must return (model, loader), but returned {other!r:.100}.")


def _predict(model: nn.Module, loader: Any) -> tuple[Tensor, set[int]]:
    """The outputs, and the indices of any examples that a loader with `on_error="skip"` could not read."""
    arguments = arguments_of(loader) if is_indexed(loader) else {}
    if arguments.get("on_error") != "skip" or arguments["sampler"] or arguments["batch_sampler"]:
        return predict(model, loader, "auto"), set()
    skipping = clone_loader(loader, shuffle=False, drop_last=False)
    outputs = predict(model, (batch for batch in skipping), "auto")  # given the loader itself, it would skip nothing
    return outputs, {each.key for each in skipping.skipped}


def _inputs_of(dataset: Any, count: int) -> Inputs:
    if (length := length_of(dataset)) not in (None, count):
        raise DataError(f"the loader gave {count:,} of its dataset's {length:,} examples. It must give each once.")
    if isinstance(dataset, ImageFolder):
        return Inputs("file", dataset.paths)
    if isinstance(dataset, Table):
        rows = file_rows(dataset)
        return Inputs("row", rows, [row for row in rows_left_out(dataset) if row < rows[-1]])
    return Inputs("row", range(1, count + 1))


def _rows(inputs: Inputs, results: Iterator[Cells], skipped: set[int]) -> Iterator[Sequence[Any]]:
    """A row for each input. One that has no prediction keeps its place, with only its name."""
    failed = []

    def of_examples() -> Iterator[Sequence[Any]]:
        for index, name in enumerate(inputs.names):
            if (cells := () if index in skipped else next(results)) is None:
                failed.append(name)
            yield name, *(cells or ())

    yield from heapq.merge(of_examples(), ([row] for row in inputs.blank_rows), key=lambda row: row[0])
    if failed:
        warn(
            "no-prediction",
            f"the model's output is not finite for {len(failed):,} of the inputs, such as {inputs.column} {failed[0]}, "
            "so their cells are empty. Look for extreme values there.",
        )


def _write_csv(path: Path, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
    try:
        with replacing(path) as file:
            text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
            writer = csv.writer(text)
            for row in itertools.chain([header], rows):
                writer.writerow([*map(_inert, row), *[""] * (len(header) - len(row))])
            text.detach()  # flushes, and leaves the file open
    except CheckpointError as error:
        raise _cannot_write(path, error.__cause__) from None


def _inert(value: Any) -> str:
    """A cell's text, with an apostrophe first if a spreadsheet would take it for a formula."""
    text = str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _cannot_write(path: Path, error: BaseException | None) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(f"cannot write {path}: {cause}. Close it if it is open, or give another --out.")
