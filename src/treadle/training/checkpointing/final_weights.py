"""Weights that a callback gives the model in `on_end`, as stochastic weight averaging does. They go to final.pt."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from treadle.core.digests import digest
from treadle.core.errors import note
from treadle.core.modules import bare_state, in_training_mode
from treadle.distributed.sharding import gathered, local
from treadle.runs.directory import RunDirectory
from treadle.training.checkpointing.run_state import RunState


@contextlib.contextmanager
def changed_weights_saved(run: RunState, directory: RunDirectory) -> Iterator[None]:
    """The context of `on_end`, in a run with a directory. The checkpoints stay those of training, for resuming."""
    model, communicator = run.state.model, run.communicator
    layout, values = _layout_of(model), _digest_of(model)
    yield
    if any(communicator.all_gather_object(_layout_of(model) != layout)):  # as by merging adapters, or quantizing
        note("on_end has changed the names, shapes or dtypes of the model's tensors, so the run does not keep them.")
        return
    if not any(communicator.all_gather_object(_digest_of(model) != values)):
        return
    run.guard.check_weights(run.position.step)
    with in_training_mode(model):
        run.frozen.update()
        final = run.frozen.without({"model": bare_state(model), "step": run.position.step})
        final = gathered(final, keep=communicator.rank == 0)
        if communicator.rank == 0:
            directory.save_final(final)


def _layout_of(model: nn.Module) -> dict[str, object]:
    """What decides whether weights load into the model as it was built."""
    return {name: (value.shape, value.dtype) for name, value in bare_state(model).items() if isinstance(value, Tensor)}


def _digest_of(model: nn.Module) -> bytes:
    tensors = [local(value) for value in model.state_dict().values() if isinstance(value, Tensor)]
    return digest([tensor for tensor in tensors if not tensor.is_meta])
