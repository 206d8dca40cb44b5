"""Telling augmentation from randomness that is the task itself: two views to match, or tokens and noise to predict."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.batch import leaves_of

_ALIKE = 0.5  # the least correlation between a corrupted copy and its original


def is_random_by_design(first: Any, second: Any, *, has_targets: bool) -> bool:
    """Whether two readings of an example differ as a self-supervised task needs them to.

    Such an example holds two arrays of one shape: both drawn anew, or one a corrupted copy of the other.

    Args:
        has_targets: Whether the loss is torch's own. Floats that change on both sides of it are augmented together.
    """
    ours, theirs = (_arrays_in(example, splits_stacks=not has_targets) for example in (first, second))
    varies = {name: name not in theirs or not torch.equal(array, theirs[name]) for name, array in ours.items()}
    for (name, one), (other_name, other) in itertools.combinations(ours.items(), 2):
        if one.shape != other.shape or one.dtype != other.dtype or torch.equal(one, other):
            continue
        if varies[name] and varies[other_name]:
            is_task = not (has_targets and one.is_floating_point())
        else:
            is_task = (varies[name] or varies[other_name]) and _is_corrupted_copy(one, other)
        if is_task:
            return True
    return False


def _arrays_in(example: Any, *, splits_stacks: bool) -> dict[str, Tensor]:
    """An example's arrays by name, without its masks. Two views may come stacked in one."""
    arrays: dict[str, Tensor] = {}
    for name, leaf in leaves_of(example):
        is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fi"
        array = torch.from_numpy(leaf.copy()) if is_numeric else leaf
        if type(array) is not Tensor or array.layout != torch.strided or array.is_nested or array.is_complex():
            continue
        if splits_stacks and array.ndim > 1 and len(array) == 2:
            arrays |= {f"{name}[0]": array[0], f"{name}[1]": array[1]}
        elif array.ndim and not ((array == 0) | (array == 1)).all():
            arrays[name] = array
    return arrays


def _is_corrupted_copy(one: Tensor, other: Tensor) -> bool:
    if not one.is_floating_point():
        return bool((one == other).float().mean() > _ALIKE)
    return bool(torch.corrcoef(torch.stack([one.flatten(), other.flatten()]).float())[0, 1] > _ALIKE)
