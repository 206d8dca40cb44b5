"""Recognising a dataset that draws each example at random, such as a window of a text, whatever the index."""

import dis
import inspect
from typing import Any

from torch.utils.data import Dataset

from treadle.core.digests import digest
from treadle.data.protocol import length_of, walk, wrapped_by
from treadle.data.sources.clone import is_indexed, load_alone

_DRAWS_OF_A_PLACE = {"randint", "randrange", "integers", "choice", "choices", "multinomial", "random_"}


def ignores_index(loader: Any) -> bool:
    """Whether the index has no say in which example a loader's dataset gives.

    The dataset's code mostly settles it. Only if it both uses the index and draws a place are three examples read.
    """
    if not is_indexed(loader):
        return False
    dataset = loader.dataset
    if all(_never_uses_index(part) for part in walk(dataset) if not wrapped_by(part)):
        return True
    length = length_of(dataset) or 0
    if length < 2 or not any(_never_uses_index(part) or _draws_a_place(part) for part in walk(dataset, _held_by)):
        return False
    try:  # each is read with the same seed
        as_digests = {"collate_fn": digest, "batch_transform": None, "on_error": "raise"}
        return len({load_alone(loader, key, **as_digests) for key in (0, length // 2, length - 1)}) == 1
    except Exception:  # training will report it
        return False


def _never_uses_index(dataset: Any) -> bool:
    function = getattr(type(dataset), "__getitem__", None)
    if not inspect.isfunction(function) or function.__code__.co_argcount != 2 or hasattr(dataset, "__getitems__"):
        return False
    index = function.__code__.co_varnames[1]
    for instruction in dis.get_instructions(function):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if "LOAD" in instruction.opname and index in names:
            return False
    return True


def _draws_a_place(dataset: Any) -> bool:
    kinds = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("treadle.")]
    methods = [each for kind in kinds for name, each in vars(kind).items() if name != "__init__"]
    return any(_DRAWS_OF_A_PLACE & set(each.__code__.co_names) for each in methods if inspect.isfunction(each))


def _held_by(dataset: Any) -> list[Any]:
    return wrapped_by(dataset) or [
        each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, Dataset)
    ]
