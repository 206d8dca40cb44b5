"""Turning the worst examples into what people can read: a picture, a text or a table's row, with its label."""

import contextlib
import copy
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

from treadle.data.datasets.images.folder import ImageFolder
from treadle.data.datasets.lines import Lines
from treadle.data.datasets.tables.table import Table, file_rows
from treadle.data.encoding import Encoding, encoding_of
from treadle.data.protocol import Unwrapped, reads_as, walk
from treadle.runs.media import as_media, checksum_of
from treadle.training.evaluation.measures import Classes, name_of
from treadle.training.evaluation.worst import Example, Findings

_MOST_CHARACTERS = 400
_MOST_NUMBERS = 24
_MOST_TOKENS = 400  # to decode
_SMALLEST_SIDE, _LARGEST_SIDE = 4, 128  # of a picture, in pixels
_BYTES = 256  # a model of sequences with this many classes is taken to predict bytes


def for_report(findings: Findings | None, loader: Any, *, is_in_order: bool) -> dict[str, Any]:
    """The entries of the best model: its "analysis", for run.json, and any "pictures" of its worst examples, as PNG."""
    if findings is None:
        return {"analysis": None}
    reader = _Reader(loader, findings)
    worst = [reader.entry(example, place if is_in_order else None) for place, example in findings.worst]
    pictures = [next(filter(None, map(_picture, example.inputs.values())), None) for _, example in findings.worst]
    worst = [each | {"picture": checksum_of(png)} if png else each for each, png in zip(worst, pictures, strict=True)]
    entries = {"analysis": {"confusion": findings.confusion, "measure": name_of(findings.measure), "worst": worst}}
    return entries | {"pictures": pictures} if any(pictures) else entries


class _Reader:
    """Puts examples into words, with what their loader knows: its files, a table's columns or a tokenizer."""

    def __init__(self, loader: Any, findings: Findings) -> None:
        dataset = getattr(loader, "dataset", None)
        self._dataset = Unwrapped(dataset, lambda each: reads_as(each, Subset))
        self._measure = findings.measure
        holders = [getattr(loader, "collate_fn", None), *walk(dataset)]
        tokenizers = (getattr(holder, "__dict__", {}).get("tokenizer") for holder in holders)
        self._tokenizer = next((each for each in tokenizers if hasattr(each, "decode")), None)

    def entry(self, example: Example, index: int | None) -> dict[str, Any]:
        entry: dict[str, Any] = {"index": index, "loss": example.loss if math.isfinite(example.loss) else None}
        if example.target is not None and example.predicted is not None:
            entry["target"], entry["predicted"] = self._labels(example.target, example.predicted)
        if text := self._inputs(example):
            entry["input"] = text
        if index is not None:
            with contextlib.suppress(Exception):  # the file may have changed, which must not end the run
                entry |= self._from_file(index)
        return {name: _shortened(value) if isinstance(value, str) else value for name, value in entry.items()}

    def _labels(self, target: Tensor, predicted: Tensor) -> tuple[int | str, int | str]:
        if not isinstance(self._measure, Classes):
            return _numbers(target), _numbers(predicted)
        if target.ndim == 0:
            return int(target), int(predicted)
        counted = target >= 0
        if target.ndim == 1:
            return self._tokens(target[counted]), self._tokens(predicted[counted])
        return _shares(target[counted]), _shares(predicted[counted])

    def _inputs(self, example: Example) -> str:
        texts = {}
        for name, value in example.inputs.items():
            if isinstance(value, str):
                texts[name] = value
            elif value.ndim == 1 and value.dtype in (torch.int64, torch.int32):
                texts[name] = self._tokens(_without_padding(value, example.target))
            elif _as_image(value) is None:
                texts[name] = _numbers(value)
        return "\n".join(f"{name}: {text}" if len(texts) > 1 else text for name, text in texts.items())

    def _tokens(self, tokens: Tensor) -> str:
        ids = tokens[:_MOST_TOKENS].tolist()
        with contextlib.suppress(Exception):  # they are not its tokens, so they are shown as numbers
            if self._tokenizer is not None:
                return str(self._tokenizer.decode(ids))
            if isinstance(self._measure, Classes) and self._measure.count == _BYTES:
                return bytes(ids).decode(errors="replace")
        return _numbers(tokens)

    @functools.cached_property
    def _file_rows(self) -> Any:
        return file_rows(self._dataset.base)

    def _from_file(self, index: int) -> dict[str, str]:
        base, row = self._dataset.base, int(self._dataset.rows(np.array([index]))[0])
        if reads_as(base, ImageFolder):
            return {"file": base.paths[row]}
        if reads_as(base, Lines):
            untransformed = copy.copy(base)
            untransformed.transform = None
            line = untransformed[row]
            return {"input": line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}
        if reads_as(base, Table) and (encoding := encoding_of(base)) is not None:
            cells = ", ".join(_cells(base.arrays[0][row].cpu().numpy(), encoding))
            return {"file": f"{base.path.name}, row {self._file_rows[row]}", "input": cells}
        return {}


def _cells(features: Any, encoding: Encoding) -> Iterator[str]:
    """Each column's name and value, with the one-hot encoding and the scaling undone."""
    start = 0
    for column in encoding["features"][: _MOST_CHARACTERS // 4]:
        categories = column.get("categories")
        width = len(categories) if categories is not None and encoding["one_hot"] else 1
        own = features[start : start + width]
        start += width
        if categories is None:
            value = _unscaled(own[0], column.get("mean", 0), column.get("std", 1))
        else:
            number = (own.argmax() if own.any() else width) if encoding["one_hot"] else int(own[0])
            value = categories[number] if number < len(categories) else "(in no training row)"
        yield f"{column['name']}: {value}"


def _unscaled(feature: np.float32, mean: float, std: float) -> str:
    """The shortest number that is scaled to this feature, which undoes float32's rounding too."""
    value = float(feature) * std + mean
    guesses = (float(f"{value:.{digits}g}") if digits else 0.0 for digits in range(12))
    return f"{next((each for each in guesses if np.float32((each - mean) / std) == feature), value):.12g}"


def _without_padding(tokens: Tensor, target: Tensor | None) -> Tensor:
    """The tokens up to the last whose target counts, if each has a target and only padding follows the next."""
    if target is None or target.shape != tokens.shape or target.is_floating_point():
        return tokens
    end = int((target >= 0).nonzero().max()) + 1
    return tokens[:end] if (tokens[end + 1 :] == tokens[-1]).all() else tokens


def _numbers(tensor: Tensor) -> str:
    values = tensor.flatten()[:_MOST_NUMBERS].tolist()
    text = " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)
    return text if tensor.numel() <= _MOST_NUMBERS else f"{text} ... ({tensor.numel():,} in all)"


def _shares(classes: Tensor) -> str:
    """The commonest classes among an image's pixels."""
    counts, numbers = classes.bincount().sort(descending=True, stable=True)
    commonest = zip(numbers[:5].tolist(), counts[:5].tolist(), strict=True)
    return ", ".join(f"{count / len(classes):.0%} class {number}" for number, count in commonest if count)


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _as_image(value: Tensor | str) -> Tensor | None:
    """An input as `(C, H, W)`, if it has the shape of a picture."""
    if isinstance(value, str) or value.ndim not in (2, 3) or not (value.is_floating_point() or value.itemsize == 1):
        return None
    image = value[None] if value.ndim == 2 else value if len(value) in (1, 3) else value.movedim(-1, 0)
    return image if len(image) in (1, 3) and min(image.shape[1:]) >= _SMALLEST_SIDE else None


def _picture(value: Tensor | str) -> bytes | None:
    """A small PNG. Values that do not lie from 0 to 1, as after normalising, are stretched to that range."""
    if (image := _as_image(value)) is None:
        return None
    image = image / 255 if image.dtype == torch.uint8 else image.float().nan_to_num(0, 0, 0)
    low, high = image.aminmax()
    if low < 0 or high > 1:
        image = (image - low) / (high - low)
    if (longest := max(image.shape[1:])) > _LARGEST_SIDE:
        height, width = (math.ceil(side * _LARGEST_SIDE / longest) for side in image.shape[1:])
        image = F.adaptive_avg_pool2d(image, (height, width))
    return as_media("picture", image).data
