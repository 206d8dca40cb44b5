"""A double of CUDA's graphs for a CPU. Like them, it runs no Python in a replay, and always uses the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.training.step.graphs import wrapper


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        arguments = pinned_down((args, kwargs or {}))
        result = op(*args, **kwargs or {})
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *arguments, pinned_down(result)))
        return result


def pinned_down(value):
    """The memory and the shapes that these tensors have now."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, value)


class RecordedCapture:
    device_type = "cpu"

    def __init__(self, device):
        pass

    def warm_up(self, function):
        function()

    def capture(self, function):
        with Recorder() as recorder:
            function()

        @torch.no_grad()
        def replay():
            for op, args, kwargs, kept in recorder.calls:
                for old, new in zip(tree_leaves(kept), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


class Counts:
    captures = replays = 0


def count_graphs(monkeypatch, capture):
    """Make Trainers capture with this class. Returns the counts of its calls, which are two for each pass."""
    counts = Counts()

    class Counting(capture):
        def capture(self, function):
            replay = super().capture(function)
            counts.captures += 1

            def counted():
                counts.replays += 1
                replay()

            return counted

    monkeypatch.setattr(wrapper, "CudaCapture", Counting)
    return counts
