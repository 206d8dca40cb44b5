"""Explaining a device-side assert, which CUDA reports late, and from whichever call comes next."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from treadle.training.step.memory import add_advice

_SIGN = "device-side assert"


@contextlib.contextmanager
def device_asserts_explained(device: torch.device, step: Callable[[], int]) -> Iterator[None]:
    """Put this round the clean-ups too: after an assert, each that uses the device raises an error of its own.

    `step` gives the number of the step that is under way.
    """
    try:
        yield
    except Exception as error:
        if _SIGN in str(error) or _has_asserted(device):
            add_advice(
                error,
                f"A kernel failed an assert at or shortly before step {step()}. The likely cause is an index out of "
                "range: a label that is negative or not below the model's number of outputs, or a token beyond an "
                'embedding. To see the line, run `treadle check` or fit with device="cpu". The last checkpoint, if '
                "any, is from before the fault. This process cannot use the GPU again, so start a new one.",
            )
        raise


def _has_asserted(device: torch.device) -> bool:
    """cuBLAS and cuDNN report an earlier assert as a failure of their own."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return _SIGN in str(error)
    return False
