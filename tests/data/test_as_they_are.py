"""Hugging Face datasets and NumPy memory maps, without a wrapper."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.helpers import METHODS, Weight, assert_equal, trainer_for
from treadle import Loader
from treadle.data import Arrays, Pad, pack, split
from treadle.data.loader import pipeline_of


def hugging_face(**columns):
    import datasets

    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_dataset_gives_dataloaders_batches(kind, workers):
    dataset = hugging_face(x=[[k, 0.5] for k in range(7)], label=range(7), text=list("abcdefg")).with_format(kind)
    assert_equal(list(Loader(dataset, 3, num_workers=workers)), list(DataLoader(dataset, 3)))


def test_it_is_read_a_batch_at_a_time_also_after_a_split():
    sizes = []
    dataset = hugging_face(label=[0] * 15 + [1] * 5).with_transform(
        lambda rows: sizes.append(len(rows["label"])) or rows
    )
    train, valid = split(dataset, stratify=True)
    assert [int(sum(batch["label"].sum() for batch in Loader(part, 8))) for part in (train, valid)] == [4, 1]
    assert sizes == [8, 8, 4]


@pytest.mark.parametrize("method", METHODS)
def test_one_on_disk_pads_and_packs(method):
    import datasets

    hugging_face(ids=[[1], [2, 3], [4, 5, 6]]).save_to_disk("saved")
    dataset, options = (
        datasets.load_from_disk("saved"),
        {"collate_fn": Pad({"ids": 0}), "multiprocessing_context": method},
    )
    batch = next(iter(Loader(dataset, 3, num_workers=1, **options)))
    assert batch["ids"].tolist() == [[1, 0, 0], [2, 3, 0], [4, 5, 6]]
    assert_equal(next(iter(Loader(pack(dataset, "pack"), 3, **options))), batch)


def test_other_rows_are_refused_on_resuming():
    def run(values):
        trainer = trainer_for(Weight(), step=lambda model, batch: model(batch["x"]).mean())
        trainer.fit(Loader(hugging_face(x=values)), epochs=1, run_dir="run")

    run([1.0, 2.0])
    run([1.0, 2.0])
    with pytest.raises(treadle.ResumeError, match=r"train\.values"):
        run([1.0, 3.0])


@pytest.mark.parametrize("shape", [(7,), (7, 2)])
def test_a_memory_map_or_a_tensor_is_read_a_batch_at_a_time(shape):
    np.save("x.npy", np.random.rand(*shape))
    for dataset in (np.load("x.npy", mmap_mode="r"), torch.rand(shape)):
        loader = Loader(dataset, 3)
        assert_equal(list(loader), list(torch.tensor(np.asarray(dataset)).split(3)))
        assert not pipeline_of(loader).fetcher.runs_user_code


@pytest.mark.parametrize("method", METHODS)
def test_workers_map_the_file_and_get_no_copy_of_it(method):
    np.save("x.npy", np.arange(40.0).reshape(10, 4))
    mapped = np.load("x.npy", mmap_mode="r")
    dataset = Arrays(mapped[2:8], mapped[7:1:-1, 1])
    with Loader(dataset, 6, num_workers=1, persistent_workers=True, multiprocessing_context=method) as loader:
        assert_equal(list(loader), list(Loader(dataset, 6)))
        np.load(Path("x.npy"), mmap_mode="r+")[2] = -1
        rows, column = next(iter(loader))
    assert (rows[0].tolist(), column.tolist()) == ([-1] * 4, [29, 25, 21, 17, 13, -1])
