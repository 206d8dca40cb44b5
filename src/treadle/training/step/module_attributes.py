"""Undoing what a failed forward pass has assigned to its modules: counters, caches, and buffers made on first use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from treadle.core import torch_compat


class ModuleAttributes:
    """Which object each attribute and buffer of some modules is now. `ForwardState` keeps the buffers' values."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._tables: list[tuple[Any, dict[str, Any]]] = []  # each live one, with a copy
        self._lazy_norms: list[torch_compat.NormBase] = []
        for module in (module for root in roots for module in root.modules()):
            if _is_lazy(module):  # it must keep the shapes that the pass gives it
                if isinstance(module, torch_compat.NormBase):
                    self._lazy_norms.append(module)
            elif not isinstance(module, torch.jit.ScriptModule):
                self._tables += [(table, dict(table)) for table in (vars(module), torch_compat.buffers_of(module))]

    def restore(self) -> None:
        for table, saved in self._tables:
            for name in table.keys() - saved.keys():
                del table[name]
            table.update(saved)
        for norm in self._lazy_norms:
            if not _is_lazy(norm):  # so the pass has reached it
                norm.reset_running_stats()


def _is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and bool(module.has_uninitialized_params())  # type: ignore[misc]
