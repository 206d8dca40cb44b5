"""What a resume with changes does to the run's position in its training data."""

from collections.abc import Mapping
from typing import Any

from treadle.data.sources.carry_over import SavedPlace, carried_over_on_ranks
from treadle.runs.experiment import Change
from treadle.training.checkpointing.run_state import RunState
from treadle.training.position import RunSeeds


def data_after_changes(run: RunState, checkpoint: Mapping[str, Any], changes: list[Change]) -> dict[str, Any]:
    """The entries of the checkpoint to replace for these changes. If the position does not hold, the epoch restarts."""
    was = {change.name.removeprefix("train."): change.old for change in changes if change.name.startswith("train.")}
    old_seed = RunSeeds(**checkpoint["seeds"]).of_training_data
    replaced: dict[str, Any] = {}
    if any(change.name in ("seed", "train.seed") for change in changes):
        replaced["seeds"] = None
        was["seed"] = old_seed
        if run.seeds.of_training_data == old_seed:  # the Loader has a seed of its own
            del was["seed"]
    if not was:
        return replaced
    position = checkpoint["position"]
    place = SavedPlace(old_seed, position["epoch"], position["batch"])
    replaced["data"] = carried_over_on_ranks(run.config.train.data, checkpoint["data"], place, was, run.communicator)
    if replaced["data"] is None:
        replaced["position"] = position | {"batch": 0}
    return replaced
