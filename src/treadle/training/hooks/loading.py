"""Keeping a run when the batches of its next step fail to load, or are still awaited after a signal."""

import functools
from collections.abc import Callable, Iterator

from torch import nn

from treadle.data.sources.shard_iterable import ShardedIterableSource
from treadle.data.sources.windows import RunPosition, Window, WindowSource
from treadle.distributed.models import broadcast_parameters
from treadle.training.checkpointing.run_state import RunState
from treadle.training.hooks.stop_requests import StopRequests
from treadle.training.step.result import StepResult


class GuardedWindows(WindowSource):
    """A run's windows. If one fails to load on any rank, all ranks go back to the end of the last step.

    The other ranks hear of the failure only when they next meet, after their backward pass. By then they have taken
    their batches, which they put back. Their parameters they get from the rank that failed. If a forward pass can
    change anything else that is saved, the ranks meet once more in each step, before it.

    Args:
        saves: Whether the run has a directory.
        on_failure: Called on all ranks before the error goes on, with whether the run is whole and can be saved.
    """

    def __init__(self, run: RunState, requests: StopRequests, saves: bool, on_failure: Callable[[bool], None]) -> None:
        source, state, seeds = run.config.train, run.state, run.seeds
        size = run.length.window_size
        super().__init__(source, state.device, size, state.accumulate, seeds.of_training_data, seeds.of_steps)
        self._run, self._communicator, self._requests, self._on_failure = run, run.communicator, requests, on_failure
        own_source = source.inner if isinstance(source, ShardedIterableSource) else source
        self._stays_whole = own_source.survives_failure or not saves
        self._puts_back = saves and self._stays_whole and run.communicator.world_size > 1
        self._first_step = run.position.step
        self._is_loading = False

    def guarding(self, steps: Iterator[StepResult]) -> Iterator[StepResult]:
        """Pass on the steps that are made of these windows, and act on a failure to load one."""
        try:
            yield from steps
        except Exception as error:
            failed = self._communicator.ranks_that_failed_to_load(error, is_loading=self._is_loading)
            if failed and self._puts_back:
                self._put_back()
                broadcast_parameters(self._run.state.parameters().values(), self._communicator, source=failed[0])
            if failed:
                self._on_failure(self._stays_whole)
            raise

    def read(self, position: RunPosition) -> Window:
        if self._puts_back:
            self._put_back = self.source.bookmark()
        self._is_loading = True
        read = functools.partial(self._read, position)
        window = self._requests.unless_stuck(read) if self._stays_whole else read()
        self._is_loading = False
        # An empty window makes no step, so the ranks would not meet in it.
        if not window.batches or (self._puts_back and (position.step == self._first_step or self._forward_has_state)):
            self._communicator.barrier()
        return window

    def _read(self, position: RunPosition) -> Window:
        window = super().read(position)
        if self._requests.has_given_up and self._communicator.world_size == 1:
            self._stays_whole = False  # the data has moved past batches that are not used, and only ranks put them back
        return window

    @functools.cached_property
    def _forward_has_state(self) -> bool:
        """Whether there are buffers or other saved state. It is asked after a first step, which may create some."""
        state = self._run.state
        has_buffers = any(map(_saves_more_than_parameters, state.modules.values()))
        has_state = has_buffers or bool(state.saved_steps or self._run.callbacks.state_dict())
        return any(each for [each] in self._communicator.all_gather(has_state))


def _saves_more_than_parameters(module: nn.Module) -> bool:
    return len(module.state_dict()) > len(list(module.named_parameters(remove_duplicate=False)))
