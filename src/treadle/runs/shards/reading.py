"""Reading sharded tensors, whole or in the shards of another number of ranks.

The checkpoint itself says where each chunk is. Torch's `.metadata` says so too, but is a pickle, and is never loaded.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.core.batch import map_leaves
from treadle.core.errors import CheckpointError
from treadle.core.torch_compat import shard_offsets
from treadle.distributed.sharding import is_sharded, local
from treadle.runs.checkpoint import DamagedFile
from treadle.runs.shards.folders import verified_folder

REFERENCE = "treadle.sharded"  # in a checkpoint's file, `{REFERENCE: key}` stands for a sharded tensor


class StoredTensor:
    """A tensor that is still on disk. It is small enough to send to all ranks, which then read what they need."""

    def __init__(self, folder: Path, entry: Mapping[str, Any]) -> None:
        self.shape, self.dtype = torch.Size(entry["shape"]), entry["dtype"]
        self._folder, self._chunks = folder, entry["chunks"]

    def read(self, like: Any = None) -> Tensor:
        """Returns the tensor on the CPU: sharded as `like` is, if that is sharded and has its shape, or else whole."""
        if is_sharded(like) and like.shape == self.shape:
            tensor: Tensor = like.detach().to("cpu", self.dtype, copy=True)
            self._fill(local(tensor), shard_offsets(like))
        else:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            self._fill(tensor, [0] * tensor.ndim)
        return tensor

    def _fill(self, target: Tensor, offsets: Sequence[int]) -> None:
        """Read the part of the tensor that begins at `offsets` and has the shape of `target`."""
        filled = 0
        for chunk in self._chunks:
            wanted = target[_overlap(offsets, chunk["offsets"], chunk["shape"])]
            if wanted.numel():
                wanted.copy_(self._load(chunk)[_overlap(chunk["offsets"], offsets, target.shape)])
                filled += wanted.numel()
        if filled != target.numel():
            raise DamagedFile(f"{self._folder} is damaged: its chunks do not add up to a whole tensor")

    def _load(self, chunk: Mapping[str, Any]) -> Tensor:
        path = self._folder / chunk["file"]
        try:
            with path.open("rb") as file:
                file.seek(chunk["start"])
                tensor: Tensor = torch.load(io.BytesIO(file.read(chunk["length"])), "cpu", weights_only=True)
        except Exception as error:
            raise CheckpointError(
                f"cannot read {path}: {error!r}. Every rank must see a sharded checkpoint, at the same path."
            ) from error
        return tensor


def with_stored_tensors(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """Verify the shards of the checkpoint at `path`, and return its `state` with a `StoredTensor` for each."""
    if (shards := state.pop("shards", None)) is None:
        return state
    folder = verified_folder(path, shards["folder"], shards["files"]).absolute()
    if any(chunk["file"] not in shards["files"] for entry in shards["tensors"].values() for chunk in entry["chunks"]):
        raise DamagedFile(f"{path} is damaged: it has a chunk in a file without a checksum")
    tensors = {key: StoredTensor(folder, entry) for key, entry in shards["tensors"].items()}

    def resolve(leaf: Any) -> Any:
        return tensors[leaf[REFERENCE]] if _is_reference(leaf) else leaf

    return dict(map_leaves(resolve, state, _is_reference))


def read_tensors(state: dict[Any, Any], like: Mapping[Any, Any]) -> None:
    """Replace each `StoredTensor` in `state`, at any depth, sharded as what `like` has for its key. Ties are kept."""
    tensors: dict[StoredTensor, Tensor] = {}

    def read(value: Any, live: Any) -> Any:
        def read_once(leaf: Any) -> Any:
            if not isinstance(leaf, StoredTensor):
                return leaf
            if leaf not in tensors:
                tensors[leaf] = leaf.read(live)
            return tensors[leaf]

        return map_leaves(read_once, value)

    state.update({key: read(value, like.get(key)) for key, value in state.items()})


def _is_reference(value: Any) -> bool:
    return type(value) is dict and REFERENCE in value


def _overlap(own: Sequence[int], offsets: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index, into a block that begins at `own`, of what it shares with the block at `offsets`."""
    starts = [offset - origin for origin, offset in zip(own, offsets, strict=True)]
    return tuple(slice(max(start, 0), max(start + size, 0)) for start, size in zip(starts, shape, strict=True))
