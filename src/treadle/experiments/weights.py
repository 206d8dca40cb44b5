"""A run's weights, loaded into a model or written as safetensors."""

import os
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from treadle.core.errors import CheckpointError, ConfigError, missing_extra, one_of, warn
from treadle.core.modules import bare_state
from treadle.runs.checkpoint import DamagedFile, read_checkpoint
from treadle.runs.directory import RunDirectory
from treadle.runs.files import replacing
from treadle.runs.stored import read_run
from treadle.training.state import load_bare_state

M = TypeVar("M", bound=nn.Module)
Which = Literal["best", "last"] | None


def load_weights(model: M, run_dir: str | os.PathLike[str], which: Which = None) -> M:
    """Give `model` a run's "best" or "last" weights, and return it. By default the best, if the run has any."""
    weights, live = _weights_of(Path(run_dir).expanduser(), which)[0], bare_state(model)
    shapes = [
        {k: getattr(v, "shape", None) for k, v in each.items() if not nn.parameter.is_lazy(v)}
        for each in (weights, live)
    ]
    problems = [f'it has no "{name}"' for name in live if name not in weights]
    problems += [
        f'its "{k}" is {list(shapes[0][k] or ())}, not {list(v or ())}'
        for k, v in shapes[1].items()
        if shapes[0].get(k, v) != v
    ]
    unset = {f"{path}.{name}".lstrip(".") for path, part in model.named_modules() for name in part._buffers}
    problems += [f'this model has no "{name}"' for name in weights if name not in live and name not in unset]
    if problems:
        raise CheckpointError(
            f"{run_dir} is a run of another model: {'; '.join(problems[:3])}. Build it as that run did."
        )
    load_bare_state(model, weights)
    return model


def export(run_dir: str | os.PathLike[str], path: str | os.PathLike[str] | None = None, which: Which = None) -> Path:
    """Write a run's weights as safetensors, by default to `model.safetensors` in its directory. Returns the path."""
    try:
        from safetensors.torch import save
    except ImportError:
        raise missing_extra("safetensors", "export") from None
    weights, about = _weights_of(Path(run_dir).expanduser(), which)
    target = Path(run_dir, "model.safetensors").expanduser() if path is None else Path(path).expanduser()
    if target.suffix != ".safetensors":
        raise ConfigError(f"{target} must end in .safetensors.")
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f'safetensors holds only tensors, and "{others[0]}" is none. Use treadle.load_weights.')
    # The format has no ties. Under each of its names, a tied weight loads strictly into any copy of the model.
    seen, tensors = set[int](), {}
    for name, weight in weights.items():
        dense = weight.to_dense().contiguous()
        tensors[name] = dense.clone() if dense.untyped_storage().data_ptr() in seen else dense
        seen.add(dense.untyped_storage().data_ptr())
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        file.write(save(tensors, {"format": "pt", **about}))
    return target


def _weights_of(path: Path, which: Which) -> tuple[dict[str, Any], dict[str, str]]:
    """With `ema`, the average."""
    one_of("which", which, (None, "best", "last"))
    directory = RunDirectory(path, keep=0)
    if not (directory.newest() or (path / "best.pt").is_file() or read_run(path)):
        raise ConfigError(f"{path} is not a run's directory. Give the run_dir of a fit.")
    if which != "last" and (path / "best.pt").is_file():
        try:
            best = read_checkpoint(path / "best.pt")
            return best["model"], {"weights": "best", "step": str(best["step"])}
        except DamagedFile as error:
            warn("damaged-checkpoint", f"{error}. Taking the best weights from the newest checkpoint.")
    if (state := directory.latest()) is None:
        raise CheckpointError(f"{path} has no checkpoint yet.")
    if which != "last" and (kept := (state["best"] or {}).get("best")) is not None:  # best.pt is lost
        return kept["model"], {"weights": "best", "step": str(kept["step"])}
    if which == "best":
        raise ConfigError(f'{path} has no best model, as it has not been validated. Ask for "last".')
    weights = state["model"]
    averages = {_place(weights[name]): each for name, each in (state["ema"] or {}).items()}  # tied names share one
    for name, value in weights.items():
        if isinstance(value, Tensor) and _place(value) in averages:
            weights[name] = averages[_place(value)].to(value.dtype)
    return weights, {"weights": "last", "step": str(state["position"]["step"])}


def _place(tensor: Tensor) -> object:
    return id(tensor) if tensor.is_sparse else (tensor.data_ptr(), tensor.shape)
