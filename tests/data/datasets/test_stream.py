import gzip
import io
import itertools
import json
import os
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.data.toy_datasets import numbered, with_a_draw
from tests.helpers import METHODS, Weight, assert_equal, finished, next_draws, stop_at, trainer_for
from treadle import Loader
from treadle.data import Stream

SHARDS = list(zip("abcdefg", [5, 40, 0, 17, 1, 32, 16], strict=True))
NAMES = [f"{name}{offset}" for name, size in SHARDS for offset in range(size)]
forks = pytest.mark.skipif("fork" not in METHODS, reason="needs fork")


def loader_for(size=4, workers=0, shards=SHARDS, read=numbered, method=METHODS[0], drop_last=False, **options):
    stream = Stream(shards, read, **{"shuffle": True, "buffer": 10, "lanes": 3, "transform": with_a_draw} | options)
    arguments = {"seed": 0, "collate_fn": list, "multiprocessing_context": method, "drop_last": drop_last}
    return Loader(stream, size, num_workers=workers, **arguments)


def names(batches):
    return [example[0] for batch in batches for example in batch]


def test_unshuffled_it_keeps_the_order():
    assert names(loader_for(shuffle=False, lanes=None)) == NAMES


@pytest.mark.parametrize("method", METHODS)
def test_each_epoch_has_each_example_once_in_full_batches_whatever_the_workers(method):
    alone = loader_for()
    first, second = list(alone), list(alone)
    assert sorted(names(first)) == sorted(names(second)) == sorted(NAMES)
    assert names(first) != names(second)
    assert [len(batch) for batch in first] == [4] * 27 + [3]
    assert len({draw for batch in first + second for example in batch for draw in example[1:]}) == 4 * len(NAMES)
    assert list(loader_for(workers=2, method=method)) == first
    assert list(loader_for(drop_last=True)) == first[:-1]


def test_the_buffer_shuffles_and_holds_no_more_than_it_is_told():
    read = []

    def reading(_):
        return (read.append(offset) or offset for offset in range(2000))

    given = []
    for offset in Loader(Stream([0], reading, shuffle=True, buffer=200), None):
        given.append(offset)
        assert len(read) - len(given) <= 200 + 32
    assert sorted(given) == read
    assert sum(abs(offset - place) for place, offset in enumerate(given)) / 2000 > 50


@forks
def test_workers_share_the_shards():
    def note(shard):
        with open("opened", "a") as file:
            print(shard[0], os.getpid(), file=file)
        return numbered(shard)

    list(loader_for(workers=3, read=note, method="fork"))
    shards, processes = zip(*map(str.split, Path("opened").read_text().splitlines()), strict=True)
    assert (sorted(shards), len(set(processes))) == (list("abcdefg"), 3)


@pytest.mark.parametrize("size", [1, 4, 250])
def test_an_endless_stream_gives_full_batches_and_all_of_one_cycle_before_the_next(size):
    batches = list(itertools.islice(loader_for(size, endless=True), -(-3 * len(NAMES) // size)))
    assert {len(batch) for batch in batches} == {size}
    cycles = [names(batches)[k * len(NAMES) :][: len(NAMES)] for k in range(3)]
    assert [sorted(cycle) for cycle in cycles] == [sorted(NAMES)] * 3
    assert cycles[0] != cycles[1]


@pytest.mark.parametrize("endless", [False, True])
def test_shards_without_records_are_an_error(endless):
    with pytest.raises(treadle.DataError, match="no batches"):
        list(loader_for(shards=[("a", 0)], endless=endless))


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_position_resumes_exactly_and_opens_no_finished_shard(seed):
    draw, opened = random.Random(seed), []
    shards = [(name, draw.choice([0, 1, 3, 8, 16, 21])) for name in "abcdef"] + [("g", 9)]
    options = {"shards": shards, "size": draw.choice([1, 4, 8]), "lanes": draw.choice([1, 2, 7])}
    options |= {"shuffle": draw.random() < 0.7, "buffer": draw.choice([1, 8, 30]), "endless": seed % 2 == 0}
    whole, given, states = loader_for(**options), [], []
    for batch in itertools.islice(whole, 70):
        given.append(batch)
        states.append(stored(whole.state_dict()))
    for consumed, state in enumerate(states, 1):
        resumed = loader_for(read=lambda shard: opened.append(shard) or numbered(shard), **options)
        resumed.load_state_dict(state)
        opened.clear()
        assert list(itertools.islice(resumed, len(given) - consumed)) == given[consumed:]
        if not options["endless"]:
            done = [name[0] for name in names(given[:consumed])]
            assert all(done.count(name) < size for name, size in opened if size)


@pytest.mark.parametrize("consumed", [1, 13, 26, 27, 28, 40])
def test_a_state_is_what_was_consumed_and_fits_any_worker_count(consumed):
    expected = list(itertools.islice(loader_for(endless=True), 60))
    with loader_for(workers=3, endless=True) as loader, loader_for(workers=2, endless=True) as resumed:
        batches = iter(loader)
        given = list(itertools.islice(batches, consumed))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert given + list(itertools.islice(resumed, 60 - consumed)) == expected


def write_shards(count=4):
    for shard in range(count):
        with gzip.open(f"{shard}.gz", "wt") as file:
            file.writelines(f"{10 * shard + line}\n" for line in range(7))
    return sorted(Path().glob("*.gz"))


def lines(path):
    with gzip.open(path, "rt") as file:
        yield from file


def noisy_number(line):
    return float(line) + torch.rand(())


def train(*callbacks, endless=False, workers=0, read=lines, accumulate=1, **options):
    stream = Stream(Path().glob("*.gz"), read, shuffle=True, buffer=5, lanes=2, endless=endless, transform=noisy_number)
    trainer = trainer_for(Weight(), callbacks=callbacks, accumulate=accumulate)
    return finished(treadle.Job(trainer, Loader(stream, 3, seed=0, num_workers=workers), steps=25), **options)


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("step", [3, 9, 10, 14])
def test_a_run_on_real_files_resumes_exactly(step, endless):
    write_shards()
    train(stop_at(step), endless=endless, workers=2, run_dir="run")
    assert_equal(train(endless=endless, run_dir="run"), train(endless=endless))


def test_a_run_that_meets_a_damaged_shard_names_it_saves_and_continues_once_it_is_mended():
    opened = []

    def failing_late(path):
        opened.append(path)
        return lines(path if len(opened) < 8 else __file__)

    write_shards()
    with pytest.raises(treadle.DataError, match=r"reading record 0 of shard \d\.gz failed with BadGzipFile"):
        train(read=failing_late, accumulate=2, run_dir="run")
    assert json.loads(Path("run/run.json").read_text())["step"] >= 5
    assert_equal(train(accumulate=2, run_dir="run"), train(accumulate=2))


def test_other_shards_are_refused_on_resuming():
    write_shards()
    train(stop_at(3), run_dir="run")
    write_shards(5)
    with pytest.raises(treadle.ResumeError, match=r"train\.shards"):
        train(run_dir="run")


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shard_that_has_shrunk_is_an_error_on_resuming(shuffle):
    loader, resumed = (loader_for(shards=[("a", size)], shuffle=shuffle) for size in (40, 12))
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(treadle.DataError, match="no longer has a record"):
        list(resumed)


@forks
def test_a_worker_that_dies_in_a_shard_names_it():
    with pytest.raises(treadle.DataError, match=r"exit code 5 while reading shard \('d', 17\)"):
        list(loader_for(workers=2, method="fork", read=lambda shard: os._exit(5) if shard[0] == "d" else [(0,)]))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_record_that_fails_its_transform_can_be_skipped(workers):
    loader = Loader(Stream(["1x", "34"], list, transform=int), 2, on_error="skip", num_workers=workers)
    with pytest.warns(treadle.TreadleWarning, match="examples-skipped"):
        assert [batch.tolist() for batch in loader] == [[1], [3, 4]]
    assert [each.key for each in loader.skipped] == [("1x", 1)]


@forks
def test_records_that_cannot_be_pickled_reach_the_last_batches_too():
    stream = Stream(
        [b"abc", b"de", b"fgh"], lambda shard: (memoryview(bytes([k])) for k in shard), lanes=3, transform=bytes
    )
    batches = Loader(stream, 2, collate_fn=b"".join, num_workers=2, multiprocessing_context="fork")
    assert list(batches) == [b"ab", b"de", b"fg", b"ch"]


def test_predictions_come_once_and_in_order():
    stream = Stream([[0.0, 1.0], [2.0], [3.0, 4.0]], list, shuffle=True, endless=True)
    assert trainer_for(Weight(1), torch.nn.MSELoss()).predict(Loader(stream, 2)).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_works_in_a_stock_loader(workers):
    stock = DataLoader(loader_for().dataset, 4, collate_fn=list, num_workers=workers, persistent_workers=workers > 0)
    first, second = names(stock), names(stock)
    assert sorted(first) == sorted(second) == sorted(NAMES)
    assert first != second


def test_reading_leaves_the_callers_generators_alone():
    loader = loader_for()
    treadle.seed(5)
    among_batches = [next_draws() for _ in loader]
    treadle.seed(5)
    assert among_batches == [next_draws() for _ in among_batches]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stream("data/*.tar", lines), "must be a list"),
        (lambda: Stream(Path().glob("*.tar"), lines), "empty"),
        (lambda: Stream([1], "lines"), "functions"),
        (lambda: Stream([1], lines, shuffle=1000), "buffer="),
        (lambda: Stream([1], lines, buffer=0), "buffer"),
        (lambda: Loader(Stream([1], lines), shuffle=True), "give the Stream shuffle=True"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(treadle.ConfigError, match=message):
        make()
