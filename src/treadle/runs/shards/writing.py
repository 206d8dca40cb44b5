"""Writing each rank's shards with torch.distributed.checkpoint. That is slow to import, so import this on use."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.state_dict_saver import save

from treadle.core import torch_compat
from treadle.core.batch import leaves_of, map_tensors
from treadle.core.errors import CheckpointError
from treadle.distributed.sharding import is_sharded, local, tied_key_of
from treadle.runs.files import sync_folder
from treadle.runs.shards.folders import checksum_of
from treadle.runs.shards.reading import REFERENCE


class Shards:
    """The sharded tensors of one checkpoint, by keys such as "model.head.weight". Tied tensors have one key."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._keys: dict[Hashable, str] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._items: list[WriteItem] = []
        self.own: dict[str, Tensor] = {}  # this rank's shards, which share the memory of `state`
        for place, tensor in leaves_of(state):
            if _is_in_chunks(tensor) and tied_key_of(tensor) not in self._keys:
                self._add(".".join(re.findall(r"[^][']+", place)), tensor)

    def referred_to_in(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns `state` with a reference in the place of each of these tensors."""

        def refer(tensor: Tensor) -> Any:
            return {REFERENCE: self._keys[tied_key_of(tensor)]} if _is_in_chunks(tensor) else tensor

        return dict(map_tensors(refer, state))

    def write(self, copies: dict[str, Tensor], folder: Path, group: Any) -> dict[str, Any]:
        """Write and drop `copies` of `own`. Returns the checkpoint's "shards". All ranks fail if one does."""
        writer, planner = FileSystemWriter(folder, per_thread_copy_ahead=0), _Planner(self._items, copies)
        try:
            metadata = save({}, storage_writer=writer, planner=planner, process_group=group)
            files = _all_checksums(folder, group)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise _failure(folder, rank, cause) from error
        except RuntimeError as error:
            raise CheckpointError(f"cannot write {folder}, as a rank has gone: {error}") from error
        finally:
            copies.clear()  # torch keeps the planner until the garbage collector runs
        tensors = {key: entry | {"chunks": _chunks(metadata, key)} for key, entry in self._entries.items()}
        return {"folder": folder.name, "files": files, "tensors": tensors}

    def _add(self, key: str, tensor: Tensor) -> None:
        while key in self._entries:  # names may have dots of their own
            key += "_"
        self._keys[tied_key_of(tensor)] = key
        self._entries[key] = {"shape": list(tensor.shape), "dtype": tensor.dtype}
        if local(tensor).numel():
            self.own[key] = local(tensor)
            self._items += torch_compat.write_items(key, tensor.detach())


class _Planner(DefaultSavePlanner):
    """Writes plain copies as the shards that they were copied from."""

    def __init__(self, items: list[WriteItem], copies: Mapping[str, Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items, self._copies = items, copies

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._copies[write_item.index.fqn]


def _is_in_chunks(tensor: Any) -> bool:
    """Not a tensor of which each rank holds a partial sum, as some optimizers' statistics are. That is gathered."""
    return is_sharded(tensor) and not any(placement.is_partial() for placement in tensor.placements)


def _chunks(metadata: Any, key: str) -> list[dict[str, Any]]:
    chunks = []
    for chunk in metadata.state_dict_metadata[key].chunks if key in metadata.state_dict_metadata else ():
        stored = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
        place = {"file": stored.relative_path, "start": stored.offset, "length": stored.length}
        chunks.append({"offsets": list(chunk.offsets), "shape": list(chunk.sizes)} | place)
    return chunks


def _all_checksums(folder: Path, group: Any) -> dict[str, str]:
    """Each rank reads back its own files, and tells the others."""
    rank = dist.get_rank(group)
    own: dict[str, str] | OSError
    try:
        paths = [*folder.glob(f"__{rank}_*"), *([] if rank else [folder / ".metadata"])]
        own = {path.name: checksum_of(path) for path in paths}
        sync_folder(folder)
    except OSError as error:
        own = error
    of_ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(of_ranks, own, group)
    for rank, each in enumerate(of_ranks):
        if isinstance(each, OSError):
            raise _failure(folder, rank, each)
    return {name: checksum for each in of_ranks for name, checksum in each.items()}


def _failure(folder: Path, rank: int, cause: BaseException) -> CheckpointError:
    return CheckpointError(
        f"rank {rank} cannot write its shards to {folder}: {cause}. Earlier checkpoints are untouched. Make room or "
        "fix the folder's permissions, then run again to continue."
    )
