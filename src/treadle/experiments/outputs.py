"""What a model's outputs mean: a class and its probability, or amounts."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.experiments.recipe_run import RecipeRun

Cells = Sequence[str] | None  # of one example. None if its output is not finite

_LOSSES_OF_CLASSES = ("CrossEntropyLoss", "NLLLoss")
_BINARY_LOSSES = ("BCELoss", "BCEWithLogitsLoss")  # which give each output a probability of its own


class Meaning(Protocol):
    def reduce(self, outputs: Tensor) -> Tensor:
        """What to keep of a batch's `(examples, outputs)`, as a row for each example."""

    def header(self, kept: Tensor) -> list[str]: ...

    def cells(self, kept: Tensor) -> Iterator[Cells]: ...


def meaning_of(run: RecipeRun) -> Meaning:
    encoding = run.encoding or {}
    if "classes" in encoding:
        return Classes(run, encoding["classes"])
    if encoding.get("targets"):
        return Amounts(encoding["targets"])
    return Classes(run, None) if run.loss_name in _LOSSES_OF_CLASSES else Amounts(None)


class Classes:
    """A score for each class: logits, log-probabilities or probabilities. Without `names`, a label is a number."""

    def __init__(self, run: RecipeRun, names: list[str] | None) -> None:
        self._run, self._names = run, names

    def reduce(self, outputs: Tensor) -> Tensor:
        """Keep four numbers however many classes there are. Only all rows together tell if these are probabilities."""
        scores, loss = outputs.float(), self._run.loss_name
        is_binary = loss in _BINARY_LOSSES
        if is_binary and scores.shape[1] == 1 and len(self._names or ()) == 2:
            scores = torch.cat([1 - scores if loss == "BCELoss" else -scores, scores], 1)
        self._check_width(scores.shape[1])
        top, label = scores.max(1)
        if loss == "BCEWithLogitsLoss":
            top = top.sigmoid()
        sums_to_one = (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 1e-5)
        return torch.stack([label, scores.softmax(1).amax(1), top, sums_to_one | is_binary], 1)

    def header(self, kept: Tensor) -> list[str]:
        return ["label", "probability"]

    def cells(self, kept: Tensor) -> Iterator[Cells]:
        labels, after_softmax, tops, are_probabilities = kept.numpy().T
        is_finite = np.isfinite(after_softmax)
        probabilities = tops if are_probabilities[is_finite].all() else after_softmax
        for label, probability, finite in zip(map(int, labels), probabilities, is_finite, strict=True):
            yield (self._names[label] if self._names else str(label), f"{probability:.6g}") if finite else None

    def _check_width(self, width: int) -> None:
        if self._names is None or width == len(self._names):
            return
        if (width, len(self._names)) != (1, 2):
            raise ConfigError(f"the model gives {width} numbers for each input, but has {len(self._names)} classes.")
        raise ConfigError(
            "the model gives one number for two classes, and the run does not say whether that is a logit. If it is, "
            "add this line to for_prediction:\n"
            "  model.register_forward_hook(lambda _, x, y: torch.nn.functional.pad(y.view(-1, 1), (1, 0)))"
        )


class Amounts:
    """A number for each regression target. Without `names`, the outputs are numbered."""

    def __init__(self, names: list[str] | None) -> None:
        self._names = names

    def reduce(self, outputs: Tensor) -> Tensor:
        if self._names is not None and outputs.shape[1] != len(self._names):
            raise ConfigError(f"the model gives {outputs.shape[1]} numbers for each input, to predict {self._names}.")
        return outputs

    def header(self, kept: Tensor) -> list[str]:
        width = kept.shape[1]
        return self._names or (["output"] if width == 1 else [f"output_{number}" for number in range(width)])

    def cells(self, kept: Tensor) -> Iterator[Cells]:
        for row, finite in zip(kept.numpy(), kept.isfinite().all(1).numpy(), strict=True):
            yield list(map(str, row)) if finite else None


def as_rows(outputs: Any) -> Tensor:
    """A model's outputs for a batch, as `(examples, outputs)`."""
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Tensor) and outputs.ndim and all(size == 1 for size in outputs.shape[2:]):
        return outputs.reshape(len(outputs), -1)
    found = f"has shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"is a {type(outputs).__name__}"
    raise ConfigError(
        f"a table needs one row of numbers for each input, but the model's output {found}. "
        "For other outputs, call treadle.predict(model, loader) in Python."
    )
