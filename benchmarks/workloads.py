"""The datasets that the loading benchmarks read. Each holds tensors, or for Grain the same memory as NumPy arrays."""

import time

import numpy as np
import torch
from torch.utils.data import TensorDataset


def _held(tensors, as_numpy):
    return [tensor.numpy() for tensor in tensors] if as_numpy else tensors


def small_images(as_numpy=False, examples=60_000):
    tensors = torch.randint(256, (examples, 28, 28), dtype=torch.uint8), torch.randint(10, (examples,))
    return Rows(_held(tensors, True)) if as_numpy else TensorDataset(*tensors)


class Rows:
    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays[0])

    def __getitem__(self, index):
        return tuple(array[index] for array in self.arrays)


class Dicts(Rows):
    """Four small tensors an example, as a tokenizer gives."""

    def __init__(self, as_numpy=False, examples=60_000):
        shapes = (64,), (64,), (64,), ()
        super().__init__(_held([torch.randint(30_000, (examples, *shape)) for shape in shapes], as_numpy))

    def __getitem__(self, index):
        ids, mask, types, label = self.arrays
        return {"ids": ids[index], "mask": mask[index], "types": types[index], "label": label[index]}


class LargeImages:
    """Ready float32 images. The 256 that are stored, 154 MB, are more than a cache holds."""

    def __init__(self, as_numpy=False, examples=6400):
        (self.images,), self.examples = _held([torch.rand(256, 3, 224, 224)], as_numpy), examples

    def __len__(self):
        return self.examples

    def __getitem__(self, index):
        return self.images[index % 256], index % 10


class Cheap:
    """A dataset written in Python that only looks up a row and a label."""

    def __init__(self, as_numpy=False, examples=60_000):
        (self.rows,), self.labels = _held([torch.rand(examples, 32)], as_numpy), [k % 10 for k in range(examples)]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.rows[index], self.labels[index]


class Computing(Cheap):
    """About half a millisecond of Python for each example."""

    def __getitem__(self, index):
        return self.rows[index], sum(k * k for k in range(10_000)) % 10


class Waiting(Cheap):
    """Each example waits 2 ms, as for a network disk."""

    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


class Augmented(Rows):
    """Pads by 4, crops at random and mirrors, one example at a time."""

    def __init__(self, as_numpy=False, examples=30_000):
        super().__init__(_held(small_images(examples=examples).tensors, as_numpy))

    def __getitem__(self, index):
        image, (top, left), mirror = self.arrays[0][index], np.random.randint(9, size=2), np.random.rand() < 0.5
        if isinstance(image, np.ndarray):
            image = np.pad(image, 4)[top : top + 28, left : left + 28]
            return image[:, ::-1] if mirror else image, self.arrays[1][index]
        image = torch.nn.functional.pad(image, (4, 4, 4, 4))[top : top + 28, left : left + 28]
        return image.flip(-1) if mirror else image, self.arrays[1][index]
