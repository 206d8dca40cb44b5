"""A run's weights, loaded into a model or written as safetensors."""

import numbers
import os
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from treadle.core.errors import CheckpointError, ConfigError, missing_extra, warn
from treadle.core.modules import bare_name, bare_state, in_training_mode
from treadle.core.tensors import tied_key
from treadle.core.torch_compat import buffer_places
from treadle.runs.checkpoint import DamagedFile, read_checkpoint
from treadle.runs.directory import FINAL
from treadle.runs.files import replacing
from treadle.runs.location import RunLocation, location_of
from treadle.training.step.weights import load_bare_state, match_pruning

M = TypeVar("M", bound=nn.Module)
Which = Literal["best", "last"] | int | None


def load_weights(model: M, run_dir: str | os.PathLike[str], which: Which = None) -> M:
    """Load a run's "best" or "last" weights, or those of a step that has a checkpoint, into `model`. Returns it.

    The default is what a callback set in `on_end`, if one did; else the best, if there is one; else the last.
    """
    location = location_of(run_dir)
    weights, _ = _read_weights(location, which)
    match_pruning(model, weights)
    if problems := _mismatches(model, weights):
        raise CheckpointError(
            f"{location} is a run of another model: {'; '.join(problems[:3])}. Build it as that run did."
        )
    with in_training_mode(model):
        load_bare_state(model, weights)
    return model


def export(run_dir: str | os.PathLike[str], path: str | os.PathLike[str] | None = None, which: Which = None) -> Path:
    """Write a run's weights as safetensors, by default to `model.safetensors` in its directory. Returns the path."""
    try:
        from safetensors.torch import save
    except ImportError:
        raise missing_extra("safetensors", "export") from None
    weights, metadata = _read_weights(location_of(run_dir), which)
    target = Path(run_dir, "model.safetensors").expanduser() if path is None else Path(path).expanduser()
    if target.suffix != ".safetensors":
        raise ConfigError(f"{target} must end in .safetensors.")
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f'safetensors holds only tensors, and "{others[0]}" is none. Use treadle.load_weights.')
    # safetensors refuses shared memory. A copy under each of a tied weight's names also lets the file load strictly.
    for name, weight in weights.items():
        weights[name] = weight.to_dense().contiguous().clone()
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        file.write(save(weights, {"format": "pt", **metadata}))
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


def _read_weights(location: RunLocation, which: Which) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a run's weights, averaged if it used `ema`, and metadata that says which they are."""
    is_step = isinstance(which, numbers.Integral) and not isinstance(which, bool)
    if not is_step and which not in (None, "best", "last"):
        raise ConfigError(f"which must be one of None, 'best', 'last', or the number of a step, but is {which!r}.")
    directory = location.to_read()
    if which is not None and is_step:
        return _weights_in(directory.checkpoint(int(which))), {"weights": "step", "step": str(which)}
    if which is None and (path := directory.file(FINAL)):
        final = read_checkpoint(path)
        return final["model"], {"weights": "final", "step": str(final["step"])}
    if which != "last" and (path := directory.file("best.pt")):
        try:
            best = read_checkpoint(path)
            return best["model"], {"weights": "best", "step": str(best["step"])}
        except DamagedFile as error:
            warn("damaged-checkpoint", f"{error}. Taking the best weights from the newest checkpoint.")
    if (state := directory.latest()) is None:
        raise CheckpointError(f"{location} has no checkpoint yet.")
    if which != "last" and (kept := (state["best"] or {}).get("best")) is not None:  # best.pt is lost
        return kept["model"], {"weights": "best", "step": str(kept["step"])}
    if which == "best":
        raise ConfigError(f'{location} has no best model, as it has not been validated. Ask for "last".')
    return _weights_in(state), {"weights": "last", "step": str(state["position"]["step"])}


def _weights_in(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights that validation would have scored when this checkpoint was saved."""
    weights: dict[str, Any] = state.get("eval_model") or state["model"]
    averages = {tied_key(weights[name]): each for name, each in (state["ema"] or {}).items()}  # one name for each tie
    for name, value in weights.items():
        if isinstance(value, Tensor) and tied_key(value) in averages:
            weights[name] = averages[tied_key(value)].to(value.dtype)
    return weights
