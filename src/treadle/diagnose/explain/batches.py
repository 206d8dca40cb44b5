"""Making a step's batches again without some of their examples.

Other examples of the same batch stand in for those that are left out. So the batch keeps its shape, and each row its
random draws, and BatchNorm still has enough to work on.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Collection
from typing import Any

from torch.utils.data import default_collate

from treadle.core.batch import count_examples
from treadle.core.digests import digest
from treadle.core.errors import DataError
from treadle.core.slicing import CannotSlice, sliced
from treadle.data.datasets.stream import is_stream
from treadle.data.loader import pipeline_of
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader, is_indexed
from treadle.data.sources.windows import Batch, Window
from treadle.diagnose.explain.keys import examples_in, place_of
from treadle.diagnose.explain.scene import Scene
from treadle.diagnose.explain.values import Place


class Batches:
    """The batches of a scene.

    Attributes:
        places: Of all their examples.
        are_recollated: Whether a place counts in the order of reading, as `collate_fn` may have moved the rows.
    """

    def __init__(self, scene: Scene) -> None:
        self._window, self._data = scene.window, scene.run.config.train.data
        self._seed = scene.run.seeds.of_training_data
        self._examples = examples_in(scene.window, self._data, self._seed, scene.data_state)
        batches = scene.window.batches
        self.places = [(position, row) for position, batch in enumerate(batches) for row in range(batch.examples)]
        arguments = arguments_of(self._data) if can_clone(self._data) else {}
        may_move_rows = arguments.get("collate_fn") is not default_collate or arguments.get("batch_transform")
        self.are_recollated = bool(self._examples and may_move_rows and self._can_recollate())
        self.may_be_misnamed = bool(self._examples and may_move_rows and not self.are_recollated)

    @functools.cached_property
    def can_be_divided(self) -> bool:
        try:
            for position, batch in enumerate(self._window.batches):
                self._with_rows(position, list(range(batch.examples)))
        except CannotSlice:
            return False
        return True

    def without(self, removed: Collection[Place], suspects: Collection[Place] = ()) -> Window:
        """The window without the examples in `removed`. Where it can be helped, no suspect stands in for one."""
        batches = []
        for position, batch in enumerate(self._window.batches):
            kept = [row for row in range(batch.examples) if (position, row) not in removed]
            stand_ins = itertools.cycle([row for row in kept if (position, row) not in suspects] or kept)
            if kept and len(kept) < batch.examples:
                rows = [next(stand_ins) if (position, row) in removed else row for row in range(batch.examples)]
                batches.append(self._with_rows(position, rows))
            elif kept:
                batches.append(batch)
        return dataclasses.replace(self._window, batches=batches)

    def key_of(self, place: Place) -> Any:
        """The example's index in the dataset. Where there is none, the batch's number in the epoch, and the row."""
        position, row = place
        number = self._window.batches[position].number
        if self._examples is not None:
            return self._examples[position][row].key
        if isinstance(self._data, list | tuple) and self.can_be_divided:
            return sum(map(count_examples, self._data[:number])) + row
        return number, row

    def name_of(self, place: Place) -> str:
        position, row = place
        if self._examples is None:
            return f"row {row} of batch {self._window.batches[position].number} in epoch {self._window.info.epoch}"
        key = self.key_of(place)
        in_files = place_of(self._data.dataset, key)
        if in_files is not None and is_stream(self._data.dataset):
            return in_files
        return f"example {key!r}" + (f" ({in_files})" if in_files else "")

    def _with_rows(self, position: int, rows: list[int]) -> Batch:
        batch = self._window.batches[position]
        if batch.is_empty:
            return batch
        data = self._recollated(position, rows) if self.are_recollated else sliced(batch.data, batch.examples, rows)
        return batch._replace(data=data)

    def _can_recollate(self) -> bool:
        """Whether loading the batches again gives the very same ones."""
        if not (is_indexed(self._data) or is_stream(self._data.dataset)):
            return False
        try:
            return all(
                batch.is_empty or digest(self._recollated(position, range(batch.examples))) == digest(batch.data)
                for position, batch in enumerate(self._window.batches)
            )
        except DataError:  # the dataset may work only in a worker
            return False

    def _recollated(self, position: int, rows: Collection[int]) -> Any:
        assert self._examples is not None
        examples = [self._examples[position][row] for row in rows]
        keys, number = [each.key for each in examples], self._window.batches[position].number
        if not is_stream(stream := self._data.dataset):
            return self._fetcher.fetch(self._seed, self._window.info.epoch, number, keys)[0]
        with self._fetcher.seeded(self._seed, self._window.info.epoch, number):
            records = copy.deepcopy([each.record for each in examples])
            values, _ = self._fetcher.read_each(stream.transform or (lambda record: record), records, keys)
            return self._fetcher.collate(values, keys, number)[0]

    @functools.cached_property
    def _fetcher(self) -> Any:
        return pipeline_of(clone_loader(self._data)).fetcher
