"""Counting the host's waits for the device: by torch's sync debug mode on a GPU, and by pretending on a CPU."""

import contextlib
import itertools
import warnings

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}


class Cuda(contextlib.AbstractContextManager):
    """Inside this context, `waits` is the number of waits so far. `put` moves a tensor or a module to the device."""

    def __init__(self, device):
        self.device, self._stack = device, contextlib.ExitStack()

    def __enter__(self):
        self._caught = self._stack.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        return self

    def __exit__(self, *_):
        torch.cuda.set_sync_debug_mode("default")
        self._stack.close()

    @property
    def waits(self):
        return sum("called a synchronizing CUDA operation" in str(each.message) for each in self._caught)

    def put(self, value):
        return value.to(self.device)


class Pretended(TorchFunctionMode):
    """The same on a CPU. What is `put`, or computed from that, denies `is_cpu`, and reading its value is a wait."""

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.waits = 0
        self._storages = {}  # by address. They are kept, so that no other gets the same

    def put(self, value):
        if isinstance(value, Tensor):
            self._mark([value := value.clone()])
        else:
            self._mark([*value.parameters(), *value.buffers()])
        return value

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = _tensors_in((args, kwargs))
        result = function(*args, **kwargs or {})
        if not any(tensor.untyped_storage().data_ptr() in self._storages for tensor in tensors):
            return result
        name = function.__name__
        if name == "__get__" and function.__self__ is Tensor.is_cpu:
            return False
        if name in _READS:
            self.waits += 1
            return result.clone() if isinstance(result, Tensor) else result
        self._mark(tensors if name.startswith("_amp_") else _tensors_in(result))  # the scaler's write to arguments
        return result

    def _mark(self, tensors):
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.numel())
        self._storages |= {storage.data_ptr(): storage for storage in storages}


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def watching(device):
    return Cuda(device) if device.type == "cuda" else Pretended()


def waits_by_step(watch, trainer, train, *, passes=1, **fit):
    """Fit, and return the waits from each step's first forward pass to the next's, for the second step and on.

    The first step is inspected for mistakes, and the last ends in a log line.
    """
    totals = []
    with trainer.model.register_forward_pre_hook(lambda *_: totals.append(watch.waits)):
        trainer.fit(train, **fit)
    return [after - before for before, after in itertools.pairwise(totals[passes::passes])]
