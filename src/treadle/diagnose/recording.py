"""Running a recipe's first steps for `verify`, and recording digests of the batches, losses and state."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.core import torch_compat
from treadle.core.digests import digest, digests_by_name
from treadle.core.modules import bare_name, bare_state
from treadle.data.fetching.resources import resources_of, state_of
from treadle.data.protocol import length_of
from treadle.data.sources.clone import arguments_of, can_clone, workers_of
from treadle.data.sources.windows import Batch
from treadle.diagnose.fresh import Recipe
from treadle.diagnose.trial import copy_loader
from treadle.training.job import Job
from treadle.training.step.forward import ForwardPass, Output
from treadle.training.trainer import Trainer, engine_of

_VALID_BATCHES = 2
_MAX_SIZE = 10_000  # of a dataset's attribute that is recorded, in elements


@dataclass(frozen=True)
class RunSpec:
    """The run that a fresh process is to make."""

    recipe: Recipe
    steps: int
    run_dir: Path | None = None
    stop_at: int | None = None
    other_workers: bool = False


class Event(NamedTuple):
    """The digests, by name, of one kind of thing at one step."""

    step: int
    kind: str  # "start", "batch", "loss", "weights", "optimizer" or "validation"
    digests: dict[str, bytes]


@dataclass
class Recording:
    events: list[Event] = field(default_factory=list)
    # After each step, and at the start: digests of attributes that no checkpoint holds.
    unsaved: dict[int, dict[str, bytes]] = field(default_factory=dict)
    workers: int | None = None  # None if the data has no such setting
    is_data_loader: bool = False
    has_nondeterministic_kernels: bool = False


class Recorder:
    """Fills a `Recording`. It is a callback, and also wraps each forward pass."""

    def __init__(self, job: Job, spec: RunSpec) -> None:
        self.recording, self._job, self._spec = Recording(), job, spec
        self._state, self._step = engine_of(job.trainer).state, 0

    def wrap(self, forward: ForwardPass) -> ForwardPass:
        def recorded(model: nn.Module, batch: Batch) -> tuple[Output, float]:
            self._add(self._step + 1, "batch", digests_by_name(batch.loaded, "batch"))
            output, count = forward(model, batch)
            self._add(self._step + 1, "loss", {"the loss": digest([output.loss, count])})
            return output, count

        return recorded

    def on_start(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._step = record["step"]
        self.recording.unsaved[self._step] = self._unsaved()
        if not self._step:
            self._add(0, "start", self._weights())

    def on_step(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._step = record["step"]
        optimizers = [phase.optimizer for phase in self._state.phases]
        self._add(self._step, "weights", self._weights())
        states = {"the learning rate": [group.get("lr") for each in optimizers for group in each.param_groups]}
        for name, parameter in self._state.parameters().items():
            states[f'the optimizer\'s state for "{name}"'] = [each.state.get(parameter) for each in optimizers]
        self._add(self._step, "optimizer", {name: digest(state) for name, state in states.items()})
        self.recording.unsaved[self._step] = self._unsaved()
        if self._step == self._spec.stop_at:
            trainer.stop()

    def on_validation(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self._add(self._step, "validation", {k: digest(v) for k, v in record.items() if k.startswith("valid_")})

    def _add(self, step: int, kind: str, digests: dict[str, bytes]) -> None:
        self.recording.events.append(Event(step, kind, digests))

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
        resources = resources_of({**state.modules, "step": state.phases[0].forward.function})
        for name, generator in resources.generators.items():
            found[f"the generator {name.replace('._modules', '')}"] = state_of(generator)
        return {name: digest(value) for name, value in found.items()}


def _attributes_of(holder: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the small, plain attributes of a module or dataset, which may be counters, caches or running values."""
    is_module = isinstance(holder, nn.Module)
    built_in = vars(nn.Module()).keys() if is_module else ()
    for key, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, Dataset):
            yield from _attributes_of(value, f"{name}.{key}")
        elif key not in built_in and isinstance(value, int | float | str | Tensor | list | dict | None):
            size = value.numel() if isinstance(value, Tensor) else length_of(value) or 0
            if size < _MAX_SIZE or is_module:
                yield f"{name}.{key}", value


class _FirstBatches:
    """The first batches of a validation set."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Any]:
        return islice(self._data, _VALID_BATCHES)


def record_run(spec: RunSpec) -> Recording:
    job = spec.recipe.job()
    train, valid = job.train, job.valid
    if spec.other_workers:
        arguments = arguments_of(train)
        fewest = 1 if arguments["worker_init_fn"] or arguments["timeout"] else 0
        train = copy_loader(train, num_workers=2 if workers_of(train) <= fewest else fewest)
    if isinstance(valid, Mapping):
        valid = {name: _FirstBatches(data) for name, data in valid.items()}
    elif valid is not None:
        valid = _FirstBatches(valid)
    job.train, job.valid = train, valid  # on the job itself, which may be of a subclass with its own `fit`

    recorder = Recorder(job, spec)
    engine_of(job.trainer).observe(recorder, recorder.wrap)
    steps = min(spec.steps, job.options.get("steps") or spec.steps)
    every = job.options.get("validate_every") or (steps if length_of(job.train) is None else None)
    job.fit(steps=steps, run_dir=spec.run_dir, validate_every=every, time_limit=None, start_from=None)

    recording = recorder.recording
    recording.workers = workers_of(job.train) if can_clone(job.train) else None
    recording.is_data_loader = can_clone(job.train) and isinstance(job.train, DataLoader)
    is_deterministic = job.trainer.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    recording.has_nondeterministic_kernels = not is_deterministic
    return recording
