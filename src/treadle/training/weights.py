"""Copying and loading a model's weights."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from treadle.core.device import device_of
from treadle.core.errors import CheckpointError
from treadle.core.modules import bare_name
from treadle.distributed.sharding import sharded_like


def load_bare_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load, strictly, what `bare_state` gave, however either model was wrapped."""
    for path, part in model.named_modules():  # a buffer that starts as None may have been filled since
        for name in [name for name, buffer in part._buffers.items() if buffer is None]:
            if (saved := state.get(bare_name(model, f"{path}.{name}".lstrip(".")))) is not None:
                setattr(part, name, saved.to(device_of(model), copy=True))
    live = model.state_dict()
    names = {bare_name(model, name): name for name in live}
    renamed: Any = OrderedDict((names.get(name, name), value) for name, value in state.items())
    renamed |= {name: sharded_like(live.get(name), value) for name, value in renamed.items()}
    renamed._metadata = getattr(live, "_metadata", {})
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise CheckpointError(
            f"the saved weights do not fit the model, whose tensors change as it trains: {error}\n"
            "Give them their final shapes before fit, or keep them with get_extra_state and set_extra_state."
        ) from error
