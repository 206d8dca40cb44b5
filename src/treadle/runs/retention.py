"""The rule for which checkpoints a run keeps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    """Keep the `newest` so many checkpoints, and those of the steps in `milestones`."""

    newest: int
    milestones: Collection[int] = ()

    def to_delete(self, steps: Sequence[int]) -> list[int]:
        """Returns those of `steps`, which are in order, that are not kept."""
        return [step for step in steps[: -self.newest] if step not in self.milestones]
