"""`save_frozen=False`: which parameters a run's files leave out, and taking them from the model again.

The flag `requires_grad` cannot tell: a callback may have unfrozen and refrozen a parameter since the last save, or have
written to its `.data`. So a parameter is left out only for as long as it has the value that the run began with.
"""

import copy
import hashlib
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.digests import digest
from treadle.core.errors import ResumeError
from treadle.core.modules import bare_name, bare_state
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import gathered, local, sharded_like
from treadle.training.state import TrainState
from treadle.training.step.weights import copy_to_cpu

Digests = dict[str, dict[str, str]]  # by "model" or "loss_fn", then by the parameter's name
_Place = tuple[str, str]  # the same two keys

_ROW = 1021  # odd, so that flipping the top bit of all of a row's numbers changes its sum

# The checksums of each model when its run began in this process. A `fit` that continues the run finds it trained.
_AS_BUILT: weakref.WeakKeyDictionary[nn.Module, dict[_Place, bytes]] = weakref.WeakKeyDictionary()
# For each layer, the parameters that a `fit` without a run directory has trained. No file has their values.
_UNSAVED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# For each layer, the runs whose weights `load_weights` has given it.
_LOADED_FROM: weakref.WeakKeyDictionary[nn.Module, set[Path]] = weakref.WeakKeyDictionary()


class FrozenWeights:
    """Follows the parameters that have never trained. All ranks must make the same calls, other than `without`."""

    def __init__(self, state: TrainState, communicator: Communicator, leaves_out: bool) -> None:
        self._state, self._communicator, self._leaves_out = state, communicator, leaves_out
        self._checksums: dict[_Place, bytes] = {}  # of this rank's shards of those that may still be left out
        self._digests: dict[_Place, str] = {}
        self._checked_best: int | None = None  # its step

    def start(self, run_dir: Path, *, is_new_run: bool) -> None:
        """Note the weights as they were built, before any checkpoint is loaded."""
        model = self._state.model
        if is_new_run or model not in _AS_BUILT:
            # A callback may freeze more in on_start. Without `leaves_out`, this prepares for a later fit with it.
            unsaved = self._kept_nowhere_else(run_dir)
            untrained = {place: p for place, p in self._parameters().items() if id(p) not in unsaved}
            places = [place for place, p in untrained.items() if self._leaves_out or not p.requires_grad]
            live = self._live_weights() if places else {}
            values: dict[_Place, Any] = {(root, name): live[root].get(name) for root, name in places}
            _AS_BUILT[model] = {place: _checksum(value) for place, value in values.items() if _is_plain(value)}
        if self._leaves_out:
            self._checksums = dict(_AS_BUILT[model])
            if is_new_run:  # now, since the first save may be one that a signal has asked for
                self._add_digests(self._at_rest())

    def note_unsaved(self) -> None:
        """Keep later runs from leaving out what is training now, in a run that saves nothing."""
        busy = self._busy()
        for layer, name, parameter in self._by_layer():
            if id(parameter) in busy:
                _UNSAVED.setdefault(layer, set()).add(name)

    def fill_in(self, checkpoint: dict[str, Any], *, best_is_whole: bool) -> None:
        """Give a checkpoint the weights that it left out, from the model, or refuse a model that has others."""
        if (left_out := checkpoint.get("left_out")) is None:
            return
        self._checksums, self._digests = {}, {}  # what the run has once saved, it always saves
        for root, digests in left_out.items():
            live = bare_state(self._state.modules[root])
            if problem := frozen_mismatch(live, digests, root):
                raise ResumeError(f"the checkpoint of step {checkpoint['position']['step']} {problem}")
            own = {name: live[name] for name in digests}
            checkpoint[root].update(own)
            if (best := _best_in(checkpoint)) is not None:  # a copy, since they may yet be unfrozen
                best[root].update(copy_to_cpu(gathered(own) if best_is_whole else own))
            if self._leaves_out:
                self._checksums |= {(root, name): _checksum(value) for name, value in own.items()}
                self._digests |= {(root, name): digests[name] for name in own}

    def update(self, best: Mapping[str, Any] | None = None) -> None:
        """Give up the parameters that train now, or have changed, be it only in the best model."""
        if not self._checksums:
            return
        live, at_rest = self._live_weights(), self._at_rest()
        versions: list[Mapping[str, Any]] = [live]
        if best is not None and best["step"] != self._checked_best:
            versions.append(best)
            self._checked_best = best["step"]

        def is_as_built(root: str, name: str) -> bool:
            values = (sharded_like(live[root].get(name), each[root].get(name)) for each in versions)
            return all(_is_plain(value) and _checksum(value) == self._checksums[root, name] for value in values)

        changed = {place for place in self._checksums if not (place in at_rest and is_as_built(*place))}
        for place in set[_Place]().union(*self._communicator.all_gather_object(changed)):
            del self._checksums[place]
            self._digests.pop(place, None)
        self._add_digests(at_rest)

    def without(self, content: Mapping[str, Any], *, verify: bool = False) -> dict[str, Any]:
        """Returns what a file holds of `content`. Weights that `update` has not seen must be whole, to `verify`."""
        if not self._leaves_out:
            return dict(content)
        digests: Digests = {}
        for (root, name), expected in self._digests.items():
            if root in content and not (verify and _differs(content[root].get(name), expected)):
                digests.setdefault(root, {})[name] = expected
        stripped = _stripped(content, digests) | {"format": 2, "left_out": digests}
        if content.get("eval_model"):
            stripped["eval_model"] = _stripped({"model": content["eval_model"]}, digests)["model"]
        if (best := _best_in(content)) is not None:
            stripped["best"] = content["best"] | {"best": _stripped(best, digests)}
        return stripped

    def _add_digests(self, places: set[_Place]) -> None:
        live = self._live_weights()
        for root, name in self._checksums:  # in the same order on all ranks
            if (root, name) in places and (root, name) not in self._digests:
                self._digests[root, name] = _digest_of(live[root][name])

    def _live_weights(self) -> dict[str, dict[str, Any]]:
        return {root: bare_state(module) for root, module in self._state.modules.items()}

    def _parameters(self) -> dict[_Place, Tensor]:
        return {
            (root, bare_name(module, name)): parameter
            for root, module in self._state.modules.items()
            for name, parameter in module.named_parameters(remove_duplicate=False)
        }

    def _by_layer(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each parameter with its layer and its name there, which stay the same if the model is put inside another."""
        for module in self._state.modules.values():
            for layer in module.modules():
                yield from ((layer, name, parameter) for name, parameter in layer.named_parameters(recurse=False))

    def _kept_nowhere_else(self, run_dir: Path) -> set[int]:
        """The ids of the parameters that may have trained, and whose values no other run has."""
        this_run = run_dir.resolve()
        return {
            id(parameter)
            for layer, name, parameter in self._by_layer()
            if name in _UNSAVED.get(layer, ()) or this_run in _LOADED_FROM.get(layer, ())
        }

    def _busy(self) -> set[int]:
        """The ids of the parameters that an optimizer is updating, or that have an average."""
        state = self._state
        trained = [parameter for parameter in state.optimized_parameters() if parameter.requires_grad]
        return set(map(id, [*trained, *(state.average.parameters() if state.average else ())]))

    def _at_rest(self) -> set[_Place]:
        busy = self._busy()
        return {place for place, parameter in self._parameters().items() if id(parameter) not in busy}


def note_loaded(model: nn.Module, run_dir: Path) -> None:
    """Keep a run from taking its own weights, which `model` now has, for those that it began with."""
    source = run_dir.resolve()
    for layer in model.modules():
        _LOADED_FROM.setdefault(layer, set()).add(source)


def frozen_mismatch(live: Mapping[str, Any], digests: Mapping[str, str], root: str = "model") -> str | None:
    """Says how a model's weights differ from those that were left out, if they do. All its ranks must call this."""
    if not (names := [name for name, expected in digests.items() if _differs(live.get(name), expected)]):
        return None
    others = f", as do {len(names) - 1} more" if len(names) > 1 else ""
    return (
        f'was saved with save_frozen=False, so it takes its frozen weights from the {root}, and there "{names[0]}" '
        f"differs from the run's{others}. Build the {root} afresh as that run did: from the same pretrained weights, "
        "in the same dtype, and after the same treadle.seed."
    )


def _differs(value: Any, expected: str) -> bool:
    return not _is_plain(value) or _digest_of(value) != expected


def _digest_of(tensor: Tensor) -> str:
    """The SHA-256 of a tensor's dtype, shape and bytes, however it is sharded. It is part of the format."""
    summary = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    summary.update(_bytes_of(gathered(tensor).cpu()).numpy().data)
    return summary.hexdigest()


def _checksum(tensor: Tensor) -> bytes:
    """Shows a change to this rank's shard at the speed of its device's memory: the row and column sums of its bits."""
    data = _bytes_of(local(tensor))
    data = data.clone() if data.storage_offset() % 8 else data
    in_rows = len(data) - len(data) % (8 * _ROW)
    table = data[:in_rows].view(torch.int64).view(-1, _ROW)
    return digest([str(tensor.dtype), list(tensor.shape), table.sum(0), table.sum(1), data[in_rows:]])


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor whose bytes say all about it. Any other is always saved."""
    if not isinstance(value, Tensor) or type(shard := local(value)) is not Tensor:
        return False
    return shard.layout == torch.strided and not (shard.is_quantized or shard.is_meta or shard.is_nested)


def _best_in(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    return (checkpoint.get("best") or {}).get("best")


def _stripped(content: Mapping[str, Any], digests: Digests) -> dict[str, Any]:
    stripped = dict(content)
    for root in digests.keys() & content.keys():
        stripped[root] = copy.copy(content[root])  # with the modules' versions
        for name in digests[root]:
            del stripped[root][name]
    return stripped
