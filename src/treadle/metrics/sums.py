"""Metrics whose whole state is sums, so that each rank can score its own batches and the states can be added.

Torchmetrics has no public way to tell or to set such a state, so this module knows its private attributes.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


class SummedMetric:
    """The base of Treadle's own metrics. A subclass of one of those may have more state, so it does not count."""

    _sums: dict[str, Any]


def sums_of(metric: Any) -> dict[str, Any]:
    """A metric's state by name if that is only sums, and else nothing."""
    if SummedMetric in type(metric).__bases__:
        return dict(metric._sums)
    if not type(metric).__module__.startswith("torchmetrics.") or next(metric.children(), None) is not None:
        return {}
    reductions, defaults = getattr(metric, "_reductions", {}), getattr(metric, "_defaults", {})
    adds = all(getattr(reduction, "__name__", "") == "dim_zero_sum" for reduction in reductions.values())
    starts_at_zero = all(isinstance(default, Tensor) and not default.any() for default in defaults.values())
    if not (reductions and adds and starts_at_zero):
        return {}
    return {name: getattr(metric, name) for name in [*reductions, "_update_count"]}


def load_sums(metric: Any, sums: Mapping[str, Any]) -> None:
    if isinstance(metric, SummedMetric):
        metric._sums = dict(sums)
    else:
        for name, value in sums.items():
            setattr(metric, name, value)


@contextlib.contextmanager
def own_syncing_off(metrics: Iterable[Any]) -> Iterator[None]:
    """A context in which torchmetrics does not add the ranks' states again, nor hang if a rank has had no batch."""
    modules = [module for metric in metrics if isinstance(metric, nn.Module) for module in metric.modules()]
    switches = [(module, name) for module in modules for name in ("sync_on_compute", "_to_sync")]
    before = [(module, name, getattr(module, name)) for module, name in switches if hasattr(module, name)]
    try:
        for module, name, _ in before:
            setattr(module, name, False)
        yield
    finally:
        for module, name, value in before:
            setattr(module, name, value)
