"""The part of a save that training waits for: copying the state, gathered on rank 0 or as each rank's own shards."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from treadle.core.batch import leaves_of
from treadle.core.errors import ConfigError
from treadle.distributed.communicator import Communicator
from treadle.distributed.groups import new_gloo_group
from treadle.distributed.sharding import gathered, is_sharded, local
from treadle.runs.async_writer import AsyncWriter
from treadle.runs.files import writing
from treadle.runs.shards.folders import new_folder_name

# The rest of a rank's save, for the background. On rank 0 it returns the content of the checkpoint's file.
Staged = Callable[[], dict[str, Any]]


class GatheredSaves:
    """Gives rank 0 the whole state, for one file."""

    def __init__(self, communicator: Communicator) -> None:
        self._writes = communicator.rank == 0

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stage(self, checkpoint: dict[str, Any], writer: AsyncWriter) -> Staged | None:
        """Copy a checkpoint. Returns None on the ranks that have nothing to write."""
        copies: set[int] = set()
        whole = gathered(checkpoint, keep=self._writes, copies=copies)
        if not self._writes:
            return None
        # The best model is a copy already.
        copied: dict[str, Any] = writer.snapshot(whole | {"best": None}, copies) | {"best": whole["best"]}

        def content() -> dict[str, Any]:
            if best := (copied["best"] or {}).get("best"):
                _share_equal_weights(best["model"], copied["model"])
            return copied

        return content


class ShardedSaves:
    """Has every rank write its shards to a new folder in `checkpoints`."""

    def __init__(self, checkpoints: Path, communicator: Communicator) -> None:
        self._checkpoints, self._communicator = checkpoints, communicator
        self._group: Any = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The context of the saves, which must be over when it ends."""
        import treadle.runs.shards.writing  # noqa: F401, so that no save waits for the import

        self._refuse_separate_disks()
        self._group = new_gloo_group()  # the thread's collectives must not mix with those of training
        try:
            yield
        finally:
            torch.distributed.destroy_process_group(self._group)
            self._group = None  # one that outlives the interpreter aborts the process

    def stage(self, checkpoint: dict[str, Any], writer: AsyncWriter) -> Staged:
        """Copy this rank's part of a checkpoint."""
        from treadle.runs.shards.writing import Shards

        folder = self._checkpoints / self._communicator.broadcast(new_folder_name(checkpoint["position"]["step"]))
        shards, is_first = Shards(checkpoint), self._communicator.rank == 0
        copies = {local(leaf).data_ptr() for _, leaf in leaves_of(checkpoint["best"]) if is_sharded(leaf)}
        rest = gathered(shards.referred_to_in(checkpoint), keep=is_first, copies=copies)
        copied = writer.snapshot((rest if is_first else {}) | {"shards": shards.own}, copies)
        self._communicator.barrier()  # no rank begins to write unless all will, as their threads wait for each other
        return lambda: copied | {"shards": shards.write(copied["shards"], folder, self._group)}

    def _refuse_separate_disks(self) -> None:
        """Rank 0 makes a file, which the others must find in their own run_dir, and at the same path."""
        communicator, run_dir = self._communicator, self._checkpoints.parent
        probe = communicator.broadcast(run_dir / f".{uuid.uuid4().hex}.treadle-tmp")
        try:
            if communicator.rank == 0:
                with writing(probe):
                    probe.touch()
            communicator.barrier()
            sees_it = communicator.all_gather_object(probe.exists() and (run_dir / probe.name).exists())
        finally:
            if communicator.rank == 0:
                probe.unlink(missing_ok=True)
        if not all(sees_it):
            raise ConfigError(
                f"with save_sharded=True every rank writes to {probe.parent}, and rank {sees_it.index(False)} does not "
                "share that folder with rank 0. Put it on a disk that all machines have at the same path (for a run "
                "at a URL, by setting TREADLE_CACHE), or leave out save_sharded."
            )


def _share_equal_weights(best: Mapping[str, Any], last: dict[str, Any]) -> None:
    """Make the last weights refer to the best ones where they are equal, as frozen ones are, to write them once."""
    for name, weight in last.items():
        other = best.get(name)
        are_dense = type(weight) is type(other) is torch.Tensor and weight.layout == torch.strided
        if are_dense and _same_bits(weight, other):
            last[name] = other


def _same_bits(a: torch.Tensor, b: Any) -> bool:
    """Stricter than `torch.equal`, which takes -0.0 for 0.0."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (a, b)))
