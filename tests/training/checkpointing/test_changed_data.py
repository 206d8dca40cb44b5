"""Resuming in the middle of an epoch, with an accepted change to the training data."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    get_worker_info,
)

import treadle
from tests.helpers import Crash, Weight, on_purpose, stop_at, trainer_for
from tests.training.checkpointing.examples_seen import batches_seen, examples_seen, joined
from treadle import Loader
from treadle.data import ByLength, Stream, Weighted

pytestmark = on_purpose("unshuffled")

NUMBERS = list(range(50))
ACCEPTED = {"accept_changes": ["train", "accumulate", "seed"]}


class Buffered(IterableDataset):
    """Shuffles as it goes, with the global generator, which is seeded for each batch."""

    def __iter__(self):
        info = get_worker_info()
        left = NUMBERS[info.id :: info.num_workers] if info else list(NUMBERS)
        while left:
            yield left.pop(random.randrange(len(left)))


class Counter(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 50:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Unsized:
    def __iter__(self):
        return iter(random.sample(NUMBERS, 50))


def tens(shard):
    return range(10 * shard, 10 * shard + 10)


IN_ONE_ORDER = {
    "in order": lambda size, **more: Loader(NUMBERS, size, **more),
    "shuffled": lambda size, **more: Loader(NUMBERS, size, shuffle=True, **more),
    "weighted": lambda size, **more: Loader(NUMBERS, size, sampler=Weighted([1] * 50, replacement=False), **more),
    "unsized sampler": lambda size, **more: Loader(NUMBERS, size, sampler=Unsized(), **more),
    "batch sampler": lambda size, drop_last=False: Loader(
        NUMBERS, batch_sampler=BatchSampler(RandomSampler(NUMBERS), size, drop_last)
    ),
    "stock": lambda size, **more: DataLoader(NUMBERS, size, shuffle=True, **more),
    "stock generator": lambda size, **more: DataLoader(
        NUMBERS, size, shuffle=True, generator=torch.Generator().manual_seed(1), **more
    ),
    "stateful": lambda size, **more: Loader(Counter(), size, **more),
    "stream": lambda size, **more: Loader(Stream(range(5), tens), size, **more),
}
IN_ANY_ORDER = {
    "replayed": lambda size: Loader(Buffered(), size),
    "replayed by workers": lambda size: Loader(Buffered(), size, num_workers=2),
    "stock iterable": lambda size: DataLoader(Buffered(), size),
    "stock workers": lambda size: DataLoader(NUMBERS, size, shuffle=True, num_workers=1),
    "shuffled stream": lambda size: Loader(Stream(range(5), tens, shuffle=True, buffer=4, lanes=2), size),
}


def test_half_the_batch_with_twice_the_accumulation_goes_on_at_the_same_example(capsys):
    numbers = list(range(10_000))
    assert examples_seen(Loader(numbers, 8), stop=50) == numbers[:400]
    with pytest.raises(treadle.ResumeError, match="batch_size") as refusal:
        examples_seen(Loader(numbers, 4), accumulate=2)
    assert examples_seen(Loader(numbers, 4), accumulate=2, stop=100, **ACCEPTED) == numbers[400:800]
    assert "restarts" not in str(refusal.value) + capsys.readouterr().out


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("name", IN_ONE_ORDER)
def test_the_order_is_kept_through_several_batch_sizes(name, drop_last):
    make = IN_ONE_ORDER[name]
    order = examples_seen(make(1), epochs=2, run_dir=None)
    batches = batches_seen(make(4, drop_last=drop_last), epochs=2, stop=2)
    batches += batches_seen(make(7, drop_last=drop_last), epochs=2, stop=3, **ACCEPTED)
    batches += batches_seen(make(7, drop_last=drop_last), epochs=2, stop=4)
    batches += batches_seen(make(3, drop_last=drop_last), epochs=2, accumulate=2, **ACCEPTED)
    first, second = ([], []) if drop_last else ([1], [2])
    assert list(map(len, batches)) == [4, 4, 7, 7, *[3] * 9, *first, *[3] * 16, *second]
    assert joined(batches) == (order[:49] + order[50:98] if drop_last else order)


@pytest.mark.parametrize("name", IN_ANY_ORDER)
def test_each_example_comes_once_and_a_further_resume_is_exact(name):
    make = IN_ANY_ORDER[name]
    before = examples_seen(make(4), stop=3) + examples_seen(make(5), stop=4, **ACCEPTED)
    shutil.copytree("run", "whole")
    rest = batches_seen(make(3), run_dir="whole", **ACCEPTED)
    assert sorted(before + joined(rest)) == NUMBERS
    assert batches_seen(make(3), stop=7, **ACCEPTED) + batches_seen(make(3)) == rest


def test_the_position_holds_when_loading_failed_in_the_middle_of_a_step():
    class Failing(IterableDataset):
        def __iter__(self):
            yield from range(13)
            raise Crash

    class Mended(IterableDataset):
        def __iter__(self):
            return iter(NUMBERS)

    with pytest.raises(treadle.DataError):
        examples_seen(Loader(Failing(), 4), accumulate=2)
    assert batches_seen(Loader(Mended(), 14), **ACCEPTED) == [NUMBERS[8:22], NUMBERS[22:36], NUMBERS[36:]]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_examples_and_the_steps_left_are_counted_by_the_new_size(kind, capsys):
    def fit(size, *callbacks):
        trainer = trainer_for(Weight(), lr=0, progress=True, callbacks=callbacks)
        return trainer.fit(kind(torch.arange(50.0), size), epochs=2, run_dir="run", **ACCEPTED)

    fit(8, stop_at(3))
    assert fit(5)["step"] == [3 + 6, 3 + 6 + 10]
    assert "step 19/19" in capsys.readouterr().out


def test_a_stock_loader_counts_its_last_batch_by_the_new_size():
    def fit(size, *callbacks):
        trainer = trainer_for(Weight(1), lr=0, callbacks=callbacks)
        return trainer.fit(DataLoader(torch.arange(50.0), size), epochs=1, run_dir="run", **ACCEPTED)

    fit(8, stop_at(3))
    assert fit(5)["train_loss"] == [pytest.approx(24.5)]


def test_a_new_batch_size_between_epochs_does_not_rewind_a_generator():
    make = IN_ONE_ORDER["stock generator"]
    order = examples_seen(make(5), epochs=2, run_dir=None)
    assert examples_seen(make(10)) + examples_seen(make(5), epochs=2, **ACCEPTED) == order


def labelled(label):
    return Loader(TensorDataset(torch.arange(50), torch.full((50,), label)), 5, shuffle=True)


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (lambda: Loader(NUMBERS, 5, shuffle=True), lambda: Loader(NUMBERS, 5, shuffle=True), {"accumulate": 3}),
        (lambda: Loader(NUMBERS, 5, shuffle=True), lambda: Loader(NUMBERS, 5, shuffle=True, drop_last=True), {}),
        (lambda: Loader(NUMBERS, 5, True, seed=3), lambda: Loader(NUMBERS, 5, True, seed=3), {"seed": 1}),
        (lambda: Loader(NUMBERS, 5), lambda: Loader(NUMBERS, 5), {"seed": 1}),
        (lambda: DataLoader(NUMBERS, 5), lambda: DataLoader(NUMBERS, 5), {"seed": 1}),
        (lambda: labelled(0), lambda: labelled(1), {"ids": lambda batch: batch[0]}),
    ],
)
def test_a_change_that_leaves_the_order_does_not_restart_the_epoch(before, after, options):
    ids = {name: value for name, value in options.items() if name == "ids"}
    order = examples_seen(before(), run_dir=None, **ids)
    assert examples_seen(before(), stop=4, **ids) + examples_seen(after(), **options, **ACCEPTED) == order


class Grouped(Unsized):
    def __init__(self, batch_size):
        self.batch_size = batch_size


class ByTokens:
    def __init__(self, max_tokens):
        self.max_tokens = max_tokens

    def __iter__(self):
        return iter(BatchSampler(NUMBERS, self.max_tokens, False))


@pytest.mark.parametrize(
    "make",
    [
        lambda size: Loader(NUMBERS, batch_sampler=ByLength([1] * 50, size)),
        lambda size: Loader(NUMBERS, size, sampler=Grouped(size)),
        lambda size: Loader(NUMBERS, batch_sampler=ByTokens(size)),
        lambda size: Loader(torch.arange(50), None, sampler=BatchSampler(NUMBERS, size, False)),
        lambda size: DataLoader(torch.arange(50), None, sampler=BatchSampler(NUMBERS, size, False)),
        lambda size: Loader(NUMBERS, 5, shuffle=True, seed=size),
        lambda size: Loader(Stream(range(5), tens, shuffle=size == 5), 5),
        lambda size: Loader(Stream([object()] * (6 - size), lambda _: range(50 // (6 - size))), 5),
        lambda size: DataLoader(Buffered(), size, num_workers=2),
        lambda size: list(torch.arange(50).split(size)),
    ],
)
def test_where_the_position_cannot_carry_over_both_messages_say_so(make, capsys):
    examples_seen(make(5), stop=3)
    with pytest.raises(treadle.ResumeError, match="the epoch restarts"):
        examples_seen(make(4))
    assert len(examples_seen(make(4), **ACCEPTED)) == 50
    assert "the epoch restarts" in capsys.readouterr().out


def test_nothing_restarts_between_epochs(capsys):
    examples_seen(Loader(NUMBERS, 5))
    with pytest.raises(treadle.ResumeError) as refusal:
        examples_seen(Loader(NUMBERS, 5, shuffle=True), epochs=2)
    examples_seen(Loader(NUMBERS, 5, shuffle=True), epochs=2, **ACCEPTED)
    assert "restarts" not in str(refusal.value) + capsys.readouterr().out


def drawn(path):
    """The records of a shard named by its number. It shuffles them with the global generator, as `read` may."""
    shard = int(Path(str(path)).name)
    return random.sample(range(100 * shard, 100 * shard + shard % 7 * 3), shard % 7 * 3)


def records_of(shards):
    return sorted(record for shard in shards for record in drawn(shard))


@pytest.mark.parametrize("case", range(24))
def test_a_stream_gives_each_record_once_as_shards_come_go_and_move(case):
    choose = random.Random(case)
    settings = {"shuffle": case % 2 == 1, "buffer": choose.choice([2, 7]), "lanes": choose.choice([None, 3])}
    name = str if case % 3 else int
    workers = 2 if case == 5 else 0

    def loader(shards, size=3):
        return Loader(Stream(list(map(name, shards)), drawn, **settings), size)

    first = [2, 3, 4, 5, 6, 13]
    second = choose.sample([*choose.sample(first, 5), 7, 11], 7)
    third = [12, *second[1:]] if case % 4 else second[::-1]
    steps = choose.randint(1, 14)
    seen = examples_seen(loader(first), stop=steps)
    seen += examples_seen(loader(second), stop=steps + 2, **ACCEPTED)
    shutil.copytree("run", "whole")
    last = loader(third, 4)
    last.num_workers = workers
    rest = examples_seen(last, run_dir="whole", **ACCEPTED)
    assert sorted(rest) == sorted(set(records_of(third)) - set(seen))
    assert len(set(seen)) == len(seen)
    assert examples_seen(loader(third, 4), stop=steps + 3, **ACCEPTED) + examples_seen(loader(third, 4)) == rest
    assert sorted(examples_seen(loader(third, 4), epochs=2)) == records_of(third)


def test_finished_shards_are_not_opened_again_though_their_folder_has_moved():
    opened = []

    def read(path):
        opened.append(path)
        return tens(int(path[-1]))

    assert examples_seen(Loader(Stream(["a/1", "a/2", "a/3"], read), 5), stop=3) == list(range(10, 25))
    opened.clear()
    rest = examples_seen(Loader(Stream(["b/0", "b/1", "b/2", "b/3"], read), 5), **ACCEPTED)
    assert rest == [*range(25, 40), *range(10)]
    assert opened == ["b/2", "b/3", "b/0"]


def test_a_shard_added_when_all_lanes_have_ended_is_read():
    seen = examples_seen(Loader(Stream(range(3), tens, lanes=3), 6), stop=4)
    seen += examples_seen(Loader(Stream(range(4), tens, lanes=3), 6), **ACCEPTED)
    assert sorted(seen) == list(range(40))


def test_an_endless_stream_finishes_its_cycle_and_then_repeats_the_new_shards():
    def loader(shards):
        return Loader(Stream(range(shards), tens, shuffle=True, endless=True), 5)

    seen = examples_seen(loader(2), stop=6) + examples_seen(loader(3), stop=12, **ACCEPTED)
    seen += examples_seen(loader(3), stop=16)
    assert [sorted(seen[:20]), sorted(seen[20:50]), sorted(seen[50:])] == [NUMBERS[:20], NUMBERS[:30], NUMBERS[:30]]


def test_shards_that_are_no_paths_are_compared_too():
    examples_seen(Loader(Stream([0, 1, 2], tens), 5), stop=3)
    with pytest.raises(treadle.ResumeError, match=r"train\.shards"):
        examples_seen(Loader(Stream([2, 1, 0], tens), 5))
