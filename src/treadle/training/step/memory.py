"""Running out of memory: recognising it, and the batch size and `accumulate` that take less."""

import math

import torch

from treadle.data.sources.windows import Window
from treadle.training.step.result import Step, StepResult


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA raises a class of its own. On a CPU and on MPS, only the message tells."""
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def split_step(examples: int, most: int) -> tuple[int, int]:
    """A batch size up to `most`, and an `accumulate`, that make a step of `examples` or as near as there is."""
    fewest = math.ceil(examples / most)
    accumulate = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    return min(round(examples / accumulate), most), accumulate


def with_memory_advice(step: Step, accumulate: int) -> Step:
    """Wrap a step, so that running out of memory names a batch size and an `accumulate` that need less."""

    def advised(window: Window) -> StepResult:
        try:
            return step(window)
        except Exception as error:
            if is_out_of_memory(error):
                add_advice(error, _advice(max(batch.examples for batch in window.batches), accumulate))
            raise

    return advised


def add_advice(error: Exception, advice: str) -> None:
    """Extend an error's message. Its class stays, for programs that catch it."""
    error.args = (f"{error}\n{advice}",)


def _advice(examples: int, accumulate: int) -> str:
    if examples <= 1:
        return 'One example does not fit in memory. Try precision="bf16", smaller inputs, or torch.utils.checkpoint.'
    size, count = split_step(examples * accumulate, examples // 2)
    return (
        f"A batch of {examples} examples does not fit in memory. batch_size={size} with accumulate={count} keeps "
        f"a step at {size * count} examples. `treadle find-batch-size` finds the largest that fits."
    )
