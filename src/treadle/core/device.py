"""Which device a model is on, and which it should be on."""

import itertools
import os

import torch
from torch import nn

from treadle.core.errors import ConfigError

CPU = torch.device("cpu")


def device_of(model: nn.Module) -> torch.device:
    """The device of the model's first tensor, which is where its inputs go."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return CPU if first is None else first.device


def choose_device(wanted: str | torch.device, model: nn.Module) -> torch.device:
    """Resolve a `device` argument. "auto" keeps a model that is off the CPU, or picks the best there is."""
    if wanted == "auto":
        if device_of(model) != CPU:
            return device_of(model)
        wanted = torch.accelerator.current_accelerator(check_available=True) or CPU
    try:
        return torch.empty(0, device=wanted).device  # proves that it exists, and fills in its index
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ConfigError(
            f"device={wanted!r} cannot be used here: {str(error).splitlines()[0][:200]}\n"
            'Use device="auto" for the best device that there is, or device="cpu".'
        ) from None


def world_size() -> int:
    """The number of ranks that this process is one of."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1")) if torch.distributed.is_torchelastic_launched() else 1
