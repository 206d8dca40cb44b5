"""A Mix that has Streams."""

import copy
import itertools
import os
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.data.datasets.test_mix import BASES, WEIGHTS, assert_laps, flat, numbers, of_source, trained_on, worst_miss
from tests.helpers import METHODS, Weight, noisy_model, trainer_for
from treadle import ConfigError, DataError, Loader, ResumeError
from treadle.data import Arrays, Mix, Stream, pack

SHARDS = {"web": [0, 70, 75, 75, 230, 300], "code": [0, 37], "math": [0, 4, 11]}  # where each begins and ends


def read(shard):
    return range(*shard)


def stream(name, edges=None, **options):
    shards = itertools.pairwise(BASES[name] + edge for edge in edges or SHARDS[name])
    return Stream(list(shards), read, **{"shuffle": True, "buffer": 100, "lanes": 3} | options)


def streams(weights=WEIGHTS, size=None, names=("web", "code")):
    return Mix({name: stream(name) for name in names}, weights, size)


def first(loader, batches):
    return flat(itertools.islice(loader, batches))


def jittered(number):
    return number + random.random() + np.random.rand() + torch.rand(())


def as_tensors(shard):
    return torch.arange(*shard)


def test_an_endless_mix_has_right_shares_and_whole_laps_with_any_batch_size():
    examples = first(Loader(streams(), 500, seed=0), 6)
    assert worst_miss([each >= BASES["web"] for each in examples], np.array([[0.3, 0.7]])) < 1 + 1e-6
    assert_laps(of_source(examples, "web"), 300)
    assert_laps(of_source(examples, "code"), 37)
    assert first(Loader(streams(), 7, shuffle=True, seed=0), 100) == examples[:700]
    assert first(Loader(streams(), 500, seed=1), 1) != examples[:500]
    with pytest.raises(TypeError, match="endless"):
        len(Loader(streams()))


def test_the_order_is_pinned():
    examples = first(Loader(streams(), 100, seed=7), 10)
    assert examples[:6] + examples[500:503] + examples[-3:] == [
        20293,
        14,
        20244,
        20295,
        9,
        20243,
        20088,
        12,
        20122,
        20158,
        15,
        20164,
    ]


@pytest.mark.parametrize("drop_last", [False, True])
def test_laps_go_on_across_epochs_also_of_unshuffled_streams_and_indexed_sources(drop_last):
    unshuffled = Stream([(0, 37)], read)
    sources = {"web": stream("web"), "code": unshuffled, "math": range(10_000, 10_011)}
    loader = Loader(
        Mix(sources, [(0, {"web": 1}), (20, {"web": 3, "code": 2, "math": 1})], 103), 16, drop_last=drop_last
    )
    epochs = [flat(loader) for _ in range(8)]
    assert {len(epoch) for epoch in epochs} == {96 if drop_last else 103}
    assert len(loader) == (6 if drop_last else 7)
    assert all(min(epoch[:20]) >= BASES["web"] for epoch in epochs)
    for name, edges in SHARDS.items():
        assert_laps(of_source(itertools.chain(*epochs), name), edges[-1])
    assert list(unshuffled) == list(range(37))


@pytest.mark.slow
@pytest.mark.parametrize("method", [each for each in METHODS if each != "forkserver"])
def test_workers_change_no_batch(method):
    tensors = Stream([(0, 20), (20, 37)], as_tensors, transform=jittered)
    mix = Mix(
        {"web": stream("web", transform=jittered), "code": tensors, "math": torch.rand(5)}, WEIGHTS | {"math": 0.1}, 500
    )
    alone = Loader(mix, 48, seed=0)
    expected = [flat(alone), flat(alone)]
    for workers in (1, 3, "auto") if method == "fork" else (1,):
        options = {"num_workers": workers, "multiprocessing_context": method, "persistent_workers": True}
        with Loader(mix, 48, seed=0, **options) as many:
            assert [flat(many), flat(many)] == expected


def test_it_resumes_after_any_batch_and_opens_no_finished_shard():
    opened = []
    web = Stream(
        [(k, k + 50) for k in range(0, 1000, 50)], lambda shard: opened.append(shard) or read(shard), buffer=70
    )
    mix = Mix({"web": web, "code": stream("code")}, WEIGHTS, 1000)
    loader = Loader(mix, 90)
    steps = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    for (_, state), (batch, _) in itertools.pairwise(steps):
        resumed = Loader(mix, 90)
        resumed.load_state_dict(state)
        opened.clear()
        assert first(resumed, 1) == batch
        assert len(opened) <= 7


def test_a_copy_goes_on_by_itself():
    loader = Loader(pickle.loads(pickle.dumps(streams(size=50))), 10)
    list(loader)
    assert flat(copy.copy(loader)) == flat(loader)


@pytest.mark.parametrize("stop", [3, 7])
def test_a_stopped_run_goes_on_with_the_same_examples_on_other_workers(stop):
    expected = trained_on(streams(size=64), epochs=3, run_dir=None)
    begun = trained_on(streams(size=64), epochs=3, stop=stop, loader={"num_workers": 2})
    assert begun + trained_on(streams(size=64), epochs=3) == expected


def test_each_source_goes_on_where_it_was_through_any_accepted_changes():
    draw = random.Random(1)
    examples, step = [], 0
    for _ in range(12):
        names = draw.sample(list(SHARDS), draw.randint(1, 3))
        mix = streams({name: draw.random() for name in names}, draw.choice([None, 150, 277]), names)
        step += draw.randint(1, 9)
        examples += trained_on(mix, draw.choice([9, 40]), stop=step, epochs=99, accept_changes=["train"])
    for name in SHARDS:
        rows = of_source(examples, name)
        assert len(rows) > SHARDS[name][-1]
        assert rows == of_source(flat(Loader(streams({name: 1}, len(rows), [name]), 50, seed=0)), name)


@pytest.mark.parametrize("mix", [numbers, streams])
def test_in_a_fork_with_other_weights_each_source_goes_on_from_the_parents_step(mix):
    parent = trained_on(mix(WEIGHTS, 900), keep_every=20)
    assert trained_on(mix(WEIGHTS, 900), run_dir="skip", start_from=treadle.Fork("run", 20, 3)) == parent[230:]
    fork = trained_on(mix({"web": 4, "code": 1}, 400), 25, run_dir="fork", start_from=treadle.Fork("run", 20))
    assert of_source(fork, "web") == of_source(parent, "web")[140:300]
    assert of_source(fork, "code") == of_source(parent, "code")[60:100]


@pytest.mark.parametrize("stop", [1, 5, 16])
def test_a_lap_goes_on_among_other_shards(stop):
    def mix(edges, **options):
        return Mix({"web": stream("web", edges, **options)}, {"web": 1})

    before = of_source(trained_on(mix([0, 70, 75, 230, 300]), stop=stop), "web")
    changed = mix([70, 75, 230, 300, 340], lanes=2)
    with pytest.raises(ResumeError, match=r"sources\.web\.shards"):
        trained_on(changed)
    after = trained_on(changed, stop=stop + 1, accept_changes=["train"]) + trained_on(changed, stop=60)
    left = set(range(70, 340)) - set(before)
    assert sorted(of_source(after, "web")[: len(left)]) == sorted(left)
    assert sorted(of_source(after, "web")[len(left) :][:270]) == list(range(70, 340))


def test_validation_scores_the_same_examples_each_time():
    valid = Loader(streams(size=30), 8, seed=0, batch_transform=torch.Tensor.double)
    history = trainer_for(Weight(1), lr=0.0).fit([torch.ones(1)], valid, epochs=3)
    assert history["valid_loss"] == pytest.approx([np.mean(flat(Loader(streams(size=30), 30, seed=0)))] * 3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_dataloader_gives_each_example_once(workers):
    examples = flat(DataLoader(streams({"web": 1, "code": 0}, size=300), 10, num_workers=workers))
    assert sorted(of_source(examples, "web")) == list(range(300))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_that_fails_does_so_at_the_same_batch_on_any_workers(workers):
    def broken(shard):
        yield from range(500)
        raise ValueError("not JSON")

    mix = Mix({"a": Stream(["a.jsonl"], broken, buffer=100), "b": [7]}, {"a": 1, "b": 1})
    batches = []
    with pytest.raises(DataError, match=r"record 500 of shard a\.jsonl failed with ValueError: not JSON"):
        batches.extend(Loader(mix, 20, num_workers=workers))
    assert len(batches) == 36  # 364 records: the run after them reads the last chunk ahead


@pytest.mark.parametrize("workers", [0, 1])
def test_a_record_that_cannot_be_transformed_is_named_and_can_be_skipped(workers):
    mix = Mix({"code": stream("code", transform=lambda row: 1 // (row != 5) * row)}, {"code": 1}, 37)
    loader = Loader(mix, 10, num_workers=workers, on_error="skip")
    with pytest.warns(treadle.TreadleWarning, match="examples-skipped"):
        assert sorted(flat(loader)) == [row for row in range(37) if row != 5]
    assert [each.key for each in loader.skipped] == [("code", (0, 37), 5)]


def test_records_that_cannot_be_pickled_need_no_workers():
    mix = Mix({"a": Stream([3], lambda n: [threading.Lock()] * n, transform=lambda _: 1)}, {"a": 1}, 4)
    assert flat(Loader(mix, 2)) == [1] * 4
    with pytest.raises(DataError, match=r"cannot pass record \(a lock\) of source 'a' between workers"):
        list(Loader(mix, 2, num_workers=1))


def test_a_worker_that_dies_is_reported_with_its_shard():
    mix = Mix({"a": Stream(["fatal.gz"], lambda _: os._exit(3)), "b": [1]}, {"a": 1, "b": 1})
    with pytest.raises(DataError, match=r"exit code 3 while reading shard fatal\.gz"):
        first(Loader(mix, 2, num_workers=1), 1)


def test_an_empty_source_is_an_error_unless_it_has_no_weight():
    sources = {"a": Stream([(0, 0)], read), "b": [1]}
    assert first(Loader(Mix(sources, {"a": 0, "b": 1}), 2), 1) == [1, 1]
    with pytest.raises(DataError, match="source 'a' gave no records"):
        first(Loader(Mix(sources, {"a": 1, "b": 1}), 2), 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "streams"])
def test_check_and_profile_read_a_mix(kind):
    def job():
        inputs = torch.randn(300, 4)
        rows = Arrays(inputs, (inputs.sum(1) > 0).long())
        other = Stream([range(100)], lambda shard: map(rows.__getitem__, shard)) if kind == "streams" else rows
        trainer = trainer_for(noisy_model(), torch.nn.CrossEntropyLoss(), lr=0.1)
        return treadle.Job(trainer, Loader(Mix({"a": rows, "b": other}, {"a": 1, "b": 2}, 2000), 16), steps=50)

    assert treadle.check(job(), seconds=600).findings == []
    assert "Loader alone, 0 workers" in str(treadle.profile(job(), seconds=0.2))


def test_what_needs_an_index_is_refused():
    class Mine(Mix):
        pass

    refused = {
        "sampler needs a dataset that is read by index": lambda: Loader(streams(size=9), sampler=[0]),
        "Predict on each source": lambda: trainer_for(Weight()).predict(Loader(streams())),
        "Pack each source": lambda: pack(streams(), "pack"),
        "a subclass of Mix cannot have Streams": lambda: Mine(streams().sources, WEIGHTS),
    }
    for message, call in refused.items():
        with pytest.raises(ConfigError, match=message):
            call()
