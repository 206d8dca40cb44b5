"""Which device a model is on, and which it should be on."""

import itertools
import os

import torch
from torch import nn

from treadle.core.errors import ConfigError
from treadle.core.ranks import ranks

CPU = torch.device("cpu")


def device_of(model: nn.Module) -> torch.device:
    """The device of the model's first tensor, which is where its inputs go."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return CPU if first is None else first.device


def choose_device(wanted: str | torch.device, model: nn.Module) -> torch.device:
    """Resolve a `device` argument. "auto" keeps a model that is off the CPU, or picks the best there is."""
    if wanted == "auto":
        if (own := device_of(model)) != CPU:
            # A plain model.cuda() puts every rank's model on the first.
            is_crowded = own.index == 0 < int(os.environ.get("LOCAL_RANK", "0")) < torch.accelerator.device_count()
            return _made_current(_of_this_rank(torch.device(own.type)) if ranks() > 1 and is_crowded else own)
        best = torch.accelerator.current_accelerator(check_available=True)
        wanted = CPU if best is None or (best.type == "mps" and ranks() > 1) else best.type
    try:
        return _made_current(torch.empty(0, device=_of_this_rank(torch.device(wanted))).device)  # proves that it exists
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ConfigError(
            f"device={wanted!r} cannot be used here: {str(error).splitlines()[0][:200]}\n"
            'Use device="auto" for the best device that there is, or device="cpu".'
        ) from None


def _of_this_rank(device: torch.device) -> torch.device:
    if ranks() == 1 or device.index is not None or device.type in ("cpu", "meta") or "LOCAL_RANK" not in os.environ:
        return device
    index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if index >= count > 0:
        raise ConfigError(f'this machine has {count} accelerators for more ranks. Start fewer, or use device="cpu".')
    return torch.device(device.type, index)


def _made_current(device: torch.device) -> torch.device:
    """Collectives run on the current device."""
    if ranks() > 1 and device.type not in ("cpu", "meta"):
        torch.accelerator.set_device_index(device)
    return device
