"""Running out of memory: recognising it, and the batch size and `accumulate` that take less."""

import math

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it. The allocators of the CPU and of MPS only say so."""
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def divided(examples: int, most: int) -> tuple[int, int]:
    """A batch size up to `most`, and an `accumulate`, that make a step of `examples` or as near as there is."""
    fewest = math.ceil(examples / most)
    accumulate = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    return min(round(examples / accumulate), most), accumulate


def advise_on_memory(error: Exception, examples: int | None = None, accumulate: int = 1) -> None:
    """Add the remedy to an error that is for lack of memory, in a step on batches of `examples` or in validation."""
    if not is_out_of_memory(error):
        return
    if examples is None:
        advice = "Validation ran out of memory. Lower its batch size, which does not change the scores."
    elif examples > 1:
        size, count = divided(examples * accumulate, examples // 2)
        advice = (
            f"A batch of {examples} examples does not fit in memory. batch_size={size} with accumulate={count} keeps "
            f"a step at {size * count} examples. `treadle find-batch-size` finds the largest that fits."
        )
    else:
        advice = 'One example does not fit in memory. Try precision="bf16", smaller inputs, or torch.utils.checkpoint.'
    error.args = (f"{error}\n{advice}",)  # its class stays, for programs that catch it
