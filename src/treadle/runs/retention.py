"""The rule for which checkpoints a run keeps."""

import dataclasses
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class Retention:
    """Keep the `newest` so many checkpoints, and those of the steps in `milestones`.

    Each checkpoint lists the milestones so far, so they are kept whatever `every` a later call of `fit` has.
    """

    newest: int
    milestones: frozenset[int] = frozenset()
    every: int | None = None  # in steps, between milestones

    def with_saved(self, steps: Iterable[int]) -> "Retention":
        """Returns the rule with those of `steps` that are milestones added to them."""
        reached = {step for step in steps if self.every and step % self.every == 0}
        return dataclasses.replace(self, milestones=self.milestones | reached)

    def to_delete(self, steps: Sequence[int]) -> list[int]:
        """Returns those of `steps`, which are in order, that are not kept."""
        return [step for step in steps[: -self.newest] if step not in self.milestones]
