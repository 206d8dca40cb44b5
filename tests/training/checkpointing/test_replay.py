"""Resuming data that is replayed: the check of where the replay ends, its progress, and Hugging Face streams."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import treadle
from tests.helpers import checkpoints, on_purpose
from tests.training.checkpointing.examples_seen import examples_seen
from treadle import Loader

pytestmark = on_purpose("unshuffled")


def inexact(match=r"inexact-resume.*treadle\.(data\.Stream|Loader)"):
    return pytest.warns(treadle.TreadleWarning, match=match)


class Listed(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def batched(dataset, size):
    return (torch.tensor(dataset.examples[k : k + size]) for k in range(0, len(dataset.examples), size))


@pytest.mark.parametrize("kind", [Loader, DataLoader, batched])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_replay_that_ends_at_another_batch_warns(kind, accumulate):
    numbers = list(range(40))
    examples_seen(kind(Listed(numbers), 4), accumulate=accumulate, stop=4 // accumulate)
    with inexact():
        examples_seen(kind(Listed([*numbers[:15], 99, *numbers[15:]]), 4), accumulate=accumulate)


def test_a_replay_that_ends_too_soon_warns():
    examples_seen(Loader(Listed(range(40)), 4), stop=5)
    with inexact("ended after 2 batches"):
        examples_seen(Loader(Listed(range(8)), 4))


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_loader_whose_sampler_has_a_private_generator_warns(kind):
    def loader(entropy):
        class Sampler:
            def __iter__(self):
                return iter(random.Random(entropy).sample(range(40), 40))

        return kind(range(40), 4, sampler=Sampler())

    seen = examples_seen(loader(1), stop=3) + examples_seen(loader(1), stop=5)
    assert seen == random.Random(1).sample(range(40), 20)
    with inexact("inexact-resume.*generator of its own"):
        examples_seen(loader(2))


def test_a_batch_sampler_that_hides_its_new_size_warns():
    def loader(size):
        class Batches:
            def __iter__(self):
                return (range(first, first + size) for first in range(0, 40, size))

        return Loader(range(40), batch_sampler=Batches())

    examples_seen(loader(8), stop=2)
    with inexact("inexact-resume.*sampler has changed"):
        examples_seen(loader(4))


@pytest.mark.parametrize("example", [str, lambda k: np.full(5000, k), lambda k: {"text": f"a/b {k} </p>"}])
def test_a_loader_checks_its_replay_outside_fit_too(example):
    def loader(numbers):
        return Loader(Listed([example(k) for k in numbers]), 2, collate_fn=list)

    first = loader([0, 1, 2, 3])
    next(iter(first))
    same, other = loader([0, 1, 2, 3]), loader([0, 2, 1, 3])
    same.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict())
    assert len(list(same)) == 1
    with inexact():
        list(other)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_step_that_changes_its_batch_in_place_causes_no_warning(kind):
    def run(**options):
        data = Listed([{"id": k} for k in range(40)])
        return examples_seen(kind(data, 4), ids=lambda batch: batch.pop("id").neg_(), **options)

    assert run(stop=3) + run(stop=5) + run() == [-k for k in range(40)]


def test_a_long_replay_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("treadle.data.readers.replay.FIRST_NOTE_AFTER", 0)
    monkeypatch.setattr("treadle.data.readers.replay.BETWEEN_NOTES", 0)
    examples_seen(DataLoader(range(40), 4), stop=3)
    examples_seen(DataLoader(range(40), 4), progress=True)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Replaying")]
    assert [line.partition(": ")[2][:12] for line in lines] == ["batch 1 of 3", "batch 2 of 3", "batch 3 of 3"]
    assert "treadle.Loader" in lines[0]


def test_a_loader_that_seeks_says_nothing_of_a_replay(capsys):
    examples_seen(Loader(range(40), 4), stop=3)
    examples_seen(Loader(range(40), 4), progress=True)
    assert "eplay" not in capsys.readouterr().out


def tar_shards(folder):
    webdataset = pytest.importorskip("webdataset")
    Path(folder).mkdir()
    for shard in range(4):
        with webdataset.TarWriter(f"{folder}/{shard}.tar") as writer:
            for number in range(40 * shard, 40 * shard + 40):
                writer.write({"__key__": f"{number:04}", "cls": number})


def web_examples(folder, seed, kind, **options):
    import webdataset

    shards = webdataset.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=False).shuffle(50, seed=seed).decode()
    return examples_seen(kind(shards, 16), ids=lambda batch: batch["cls"], **options)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_webdataset_that_shuffles_by_the_clock_warns(kind):
    tar_shards("tars")
    web_examples("tars", None, kind, stop=5)
    with inexact():
        web_examples("tars", None, kind)


def test_a_seeded_webdataset_resumes_without_a_warning_from_another_folder():
    tar_shards("tars")
    seen = web_examples("tars", 1, Loader, stop=5)
    shutil.move("tars", "moved")
    assert sorted(seen + web_examples("moved", 1, Loader)) == list(range(160))


@pytest.fixture
def stream(monkeypatch, tmp_path):
    """A function from files to a Hugging Face stream of their rows."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for number, name in enumerate(["a/train.jsonl", "a/more.jsonl", "b/train.jsonl"]):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps({"id": 100 * (number + 1) + row}) + "\n" for row in range(40)))
    options = {"split": "train", "streaming": True, "cache_dir": tmp_path / "cache"}
    return lambda *files: datasets.load_dataset("json", data_files=list(files), **options)


def rows_seen(dataset, **options):
    return examples_seen(Loader(dataset, 4), ids=lambda batch: batch["id"], **options)


def mixed(stream, weight):
    import datasets

    parts = [stream("a/train.jsonl"), stream("a/more.jsonl")]
    return datasets.interleave_datasets(parts, [weight, 1 - weight], seed=0)


class Named(torch.utils.data.IterableDataset):
    def __init__(self, **sources):
        self.sources = sources

    def __iter__(self):
        return (row for source in self.sources.values() for row in source)


def in_memory(first):
    import datasets

    return datasets.Dataset.from_dict({"id": range(first, first + 40)}).to_iterable_dataset(2)


def rows_from(first):
    yield from ({"id": row} for row in range(first, first + 40))


def generated(first):
    import datasets

    return datasets.IterableDataset.from_generator(rows_from, gen_kwargs={"first": first})


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda stream, file: stream(file), "a/train.jsonl", "a/more.jsonl"),
        (lambda stream, file: stream(file).map(dict), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, file: stream(file).shuffle(seed=0), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, file: Listed(stream(file)), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, file: ChainDataset([stream(file)]), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, file: Listed(Listed(stream(file))), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, file: Named(web=stream(file)), "a/train.jsonl", "b/train.jsonl"),
        (lambda stream, step: stream(*["a/train.jsonl", "a/more.jsonl"][::step]), 1, -1),
        (lambda stream, rows: stream("a/train.jsonl").skip(rows), 1, 2),
        (lambda stream, first: in_memory(first), 0, 1),
        (lambda stream, first: generated(first), 0, 1),
        (lambda stream, is_mapped: in_memory(0).map(dict) if is_mapped else in_memory(0), False, True),
        (lambda stream, size: in_memory(0).batch(size).map(lambda rows: {"id": rows["id"][0]}), 2, 1),
        (mixed, 0.5, 0.9),
    ],
)
def test_a_hugging_face_stream_of_other_rows_is_refused(stream, make, one, other):
    seen = rows_seen(make(stream, one), stop=3)
    with pytest.raises(treadle.ResumeError, match=r"(?s)train\.(files|mixing|operations).*the epoch restarts"):
        rows_seen(make(stream, other))
    assert seen + rows_seen(make(stream, one)) == rows_seen(make(stream, one), run_dir=None)


def test_a_hugging_face_stream_may_move_to_another_folder(stream):
    seen = rows_seen(stream("a/train.jsonl", "a/more.jsonl"), stop=3)
    shutil.move("a", "moved")
    assert seen + rows_seen(stream("moved/train.jsonl", "moved/more.jsonl")) == [*range(100, 140), *range(200, 240)]


def test_a_checkpoint_without_the_fingerprint_of_a_stream_resumes(stream):
    seen = rows_seen(stream("a/train.jsonl"), stop=3)
    checkpoint = torch.load(checkpoints("run")[-1], weights_only=True)
    del checkpoint["experiment"]["train.files.streamed"], checkpoint["experiment"]["train.mixing"]
    torch.save(checkpoint, checkpoints("run")[-1])
    assert seen + rows_seen(stream("a/train.jsonl")) == list(range(100, 140))


@pytest.mark.parametrize("batching", [lambda rows: Loader(rows, 4), lambda rows: rows.batch(4)])
def test_a_shuffled_hugging_face_stream_says_that_it_replays_and_how_to_avoid_it(stream, batching, capsys):
    def run(**options):
        rows = stream("a/train.jsonl").shuffle(seed=0, buffer_size=8).map(dict)
        return examples_seen(batching(rows), ids=lambda batch: batch["id"], **options)

    assert sorted(run(stop=3) + run()) == list(range(100, 140))
    assert "replayed up to batch 3. To avoid that, leave out .shuffle()" in capsys.readouterr().out


class PassingOnState(Listed):
    def state_dict(self):
        return self.examples.state_dict()

    def load_state_dict(self, state):
        self.examples.load_state_dict(state)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_wrapper_that_saves_only_a_shuffled_streams_state_is_warned_of(stream, is_nested):
    def wrapped():
        inner = PassingOnState(stream("a/train.jsonl").shuffle(seed=0, buffer_size=8))
        return PassingOnState(inner) if is_nested else inner

    rows_seen(wrapped(), stop=3)
    with inexact("inexact-resume.*shuffle buffer"):
        rows_seen(wrapped())


def test_a_loader_warns_of_a_state_that_counts_batches_of_another_size():
    loader = Loader(range(32), 8)
    batches = iter(loader)
    next(batches)
    Loader(range(32), 8).load_state_dict(loader.state_dict())
    with inexact("counts batches of 8.*batch_size is 4"):
        Loader(range(32), 4).load_state_dict(loader.state_dict())
    list(batches)
    Loader(range(32), 4).load_state_dict(loader.state_dict())  # between epochs, any size will do
