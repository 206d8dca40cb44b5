"""Copying and loading a model's weights."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from treadle.core import torch_compat
from treadle.core.device import device_of
from treadle.core.errors import CheckpointError
from treadle.core.modules import bare_name, bare_state
from treadle.distributed.sharding import sharded_like, tied_key_of


def copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's `state_dict` on the CPU, with tied weights still tied, and sharded ones sharded."""
    copied = copy.copy(state)
    copies: dict[object, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            key = tied_key_of(value)
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            copied[name] = copies[key]
        else:
            copied[name] = copy.deepcopy(value)
    return copied


def load_bare_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load what `bare_state` gave, strictly, whether or not either model is compiled, wrapped in DDP or sharded."""
    for path, (part, name) in torch_compat.buffer_places(model).items():
        # A buffer that starts as None may have been filled since.
        if torch_compat.buffers_of(part)[name] is None and (saved := state.get(bare_name(model, path))) is not None:
            setattr(part, name, saved.to(device_of(model), copy=True))
    live = model.state_dict()
    names = {bare_name(model, name): name for name in live}
    renamed: Any = OrderedDict((names.get(name, name), value) for name, value in state.items())
    renamed |= {name: sharded_like(live.get(name), value) for name, value in renamed.items()}
    torch_compat.set_module_versions(renamed, torch_compat.module_versions(live) or {})
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise CheckpointError(
            f"the saved weights do not fit the model, whose tensors change as it trains: {error}\n"
            "Give them their final names and shapes before fit, or keep them with get_extra_state and set_extra_state."
        ) from error


def match_pruning(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Prune the same tensors of `model` as were pruned in `state`, and no others, so that it will load.

    `torch.nn.utils.prune` replaces a parameter "weight" by the same one as "weight_orig", and a buffer "weight_mask".
    """
    from torch.nn.utils import prune

    for path, module in model.named_modules():
        prefix = f"{bare_name(model, path)}.".lstrip(".")
        for name in [name for name, _ in module.named_parameters(recurse=False)]:
            plain = name.removesuffix("_orig")
            was_pruned = f"{prefix}{plain}_orig" in state and f"{prefix}{plain}_mask" in state
            if was_pruned and name == plain:
                prune.identity(module, name)
            elif prefix + plain in state and name != plain and hasattr(module, f"{plain}_mask"):
                prune.remove(module, plain)


def has_same_tensors(model: nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether `state` has the names and the shapes that the model has now."""
    live = bare_state(model)
    parameters = [bare_name(model, name) for name, _ in model.named_parameters()]
    # A module may resize its buffers on loading, as quantization observers do.
    return live.keys() == state.keys() and all(
        live[name].shape == state[name].shape for name in parameters if name in live
    )
