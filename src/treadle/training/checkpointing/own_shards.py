"""Reading a rank's own shards from a checkpoint, which any number of ranks may have written."""

from typing import Any

from treadle.core.modules import bare_state
from treadle.distributed.sharding import is_sharded, sharded_like
from treadle.runs.shards.reading import read_tensors
from treadle.training.state import TrainState
from treadle.training.step.weights import copy_to_cpu


def read_own_shards(checkpoint: dict[str, Any], state: TrainState, *, best_is_whole: bool) -> None:
    """Read a checkpoint's stored tensors. Of weights, averages and optimizer state, a rank reads only its shards."""
    if checkpoint["format"] < 3 and best_is_whole:
        return
    best = (checkpoint["best"] or {}).get("best") or {}
    for root, module in state.modules.items():
        live, of_best = bare_state(module), best.get(root, {})
        read_tensors(checkpoint.get(root, {}), live)
        read_tensors(of_best, {} if best_is_whole else live)
        if not best_is_whole:  # it may have been saved whole
            whole = [name for name, value in of_best.items() if not is_sharded(value)]
            of_best.update(copy_to_cpu({name: sharded_like(live.get(name), of_best[name]) for name in whole}))
    parameters = state.parameters()
    read_tensors(checkpoint["ema"] or {}, parameters)
    for phase in checkpoint["updates"]:
        optimizer = phase["optimizer"]
        numbers = [number for group in optimizer.get("param_groups", ()) for number in group["params"]]
        names = [name for group in phase["groups"] for name in group]
        like = {number: parameters.get(name) for number, name in zip(numbers, names, strict=False)}
        read_tensors(optimizer.get("state", {}), like)
    checkpoint["eval_model"] = None  # only `load_weights` needs it
    read_tensors(checkpoint, {})
