"""Whether a saved position in the training data still holds after a change, and the state that continues from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from treadle.data.datasets.stream import is_stream
from treadle.data.loader import Loader
from treadle.data.protocol import has_state, is_mix
from treadle.data.readers.changed_shards import new_indices, shard_names, with_new_shards
from treadle.data.readers.iterable import with_earlier_size
from treadle.data.readers.order import samplers_of
from treadle.data.readers.stream import StreamPosition
from treadle.data.sources.clone import arguments_of, can_clone, is_map_style
from treadle.data.sources.source import OF_RANKS, PER_RANK
from treadle.distributed.communicator import Communicator

State = dict[str, Any]

_OF_BATCHES = {"batch_size", "drop_last"}
_SHARDS = {"shards", "shards.listed"}
_OF_STREAM = _SHARDS | {"order"}
_OF_MIX = {"weights", "sources", "length", "seed"}  # its reader carries each source over a change to these


@dataclass(frozen=True)
class SavedPlace:
    """Where a checkpoint is in the training data."""

    seed: int
    epoch: int
    batch: int


def carried_over(data: Any, state: State, place: SavedPlace, was: Mapping[str, Any]) -> State | None:
    """The state with which `data` goes on at the same example, or None if the epoch has to restart.

    `was` has the old value of each entry of the source's `describe()` that has changed. It has "seed" if the seed of
    the order has.
    """
    changed = set(was)
    harmless = {name for name in changed if _leaves_order(name, data)}
    if harmless - {"drop_last"}:  # the same examples may look different now
        state = _without_last_batch(state)
    changed -= harmless
    if changed & _OF_STREAM and _reads_stream(data):
        moved = _among_new_shards(data.dataset, state, place, shards_changed=bool(changed & _SHARDS))
        if moved is None:
            return None
        state = moved
        changed -= _OF_STREAM
    if changed == {"batch_size"} and was["batch_size"] is not None and _can_be_resized(data):
        return _with_earlier_size(state, place.batch, was["batch_size"])
    return None if changed else state


def carried_over_on_ranks(
    data: Any, state: State, place: SavedPlace, was: Mapping[str, Any], communicator: Communicator
) -> State | None:
    """The same, also for a state in which each rank has data of its own. All ranks must call this."""
    if PER_RANK not in state:
        return carried_over(data, state, place, was)
    if len(state[PER_RANK]) != communicator.world_size:
        return state if set(was) <= _OF_BATCHES else None  # loading it is refused
    was = {name.partition(OF_RANKS)[0]: old for name, old in was.items()}
    local = state[PER_RANK][communicator.rank]
    carried = None
    is_sure_to_hold = set(was) <= _OF_BATCHES or _reads_mix(data)
    if is_sure_to_hold or (set(was) <= _OF_BATCHES | _OF_STREAM and _keeps_its_shards(data, local["state"])):
        carried = carried_over(data, local["state"], SavedPlace(place.seed, place.epoch, local["taken"]), was)
    has_ended = local["ended"] and set(was) <= _OF_BATCHES  # a new shard may give it more to read
    ranks = communicator.all_gather_object(local | {"state": carried, "ended": has_ended})
    return None if any(each["state"] is None for each in ranks) else {PER_RANK: ranks}


def _keeps_its_shards(data: Any, state: State) -> bool:
    """Whether a Stream has all the shards that it had. One that a rank gives up may come again from another."""
    if not (_reads_stream(data) and "stream" in state):
        return False
    moved = new_indices(state["stream"]["shards"], shard_names(data.dataset.shards))
    return moved is not None and None not in moved


def _leaves_order(name: str, data: Any) -> bool:
    """Whether a change to this entry of the description leaves every example in its place."""
    if _reads_mix(data) and name.partition(".")[0] in _OF_MIX:
        return True
    if name == "seed":
        return _is_unshuffled(data)
    if name.partition(".")[0] == "values":  # such as corrected labels
        return is_map_style(data) or isinstance(data, list | tuple)
    return name == "drop_last"


def _reads_stream(data: Any) -> bool:
    return isinstance(data, Loader) and is_stream(data.dataset)


def _reads_mix(data: Any) -> bool:
    return isinstance(data, Loader) and is_mix(data.dataset) and not samplers_of(data)


def _is_unshuffled(data: Any) -> bool:
    if _reads_stream(data):
        return not data.dataset.shuffle
    if not is_map_style(data):
        return isinstance(data, list | tuple)
    in_order = (BatchSampler, SequentialSampler, range, list)
    return not arguments_of(data)["shuffle"] and all(type(sampler) in in_order for sampler in samplers_of(data))


def _can_be_resized(data: Any) -> bool:
    """Whether `data` cuts a sequence of examples into batches, and that sequence does not depend on their size."""
    if not can_clone(data):
        return False
    if data.batch_sampler is None:
        is_plainly_batched = data.batch_size is not None
    else:
        is_plainly_batched = type(data.batch_sampler) is BatchSampler
    if isinstance(data, DataLoader):
        has_several_iterators = not is_map_style(data) and data.num_workers > 1
        if has_several_iterators or has_state(data) or not data.in_order:
            return False
    # A sampler that is told the batch size, as one that groups by length is, orders the examples by it.
    is_told_size = any(hasattr(each, "batch_size") for each in samplers_of(data) if type(each) is not BatchSampler)
    return is_plainly_batched and not is_told_size


def _with_earlier_size(state: State, batch: int, size: int) -> State:
    if not batch:
        return state
    state = _without_last_batch(state, beyond=batch)
    state["sizes"] = [*state.get("sizes", ()), (batch, size)]
    if "readers" in state.get("own", ()):
        state["own"] = with_earlier_size(state["own"], batch, size)
    return state


def _without_last_batch(state: State, beyond: int = 0) -> State:
    """A copy of `state` without the batch that a replay would compare, if its number is `beyond` or more."""
    state = dict(state)
    if "last_batch" in state and state["last_batch"]["number"] >= beyond:
        del state["last_batch"]
    if isinstance(state.get("own"), dict) and "readers" in state["own"]:
        state["own"] = _without_last_batch(state["own"], beyond)
    return state


def _among_new_shards(stream: Any, state: State, place: SavedPlace, *, shards_changed: bool) -> State | None:
    """A Stream's position for other shards, or for another `buffer`, `lanes` or `endless`."""
    saved = state.get("stream")
    if saved is None or saved["shuffle"] != stream.shuffle or not place.batch:
        return None
    unmoved: list[int | None] = list(range(len(stream.shards)))
    moved = new_indices(saved["shards"], shard_names(stream.shards)) if shards_changed else unmoved
    if moved is None:
        return None
    position = with_new_shards(StreamPosition.loaded(state["own"]), moved, stream, place.seed, place.epoch)
    return state | {"own": position.state_dict()}
