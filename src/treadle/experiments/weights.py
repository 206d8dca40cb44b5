"""A run's weights, loaded into a model or written as safetensors."""

import json
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor, nn

from treadle.core.errors import CheckpointError, ConfigError, missing_extra, note, warn
from treadle.core.modules import bare_name, bare_state, in_training_mode
from treadle.core.torch_compat import buffer_places
from treadle.distributed.sharding import tied_key_of
from treadle.runs.checkpoint import DamagedFile, read_checkpoint
from treadle.runs.directory import FINAL
from treadle.runs.files import replacing
from treadle.runs.location import RunLocation, local_path, location_of
from treadle.runs.shards.reading import read_tensors
from treadle.training.checkpointing.frozen import frozen_mismatch, note_loaded
from treadle.training.step.weights import load_bare_state, match_pruning

M = TypeVar("M", bound=nn.Module)
Which = Literal["best", "last"] | int | None


class _Weights(NamedTuple):
    tensors: dict[str, Any]
    left_out: dict[str, str]  # the digests of the frozen ones that the run did not save
    kind: str
    step: int


def load_weights(model: M, run_dir: str | os.PathLike[str], which: Which = None) -> M:
    """Load a run's "best" or "last" weights, or those of a step that has a checkpoint, into `model`. Returns it.

    The default is what a callback set in `on_end`, if one did; else the best, if there is one; else the last.
    """
    location = location_of(run_dir)
    with in_training_mode(model):
        live = bare_state(model)
        weights, left_out, _, _ = _read_weights(location, which, live)
        weights.update({name: live[name] for name in left_out if name in live})
        match_pruning(model, weights)
        if problems := _mismatches(model, weights):
            raise CheckpointError(
                f"{location} is a run of another model: {'; '.join(problems[:3])}. Build it as that run did."
            )
        if problem := frozen_mismatch(live, left_out):
            raise CheckpointError(f"{location} {problem}")
        load_bare_state(model, weights)
    note_loaded(model, location.path)
    return model


def export(run_dir: str | os.PathLike[str], path: str | os.PathLike[str] | None = None, which: Which = None) -> Path:
    """Write a run's weights as safetensors, by default to `model.safetensors` in its directory. Returns the path."""
    try:
        from safetensors.torch import save
    except ImportError:
        raise missing_extra("safetensors", "export") from None
    location = location_of(run_dir)
    target = location.output("model.safetensors") if path is None else local_path(path, "the exported file")
    weights, left_out, kind, step = _read_weights(location, which, live={})
    if target.suffix != ".safetensors":
        raise ConfigError(f"{target} must end in .safetensors.")
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f'safetensors holds only tensors, and "{others[0]}" is none. Use treadle.load_weights.')
    # safetensors refuses shared memory. A copy under each of a tied weight's names also lets the file load strictly.
    for name, weight in weights.items():
        weights[name] = weight.to_dense().contiguous().clone()
    target.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", "weights": kind, "step": str(step)}
    with replacing(target) as file:
        file.write(save(weights, metadata | ({"left_out": json.dumps(left_out)} if left_out else {})))
    if left_out:
        note(
            f"{target} lacks the {len(left_out)} frozen tensors that save_frozen=False left out of the run. Build the "
            "model as the run did, and load the file with strict=False."
        )
    return target


def _mismatches(model: nn.Module, weights: dict[str, Any]) -> list[str]:
    """Returns the reasons why `weights` would not load into `model`."""
    live = bare_state(model)
    problems = [f'it has no "{name}"' for name in live if name not in weights]
    resizable = {
        bare_name(model, name) for name, b in model.named_buffers() if nn.parameter.is_lazy(b) or b.numel() <= 1
    }
    for name, value in live.items():
        # A module may resize a buffer that is yet to be filled on loading, as quantization observers do.
        if name not in weights or nn.parameter.is_lazy(value) or name in resizable:
            continue
        saved = list(getattr(weights[name], "shape", ()))
        wanted = list(getattr(value, "shape", ()))
        if saved != wanted:
            problems.append(f'its "{name}" is {saved}, not {wanted}')
    # A buffer that is still None is missing from the state_dict, but can be loaded.
    buffers = buffer_places(model)
    return problems + [f'this model has no "{name}"' for name in weights if name not in live and name not in buffers]


def _read_weights(location: RunLocation, which: Which, live: Mapping[str, Any]) -> _Weights:
    """Returns a run's weights, averaged if it used `ema`. Stored shards are read as `live` is sharded, or whole."""
    is_step = isinstance(which, numbers.Integral) and not isinstance(which, bool)
    if not is_step and which not in (None, "best", "last"):
        raise ConfigError(f"which must be one of None, 'best', 'last', or the number of a step, but is {which!r}.")
    directory = location.to_read()
    if which is not None and is_step:
        return _weights_in(directory.checkpoint(int(which)), "step", live)
    if which is None and (path := directory.file(FINAL)):
        final = read_checkpoint(path)
        return _Weights(final["model"], _left_out_of(final), "final", final["step"])
    if which != "last" and (path := directory.file("best.pt")):
        try:
            best = read_checkpoint(path)
            return _Weights(best["model"], _left_out_of(best), "best", best["step"])
        except DamagedFile as error:
            warn("damaged-checkpoint", f"{error}. Taking the best weights from the newest checkpoint.")
    if (state := directory.latest()) is None:
        raise CheckpointError(f"{location} has no checkpoint yet.")
    if which != "last" and (kept := (state["best"] or {}).get("best")) is not None:  # best.pt is lost, or sharded
        read_tensors(kept["model"], live)
        return _Weights(kept["model"], _left_out_of(state), "best", kept["step"])
    if which == "best":
        raise ConfigError(f'{location} has no best model, as it has not been validated. Ask for "last".')
    return _weights_in(state, "last", live)


def _weights_in(state: dict[str, Any], kind: str, live: Mapping[str, Any]) -> _Weights:
    """Returns the weights that validation would have scored when this checkpoint was saved."""
    weights, ema = state.get("eval_model") or state["model"], state["ema"] or {}
    read_tensors(weights, live)
    read_tensors(ema, live)
    averages = {tied_key_of(weights[name]): each for name, each in ema.items()}  # one name for each tie
    for name, value in weights.items():
        if isinstance(value, Tensor) and tied_key_of(value) in averages:
            weights[name] = averages[tied_key_of(value)].to(value.dtype)
    return _Weights(weights, _left_out_of(state), kind, state["position"]["step"])


def _left_out_of(file: Mapping[str, Any]) -> dict[str, str]:
    return dict(file.get("left_out", {}).get("model", {}))
