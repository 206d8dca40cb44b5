"""Weights that a callback gives the model in `on_end`, as stochastic weight averaging does. They go to final.pt."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from treadle.core.digests import digest
from treadle.core.modules import bare_state, in_training_mode
from treadle.distributed.sharding import gathered, local
from treadle.runs.checkpoint import write_checkpoint
from treadle.training.checkpointing.run_state import RunState

FILE = "final.pt"


@contextlib.contextmanager
def changed_weights_saved(run: RunState) -> Iterator[None]:
    """The context of `on_end`, in a run with a directory. The checkpoints stay those of training, for resuming."""
    model, communicator = run.state.model, run.communicator
    assert run.config.run_dir is not None
    before = _digest_of(model)
    yield
    if not any(communicator.all_gather_object(_digest_of(model) != before)):
        return
    with in_training_mode(model):
        weights = gathered(bare_state(model), keep=communicator.rank == 0)
        if communicator.rank == 0:
            write_checkpoint(run.config.run_dir / FILE, {"model": weights, "step": run.position.step})


def forget_final_weights(run: RunState) -> None:
    """They are out of date once a run trains on."""
    if run.config.run_dir is not None and run.communicator.rank == 0 and not run.is_over:
        (run.config.run_dir / FILE).unlink(missing_ok=True)


def _digest_of(model: nn.Module) -> bytes:
    tensors = [local(value) for value in model.state_dict().values() if isinstance(value, Tensor)]
    return digest([tensor for tensor in tensors if not tensor.is_meta])
