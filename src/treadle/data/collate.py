"""Collate functions: torch's default, extended with dataclasses and clear errors, and `Pad` and `Ragged`."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from treadle.core.batch import fields_of, with_fields
from treadle.core.errors import ConfigError, DataError, one_of, whole_number

Field = str | int  # a key, an attribute or a position; or several, joined by dots
Path = tuple[Any, ...]  # the keys that lead from an example to one of its fields


@dataclasses.dataclass(eq=False)
class Mismatch(DataError):
    """Two examples of a batch do not fit together. The Loader knows their indices, and puts them in the message."""

    problem: str
    first: str  # what the batch's first example has
    position: int  # in the batch, of the example that differs from it
    other: str  # what that example has
    remedy: str
    examples: Any = None  # the list that was collated, which a user's collate_fn may have filtered or reordered

    def __str__(self) -> str:
        return self.naming(range(self.position + 1))

    def naming(self, keys: Sequence[Any]) -> str:
        """The message, with the two examples named by their entries in `keys`."""
        found = f"example {keys[0]!r} has {self.first} and example {keys[self.position]!r} has {self.other}"
        return f"{self.problem}: {found}.\n{self.remedy}"


def collate(examples: Sequence[Any]) -> Any:
    """Like `default_collate`, but it also takes dataclasses and fields that are always None."""
    with contextlib.suppress(TypeError, RuntimeError, KeyError, ValueError, IndexError, AttributeError):
        return default_collate(examples)  # type: ignore[arg-type]
    return _ByField()(examples)  # which either succeeds, or names the field at fault


class Ragged:
    """A collate function that keeps the named fields as lists, and stacks the rest.

    `Ragged("boxes")` names a key or an attribute, `Ragged(1)` a position, and `Ragged("target.boxes")` a nested
    field. `Ragged()` returns the list of examples.
    """

    def __init__(self, *fields: Field) -> None:
        self.fields = _checked("Ragged", fields) or ("",)

    def __call__(self, examples: Sequence[Any]) -> Any:
        return _ByField(self.fields)(examples)


class Pad:
    """A collate function that pads the named fields to the longest in the batch, and stacks the rest.

    Args:
        values: Each field's pad value, as in `{"input_ids": 0, "labels": -100}`. For examples that are a bare
            sequence, just the value.
        mask: The name of a boolean field to add, which is False where the first padded field has padding. Or
            `{field: name}` for several masks, or None. If examples are tuples, the masks are appended.
        side: Where the padding goes.
        multiple_of: The padded length is rounded up to a multiple of this.
        dim: The dimension of an example's field that varies.
        ragged: Fields to keep as lists.
    """

    def __init__(
        self,
        values: Mapping[Field, float] | float,
        *,
        mask: str | Mapping[Field, str] | None = "mask",
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
        dim: int = 0,
        ragged: Iterable[Field] | Field = (),
    ) -> None:
        named = values if isinstance(values, Mapping) else {"": values}
        if not named or not all(isinstance(value, numbers.Real) for value in named.values()):
            raise ConfigError(f'Pad takes fields with their pad values, as in Pad({{"tokens": 0}}), not {values!r}.')
        self.values = dict(zip(_checked("Pad", named), named.values(), strict=True))
        masks = {next(iter(named)): mask} if isinstance(mask, str) else mask or {}
        if not isinstance(masks, Mapping) or not set(map(str, masks)) <= set(self.values):
            raise ConfigError(f"mask must be a name, None, or a name for some of {list(named)}, but is {mask!r}.")
        self.masks = {str(field): name for field, name in masks.items()}
        one_of("side", side, ("right", "left"))
        self.side = side
        self.multiple_of = whole_number("multiple_of", multiple_of)
        self.dim = whole_number("dim", dim, least=-64)
        self.ragged = _checked("ragged", [ragged] if isinstance(ragged, str | int) else ragged)

    def __call__(self, examples: Sequence[Any]) -> Any:
        return _ByField(self.ragged, self)(examples)


def _pad_column(pad: Pad, column: Sequence[Any], value: float, path: Path) -> tuple[Tensor, Tensor]:
    """Pad and stack one field of a batch's examples. Returns it with its mask."""
    rows = _rows_to_pad(column, pad.dim, path)
    lengths = [len(row) for row in rows]
    width = math.ceil(max(lengths) / pad.multiple_of) * pad.multiple_of
    filled = [row for row in rows if len(row)] or rows  # an empty list says nothing of the dtype or the shape
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in filled})
    if not _fits(value, dtype):
        raise DataError(f"cannot pad {_name(path)} with {value!r}, which {dtype} cannot hold. Convert the field.")
    batch = filled[0].new_full((len(rows), width, *filled[0].shape[1:]), value, dtype=dtype)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask if pad.side == "right" else mask.flip(1)
    batch[mask] = torch.cat(filled).to(dtype)
    return batch.movedim(1, pad.dim % filled[0].ndim + 1).contiguous(), mask


def _rows_to_pad(column: Sequence[Any], dim: int, path: Path) -> list[Tensor]:
    """Each example's field as a tensor, with the dimension to pad moved to the front."""
    try:
        tensors = [_as_tensor(item) for item in column]
        rows = [tensor.movedim(dim, 0) if dim and tensor.shape != (0,) else tensor for tensor in tensors]
        filled = [position for position, row in enumerate(rows) if len(row)]
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise DataError(
            f"cannot pad {_name(path)} along dimension {dim}: {error}\n"
            f"Give each example a tensor, an array or a list of numbers there, or use {_ragged(path)}."
        ) from None
    for position in filled:
        if rows[position].shape[1:] != rows[filled[0]].shape[1:]:
            other = position if rows[position].shape[1:] != rows[0].shape[1:] else filled[0]
            shapes = [tuple(tensors[0].shape), tuple(tensors[other].shape)]
            remedy = f"Only dimension {dim} may vary. Choose another with dim=, or use {_ragged(path)}."
            raise Mismatch(f"cannot pad {_name(path)}", f"shape {shapes[0]}", other, str(shapes[1]), remedy)
    return rows


class _ByField:
    """Collates one batch field by field. A column is the list of one field's values, over the batch's examples."""

    def __init__(self, ragged: Sequence[str] = (), pad: Pad | None = None) -> None:
        self.ragged = ragged
        self.pad = pad
        self.named = [*ragged, *(pad.values if pad else ())]
        self.found: set[str] = set()

    def __call__(self, examples: Sequence[Any]) -> Any:
        try:
            batch = self._collated(examples, ())
        except Mismatch as error:
            self._check_names(_paths_in(examples[0]))  # a misspelt field name is the likelier cause
            raise Mismatch(error.problem, error.first, error.position, error.other, error.remedy, examples) from None
        if len(self.found) < len(self.named):
            self._check_names(_paths_in(examples[0]))
        return batch

    def _check_names(self, paths: list[Path]) -> None:
        if missing := set(self.named) - {self._rule_for(path) for path in paths}:
            known = ", ".join(_literal(path) for path in paths[1:20]) or "no fields"
            raise DataError(f'the collate function names "{min(missing)}", but the examples have {known}.') from None

    def _rule_for(self, path: Path) -> str | None:
        """The name under which the user listed this field, if at all: its dotted path, or its last key."""
        for name in (".".join(map(str, path)), *path[-1:]):
            if name in self.named:
                self.found.add(name)
                return name
        return None

    def _collated(self, column: Sequence[Any], path: Path) -> Any:
        if self._rule_for(path) in self.ragged:
            return list(column)
        if not path and self.pad is not None and "" in self.pad.values:
            batch, mask = _pad_column(self.pad, column, self.pad.values[""], ())
            return [batch, mask] if self.pad.masks else batch
        if (fields := fields_of(column[0])) is None:
            return _stacked(column, path)
        rows = [fields, *map(fields_of, column[1:])]
        for position, row in enumerate(rows):
            if row is None or row.keys() != fields.keys():
                raise _mismatch(column, position, path)
        columns = {key: [row[key] for row in rows if row] for key in fields}
        padded, masks = self._padded(columns, path)
        done = padded | {name: self._mask(masks[name], columns.get(name), column[0], (*path, name)) for name in masks}
        rest = {key: None if key in done else self._collated(columns[key], (*path, key)) for key in columns}
        return _assembled(column[0], rest | done)

    def _padded(self, columns: dict[Any, list[Any]], path: Path) -> tuple[dict[Any, Tensor], dict[str, Tensor]]:
        """Pad those of a container's fields that `Pad` names. Returns them, and the masks that it asks for."""
        padded, masks = {}, {}
        for key, column in columns.items():
            if self.pad is not None and (name := self._rule_for((*path, key))) in self.pad.values:
                padded[key], mask = _pad_column(self.pad, column, self.pad.values[name], (*path, key))
                if name in self.pad.masks:
                    masks[self.pad.masks[name]] = mask
        return padded, masks

    def _mask(self, mask: Tensor, own: list[Any] | None, like: Any, path: Path) -> Tensor:
        """Combine the padding mask with the examples' `own` field of that name, such as a tokenizer's, if any."""
        if own is None and (dataclasses.is_dataclass(like) or hasattr(like, "_fields")):
            raise DataError(
                f'{type(like).__name__} has no field "{path[-1]}" for the mask. Add one whose default is None, '
                "or give Pad mask=None."
            )
        if own is None or own[0] is None:
            return mask
        if [np.shape(part) for part in own] != [(length,) for length in mask.sum(1).tolist()]:
            raise DataError(f"the examples already have {_name(path)}. Give Pad another name in mask=, or None.")
        return mask.masked_scatter(mask, torch.cat([_as_tensor(part) for part in own]).bool())


def _assembled(like: Any, fields: dict[Any, Any]) -> Any:
    """A batch of the same kind as the example `like`. As in torch's default, a plain tuple becomes a list."""
    if isinstance(like, list | tuple) and not hasattr(like, "_fields"):
        return list(fields.values())
    return with_fields(like, fields)


def _paths_in(example: Any, path: Path = ()) -> list[Path]:
    fields = fields_of(example) or {}
    if path and all(type(key) is int and isinstance(value, int | float) for key, value in fields.items()):
        return [path]  # a list of numbers is one field
    return [path, *(inner for key, value in fields.items() for inner in _paths_in(value, (*path, key)))]


def _stacked(column: Sequence[Any], path: Path) -> Any:
    if all(item is None for item in column):
        return None
    try:
        return default_collate(column)  # type: ignore[arg-type]
    except (TypeError, RuntimeError, ValueError) as error:
        for position, item in enumerate(column):
            if _kind(item) != _kind(column[0]):
                raise _mismatch(column, position, path) from None
        raise DataError(
            f"cannot stack {_name(path)}, of type {type(column[0]).__name__}: {error}\n"
            f"Convert it to a tensor in the dataset, or keep it as a list with collate_fn={_ragged(path)}."
        ) from None


def _mismatch(column: Sequence[Any], position: int, path: Path) -> Mismatch:
    first, other = _kind(column[0]), _kind(column[position])
    remedy = f"Keep it as a list with collate_fn={_ragged(path)}"
    is_text = any(isinstance(part, str) for k in (0, position) if type(column[k]) is list for part in column[k])
    if first.startswith(("shape", "length")) and other.split()[0] == first.split()[0] and not is_text:
        remedy += f", or pad it with Pad({{{_literal(path)}: 0}})" if path else ", or pad it with Pad(0)"
        other = other.removeprefix("shape ")
    return Mismatch(f"cannot stack {_name(path)}", first, position, other, remedy + ".")


def _kind(item: Any) -> str:
    if isinstance(item, Tensor) and item.is_nested:  # which has no one shape
        return "a nested tensor"
    if isinstance(item, Tensor | np.ndarray):
        return f"shape {tuple(item.shape)}"
    if isinstance(item, list | tuple):
        return f"length {len(item)}"
    if isinstance(item, Mapping):
        return f"the keys {list(item)}"
    return "None" if item is None else f"type {type(item).__name__}"


def _as_tensor(item: Any) -> Tensor:
    if isinstance(item, list | tuple) and item and type(item[0]) is int:
        array = np.asarray(item)  # several times quicker than torch at reading a list
        item = array if array.dtype.kind == "i" else item
    if isinstance(item, np.ndarray):
        item = np.require(item, requirements=("C", "W"))  # torch takes neither negative strides nor read-only memory
    return torch.as_tensor(item, dtype=torch.int64 if isinstance(item, list | tuple) and not item else None)


def _fits(value: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _checked(name: str, fields: Iterable[Any]) -> tuple[str, ...]:
    fields = tuple(fields)
    if not all(type(field) in (str, int) for field in fields):
        raise ConfigError(f'{name} takes names or positions of fields, such as "boxes" or 1, but got {fields!r}.')
    return tuple(dict.fromkeys(map(str, fields)))


def _literal(path: Path) -> str:
    return str(path[0]) if len(path) == 1 and type(path[0]) is int else '"' + ".".join(map(str, path)) + '"'


def _name(path: Path) -> str:
    return f"field {_literal(path)}" if path else "the examples"


def _ragged(path: Path) -> str:
    return f"Ragged({_literal(path) if path else ''})"
