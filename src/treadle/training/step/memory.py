"""Running out of memory: recognising it, and the settings that take less."""

import math
from collections.abc import Callable

import torch

from treadle.data.sources.windows import Window
from treadle.training.step.result import Step, StepResult

ONE_IS_TOO_MANY = 'One example does not fit in memory. Try precision="bf16", smaller inputs, or torch.utils.checkpoint.'


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA raises a class of its own. On a CPU, on MPS and in cuBLAS or cuDNN, only the message tells."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def split_step(examples: int, most: int) -> tuple[int, int]:
    """A batch size up to `most`, and an `accumulate`, that make a step of `examples` or as near as there is."""
    fewest = math.ceil(examples / most)
    accumulate = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    return min(round(examples / accumulate), most), accumulate


def with_memory_advice(step: Step, accumulate: int, advise: Callable[[int], str | None]) -> Step:
    """Wrap a step, so that running out of memory names settings that need less.

    `advise` is given the size of the batch, and may return advice to use in place of the usual.
    """

    def advised(window: Window) -> StepResult:
        try:
            return step(window)
        except Exception as error:
            if is_out_of_memory(error):
                examples = max(batch.examples for batch in window.batches)
                add_advice(error, advise(examples) or _advice(examples, accumulate))
            raise

    return advised


def add_advice(error: Exception, advice: str) -> None:
    """Extend an error's message. Its class stays, for programs that catch it."""
    error.args = (f"{error}\n{advice}",)


def _advice(examples: int, accumulate: int) -> str:
    if examples <= 1:
        return ONE_IS_TOO_MANY
    size, count = split_step(examples * accumulate, examples // 2)
    return (
        f'A batch of {examples} examples does not fit in memory. Give the Trainer micro_batch="auto", which splits '
        f"each batch as far as it must. Or batch_size={size} with accumulate={count} keeps a step at {size * count} "
        "examples. `treadle find-batch-size` finds the largest that fits."
    )
