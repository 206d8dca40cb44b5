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
from treadle.core.modules import bare_name
from treadle.core.tensors import tied_key
from treadle.distributed.sharding import sharded_like


def copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's `state_dict` on the CPU, with tied weights still tied."""
    copied = copy.copy(state)
    copies: dict[object, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            key = tied_key(value)
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            copied[name] = copies[key]
        else:
            copied[name] = copy.deepcopy(value)
    return copied


def load_bare_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load what `bare_state` gave, strictly, whether or not either model is compiled, wrapped in DDP or sharded."""
    for path, part in model.named_modules():  # a buffer that starts as None may have been filled since
        for name in [name for name, buffer in torch_compat.buffers_of(part).items() if buffer is None]:
            if (saved := state.get(bare_name(model, f"{path}.{name}".lstrip(".")))) is not None:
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
            "Give them their final shapes before fit, or keep them with get_extra_state and set_extra_state."
        ) from error
