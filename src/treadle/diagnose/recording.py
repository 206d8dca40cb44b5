"""A few steps of a recipe in a process of their own, with a record of all that happens in them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from treadle.core import torch_compat
from treadle.core.digests import digest, digests_by_name
from treadle.core.modules import bare_name, bare_state
from treadle.data.fetching.resources import resources_of, state_of
from treadle.data.protocol import length_of
from treadle.data.sources.clone import can_clone, workers_of
from treadle.data.sources.windows import Batch
from treadle.diagnose.fresh import Recipe
from treadle.diagnose.timing import like
from treadle.training.job import Job
from treadle.training.step.forward import ForwardPass, Output
from treadle.training.trainer import Trainer, engine_of

_VALID_BATCHES, _SHORT = 2, 10_000


@dataclass(frozen=True)
class Order:
    """What a process is to do."""

    recipe: Recipe
    steps: int
    run_dir: Path | None = None
    stop_at: int | None = None
    other_workers: bool = False


class Event(NamedTuple):
    """Digests of some things of one kind, by name."""

    step: int
    kind: str  # "start", "batch", "loss", "weights", "optimizer" or "validation"
    digests: dict[str, bytes]


@dataclass
class Record:
    events: list[Event] = field(default_factory=list)
    # After each step, and at the start: digests of attributes that no checkpoint holds.
    unsaved: dict[int, dict[str, bytes]] = field(default_factory=dict)
    workers: int | None = None  # None if the data has no such setting
    is_stock: bool = False
    may_round_freely: bool = False


class Recorder:
    """A callback, which also wraps each forward pass."""

    def __init__(self, job: Job, order: Order) -> None:
        self.record, self._job, self._order = Record(), job, order
        self._state, self._step = engine_of(job.trainer).state, 0

    def wrap(self, forward: ForwardPass) -> ForwardPass:
        def recorded(model: nn.Module, batch: Batch) -> tuple[Output, float]:
            self._note(self._step + 1, "batch", digests_by_name(batch.loaded, "batch"))
            output, count = forward(model, batch)
            self._note(self._step + 1, "loss", {"the loss": digest([output.loss, count])})
            return output, count

        return recorded

    def on_start(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._step = record["step"]
        self.record.unsaved[self._step] = self._unsaved()
        if not self._step:
            self._note(0, "start", self._weights())

    def on_step(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._step, optimizers = record["step"], [part.optimizer for part in self._state.phases]
        self._note(self._step, "weights", self._weights())
        states = {"the learning rate": [group.get("lr") for each in optimizers for group in each.param_groups]}
        for name, parameter in self._state.parameters().items():
            states[f'the optimizer\'s state for "{name}"'] = [each.state.get(parameter) for each in optimizers]
        self._note(self._step, "optimizer", {name: digest(state) for name, state in states.items()})
        self.record.unsaved[self._step] = self._unsaved()
        if self._step == self._order.stop_at:
            trainer.stop()

    def on_validation(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._note(self._step, "validation", {k: digest(v) for k, v in record.items() if k.startswith("valid_")})

    def _note(self, step: int, kind: str, digests: dict[str, bytes]) -> None:
        self.record.events.append(Event(step, kind, digests))

    def _weights(self) -> dict[str, bytes]:
        parts = self._state.modules.items()
        return {
            f'"{name}" in the {part}': digest(v) for part, module in parts for name, v in bare_state(module).items()
        }

    def _unsaved(self) -> dict[str, bytes]:
        state, data = self._state, self._job.train
        found = dict(_attributes_of(getattr(data, "dataset", data), "dataset"))
        for root, module in state.modules.items():
            for path, part in module.named_modules():
                name = f"{root}.{bare_name(module, path)}".rstrip(".")
                found |= {f"{name}.{key}": getattr(part, key) for key in torch_compat.unsaved_buffer_names(part)}
                found |= _attributes_of(part, name)
        for name, generator in resources_of(
            {**state.modules, "step": state.phases[0].forward.function}
        ).generators.items():
            found[f"the generator {name.replace('._modules', '')}"] = state_of(generator)
        return {name: digest(value) for name, value in found.items()}


def _attributes_of(holder: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Those that are small and plain, and so may be a count, a cache or a running value."""
    own = vars(nn.Module()).keys() if isinstance(holder, nn.Module) else ()
    for key, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, Dataset):
            yield from _attributes_of(value, f"{name}.{key}")
        elif key not in own and isinstance(value, int | float | str | Tensor | list | dict | None):
            size = value.numel() if isinstance(value, Tensor) else length_of(value) or 0
            if size < _SHORT or own:
                yield f"{name}.{key}", value


class _Beginning:
    """The first batches of a validation set."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Any]:
        return islice(self._data, _VALID_BATCHES)


def run(order: Order) -> Record:
    job = order.recipe.job()
    if order.other_workers:
        needs_one = bool(job.train.worker_init_fn or job.train.timeout)  # type: ignore[attr-defined]
        workers = workers_of(job.train)
        job.train = like(job.train, num_workers=2 if workers <= needs_one else int(needs_one))
    if isinstance(job.valid, Mapping):
        job.valid = {name: _Beginning(data) for name, data in job.valid.items()}
    elif job.valid is not None:
        job.valid = _Beginning(job.valid)

    recorder = Recorder(job, order)
    engine_of(job.trainer).observe(recorder, recorder.wrap)
    steps = min(order.steps, job.options.get("steps") or order.steps)
    every = job.options.get("validate_every") or (steps if length_of(job.train) is None else None)
    job.fit(steps=steps, run_dir=order.run_dir, validate_every=every)

    record = recorder.record
    record.workers = workers_of(job.train) if can_clone(job.train) else None
    record.is_stock = can_clone(job.train) and not hasattr(job.train, "chosen_workers")
    record.may_round_freely = job.trainer.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
    return record
