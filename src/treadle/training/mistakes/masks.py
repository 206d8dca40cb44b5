"""Recognising a job that trains and validates on different parts of the same examples, such as the nodes of a graph."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import leaves_of
from treadle.core.modules import unwrapped
from treadle.data.protocol import length_of
from treadle.training.step.forward import Forward, LossForward

_PART = re.compile(r"(?i)(?<![a-z])(train|val|dev|test)")


def is_split_by_masks(train: Any, batch: Any, model: nn.Module, forward: Forward, evaluation: Forward) -> bool:
    """Whether validation scores another part of an example than training does, so that sharing it is no leak."""
    if isinstance(evaluation, LossForward):  # which scores all targets
        return False
    tells_modes_apart = _reads_mode(evaluation.function) or _reads_mode(unwrapped(model).forward)
    if evaluation.function is forward.function and not tells_modes_apart:
        return False
    parts = _parts_in(batch)
    if "train" in parts and len(parts) > 1:
        trained = parts.pop("train")
        return not any(torch.isin(places, trained).any() for places in parts.values())
    return length_of(getattr(train, "dataset", None)) == 1  # the masks are kept elsewhere


def _reads_mode(function: Any) -> bool:
    """Whether a function may ask if the model is training."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or bool({"training", "is_grad_enabled"} & set(code.co_names))


def _parts_in(batch: Any) -> dict[str, Tensor]:
    """The places that fields such as `train_mask` and `val_idx` select."""
    fields = dict(leaves_of(batch))
    for leaf in list(fields.values()):
        if not isinstance(leaf, Tensor):
            fields |= leaf.to_dict() if callable(getattr(leaf, "to_dict", None)) else getattr(leaf, "__dict__", {})
    parts = {}
    for name, field in fields.items():
        if type(field) is Tensor and not field.is_floating_point() and (part := _PART.search(str(name))):
            if field.dtype in (torch.bool, torch.uint8):
                parts[part[1].lower()] = field.flatten().nonzero().flatten()
            elif re.search("idx|ind|ids|nodes", str(name)):
                parts[part[1].lower()] = field.flatten()
    return parts
