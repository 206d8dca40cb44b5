"""`Arrays`: a dataset of tensors or arrays, from which a Loader reads whole batches at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from treadle.core.errors import ConfigError
from treadle.data.fetching.gather import Array, GatherFields, copied
from treadle.data.fingerprint import sampled_values
from treadle.data.protocol import Rows


class Arrays(Dataset[Any]):
    """Tensors, NumPy arrays or memory maps with one row an example.

    `Arrays(x, y)` gives tuples, and `Arrays(image=x, label=y)` gives dicts. The arrays are not copied.
    """

    def __init__(self, *arrays: Array, **named: Array) -> None:
        if bool(arrays) == bool(named):
            raise ConfigError("Arrays takes arrays by position, Arrays(x, y), or by name, Arrays(x=x, y=y).")
        self.arrays = arrays or tuple(named.values())
        self.names = tuple(named)
        labels = [f'"{name}"' for name in named] or [f"array {number}" for number in range(len(arrays))]
        for label, array in zip(labels, self.arrays, strict=True):
            numeric = isinstance(array, np.ndarray) and array.dtype.kind in "biufc"
            if not (numeric or isinstance(array, Tensor)) or array.ndim == 0:
                raise ConfigError(
                    f"Arrays: {label} must be a tensor or a NumPy array of numbers, with one row an example, "
                    f"but is a {type(array).__name__} of {getattr(array, 'dtype', 'objects')}. Convert it "
                    "with torch.as_tensor, after numbering any text labels."
                )
            if len(array) != len(self):
                raise ConfigError(
                    f"Arrays: {labels[0]} has {len(self)} rows and {label} has {len(array)}. "
                    "Give each array one row an example, along its first dimension."
                )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> Any:
        fields = [a[index] if isinstance(a, Tensor) else copied(a[index]) for a in self.arrays]
        return dict(zip(self.names, fields, strict=True)) if self.names else tuple(fields)

    def _whole_batches(self) -> Callable[[Rows], Any]:
        return GatherFields(self.arrays, self.names)

    def _fingerprint(self) -> dict[str, bytes]:
        return {"values": sampled_values(*self.arrays)}


def arrays_of(dataset: Arrays | TensorDataset) -> Sequence[Array]:
    """The fields of a dataset that is held in arrays."""
    return dataset.arrays if isinstance(dataset, Arrays) else dataset.tensors
