"""All the state of one run. Each piece has its own `state_dict`, and a checkpoint is their union."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from treadle.core.batch import to_device
from treadle.core.digests import digest
from treadle.core.errors import ResumeError
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import sharded_parts
from treadle.runs.columns import is_result
from treadle.runs.experiment import Change, flattened
from treadle.runs.history import History
from treadle.runs.portable import portable
from treadle.training.checkpointing.frozen import FrozenWeights
from treadle.training.config import FitConfig
from treadle.training.evaluation.best import BestTracker
from treadle.training.position import Position, RunLength, RunSeeds
from treadle.training.state import TrainState
from treadle.training.step.logged import LoggedNumbers
from treadle.training.step.meter import Meter
from treadle.training.step.nonfinite import NonFiniteGuard

EPOCH_RESTARTS = "The position in the training data does not carry over, so the epoch restarts."


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class RunState:
    """A run at step 0, until a checkpoint is loaded into it. Hooks are given the pieces that they use, not this."""

    def __init__(
        self,
        state: TrainState,
        config: FitConfig,
        callbacks: Stateful,
        communicator: Communicator,
        seed: int,
        stage: int,
    ) -> None:
        self.state, self.config, self.callbacks, self.communicator = state, config, callbacks, communicator
        valid_seeds = {prefix: source.seed_or(seed) for prefix, source in config.valid.items()}
        self.seeds = communicator.broadcast(RunSeeds(seed, config.train.seed_or(seed), valid_seeds, stage))
        self.position = Position()
        self.length = RunLength(config.budget, self.position, config.train, state.accumulate * communicator.world_size)
        self.history = History()
        self.meter = Meter(communicator, next(phase.name for phase in state.phases if phase.every == 1))
        self.logged = LoggedNumbers()
        self.saves_shards = config.save_sharded and any(map(sharded_parts, state.modules.values()))
        self.best = None if config.best is None else BestTracker(config.best, config.monitor, self.saves_shards)
        self.frozen = FrozenWeights(state, communicator, leaves_out=not config.save_frozen)
        self.guard = NonFiniteGuard(state.modules.values(), state.forward_state)

    @property
    def stopped_early(self) -> bool:
        return self.best is not None and self.best.out_of_patience

    @property
    def is_over(self) -> bool:
        return self.config.budget.reached(self.position) or self.stopped_early

    @property
    def best_model(self) -> dict[str, Any] | None:
        """The best weights, with their step and score."""
        return None if self.best is None else self.best.best

    def best_file(self, *, verify: bool = False) -> dict[str, Any] | None:
        """What best.pt holds. Shards are in the checkpoints only. Weights that no save has seen need `verify`."""
        best = self.best_model
        return None if best is None or self.saves_shards else self.frozen.without(best, verify=verify)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.state.state_dict(),
            "position": self.position.state_dict(),
            "budget": self.config.budget.state_dict(),
            "seeds": self.seeds.state_dict(),
            "data": self.config.train.state_dict(),
            "encoding": self.config.train.encoding,
            "history": dict(self.history),
            "meter": self.meter.state_dict(),
            "logged": self.logged.state_dict(),
            "best": None if self.best is None else self.best.state_dict(),
            "callbacks": self.callbacks.state_dict(),
            "steps": self.communicator.all_gather_object(self.step_states()) if self.state.saved_steps else None,
            # What `load_weights` gives as the last weights, if they cannot be read from the rest.
            "eval_model": self.state.weights()["model"] if self.state.optimizer_modes else None,
        }

    def step_states(self) -> dict[str, Any]:
        """The state of this rank's step functions, by the names of their phases."""
        return {name: portable(holder.state_dict(), "step") for name, holder in self.state.saved_steps.items()}

    def own_step_states(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """The same from a checkpoint, which has those of all ranks."""
        of_ranks: list[dict[str, Any]] = checkpoint.get("steps") or [{}]
        if len(of_ranks) == self.communicator.world_size:
            return of_ranks[self.communicator.rank]
        if len(set(map(digest, of_ranks))) > 1:
            raise ResumeError(
                f"step has another state on each of the {len(of_ranks)} ranks that saved {self.config.run_dir}, "
                "so it does not carry over. Continue on as many ranks as before."
            )
        return of_ranks[0]

    def load_progress(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the pieces that Treadle made. One that is None in the checkpoint stays as it was built."""
        self.position.load_state_dict(checkpoint["position"])
        self.history.update(checkpoint["history"])
        self.meter.load_state_dict(checkpoint["meter"])
        self.logged.load_state_dict(checkpoint.get("logged", {}))
        if checkpoint["seeds"] is not None:
            self.seeds.load_state_dict(checkpoint["seeds"])
        if checkpoint["data"] is not None:
            self.config.train.load_state_dict(checkpoint["data"])
        if self.best is not None and checkpoint["best"] is not None:
            self.best.load_state_dict(checkpoint["best"])

    def load_users_objects(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the rest: the model, the optimizers, the schedulers and the callbacks."""
        step_states = self.own_step_states(checkpoint)
        self.state.load_state_dict(checkpoint)
        for name in step_states.keys() & self.state.saved_steps.keys():
            self.state.saved_steps[name].load_state_dict(to_device(step_states[name], self.state.device))
        self.callbacks.load_state_dict(checkpoint["callbacks"])
        self.frozen.update(self.best_model)


def summary_of(run: RunState) -> dict[str, Any]:
    """The entries of run.json that change as the run goes on."""
    best = run.best_model
    last = {name: column[-1] for name, column in run.history.items() if is_result(name)}
    return {
        "last": {name: value for name, value in last.items() if value is not None and math.isfinite(value)},
        "step": run.position.step,
        "saved_step": run.position.step,
        "epoch": run.position.epoch,
        "skipped": run.position.skipped,
        "micro_batch": run.state.micro_batch.size,
        "best": best and {key: best.get(key) for key in ("monitor", "mode", "score", "epoch", "step")},
        "analysis": best and best.get("analysis"),
    }


def resume_line(
    run: RunState, changes: list[Change], saved_batch: int, saved_on: Mapping[str, Any], now_on: Mapping[str, Any]
) -> str:
    """The line that a resume prints. `saved_on` and `now_on` are the environments: versions, device and threads."""
    path, position = run.config.run_dir, run.position
    place = f"step {position.step}, after {position.epoch} {'epoch' if position.epoch == 1 else 'epochs'}"
    if run.stopped_early:
        return f"{path} stopped early at {place}: nothing to train. For a new run, use another directory."
    if run.is_over:
        return f"{path} finished at {place}: nothing to train. Ask for more, or use another directory."
    line = f"Resuming {path} from {place}."
    if changes:
        line += f" Accepted changes: {', '.join(change.name for change in changes)}."
    if saved_batch and not position.batch:
        line += f" {EPOCH_RESTARTS}"
    if position.batch and (remedy := run.config.train.replay_remedy) is not None:
        line += f" The epoch is replayed up to batch {position.batch:,}. To avoid that, {remedy}."
    old, new = flattened(saved_on), flattened(now_on)
    differing = [name for name in new if name in old and old[name] != new[name]]
    if differing:
        line += " Rounding may differ: " + ", ".join(f"{k.rpartition('.')[2]} was {old[k]}" for k in differing) + "."
    return line
