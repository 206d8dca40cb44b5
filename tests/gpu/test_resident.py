"""Data that is on the device gives the CPU's batches and the CPU's run, and no step waits for it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import RandomSampler, StackDataset, Subset, TensorDataset

import treadle
from tests.gpu.waits import waits_by_step, watching
from tests.helpers import Hooks, assert_close, assert_equal, finished, next_draws, stop_at, trainer_for, workers_alive
from treadle import Loader
from treadle.core.batch import leaves_of, map_tensors
from treadle.data import Arrays, ByLength, Normalize, RandomCrop, RandomFlip, Weighted
from treadle.data.fingerprint import fingerprint


@pytest.fixture
def watch(device):
    treadle.seed(0, deterministic=True)
    with watching(device) as watch:
        yield watch
    treadle.seed(0)


def tensors(size=22):
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(3, (size,), generator=generator)
    labels[::3] = -100  # so that a wrong count gives another update
    return torch.randint(256, (size, 2, 6, 6), dtype=torch.uint8, generator=generator), labels


def augment():
    return nn.Sequential(RandomCrop(6, 1), RandomFlip(), Normalize([0.5, 0.4], [0.3, 0.2]))


def on_cpu(batches):
    return map_tensors(torch.Tensor.cpu, batches)


DATASETS = {
    "Arrays": Arrays,
    "named": lambda x, y: Arrays(image=x, label=y),
    "TensorDataset": TensorDataset,
    "StackDataset": lambda x, y: StackDataset(image=x, label=y),
    "bare": lambda x, _: x,
    "Subsets": lambda x, y: Subset(Subset(Arrays(x, y), range(21, 2, -1)), [7, 1, 18, -2, 4, 4, 0, 11, 9]),
    "split": lambda x, y: treadle.data.split(Arrays(x, y), stratify=True)[0],
}
ORDERS = {
    "in order": lambda _: {"batch_size": 4},
    "shuffled": lambda _: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "weighted": lambda size: {"batch_size": 4, "sampler": Weighted(range(size))},
    "torch's": lambda size: {"batch_size": 4, "sampler": RandomSampler(range(size))},
    "batch_sampler": lambda size: {"batch_sampler": ByLength([1 + k % 4 for k in range(size)], max_tokens=6)},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", DATASETS)
def test_the_batches_are_the_cpus_and_are_made_without_a_wait(watch, kind, order):
    def loader(*fields):
        dataset = DATASETS[kind](*fields)
        return Loader(dataset, **ORDERS[order](len(dataset)), seed=3, batch_transform=augment())

    plain, resident = loader(*tensors()), loader(*map(watch.put, tensors()))
    before = watch.waits
    batches = [*resident, *resident]
    assert watch.waits == before
    assert not any(leaf.is_cpu for _, leaf in leaves_of(batches))
    assert_equal(on_cpu(batches), [*plain, *plain])
    assert fingerprint(resident.dataset) == fingerprint(plain.dataset)


def test_fields_on_the_host_stay_there_and_are_not_pinned(watch):
    x, y = tensors()
    batches = list(Loader(Arrays(watch.put(x), y, y.numpy()), 4, True, seed=0, pin_memory=True))
    assert [field.is_cpu and not field.is_pinned() for field in batches[0]] == [False, True, True]
    assert_equal(on_cpu(batches), list(Loader(Arrays(x, y, y), 4, True, seed=0)))


@pytest.mark.parametrize("workers", [2, "auto"])
def test_no_worker_starts_and_the_callers_draws_go_on(watch, workers):
    dataset = Arrays(*map(watch.put, tensors()))
    loader = Loader(dataset, 4, num_workers=workers, timeout=5, seed=0, batch_transform=augment())
    treadle.seed(1)
    expected = next_draws()
    treadle.seed(1)
    assert [(workers_alive(), loader.chosen_workers) for _ in loader] == [([], 0)] * 6
    assert next_draws() == expected


def test_a_loader_continues_from_the_cpus_position_and_so_do_its_copies(watch):
    plain = Loader(Arrays(*tensors()), 4, True, batch_transform=augment())
    resident = Loader(Arrays(*map(watch.put, tensors())), 4, True, batch_transform=augment())
    rest = iter(plain)
    next(rest), next(rest)
    resident.load_state_dict(plain.state_dict())
    expected = list(rest)
    for each in (copy.copy(resident), pickle.loads(pickle.dumps(resident)), resident):
        assert_equal(on_cpu(list(each)), expected)


def job(watch, x, y, *, transform=None, **options):
    treadle.seed(0, deterministic=True)
    model = watch.put(nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 3)))
    loss_fn = watch.put(nn.CrossEntropyLoss(options.pop("weight", None)))
    trainer = trainer_for(model, loss_fn, lr=0.01, device=watch.device, **options)
    train = Loader(Arrays(x, y), 4, True, seed=0, batch_transform=transform or augment())
    valid = Loader(Arrays(x, y), 8, batch_transform=augment().eval())
    return treadle.Job(trainer, train, valid, epochs=2)


OPTIONS = [({}, 1), ({"accumulate": 2}, 2), ({"micro_batch": 2}, 2), ({"weight": torch.tensor([1.0, 2.0, 5.0])}, 1)]


@pytest.mark.parametrize(("options", "passes"), OPTIONS)
def test_no_step_waits_for_the_count_of_the_labels(watch, options, passes):
    x, y = tensors(64)
    made = job(watch, watch.put(x), watch.put(y.clamp(min=0)), **options)
    assert waits_by_step(watch, made.trainer, made.train, passes=passes, steps=6) == [0] * 4


@pytest.mark.parametrize("options", [options for options, _ in OPTIONS])
@pytest.mark.parametrize("begins_on_device", [False, True])
def test_a_run_whose_data_moves_in_mid_epoch_is_the_same_run(watch, options, begins_on_device):
    plain, resident = tensors(), list(map(watch.put, tensors()))
    first, second = (resident, plain) if begins_on_device else (plain, resident)
    job(watch, *first, callbacks=[stop_at(2)], **options).fit(run_dir="run")
    assert_equal(finished(job(watch, *second, **options), run_dir="run"), finished(job(watch, *plain, **options)))


def masked_in_place(batch):
    batch[1][0] = -100
    return augment()(batch)


def without_the_first(batch):
    return [augment()(batch[0][1:]), batch[1][1:]]


@pytest.mark.parametrize("transform", [masked_in_place, without_the_first])
def test_labels_that_the_transform_changes_are_counted_as_they_are(watch, transform):
    def run(put):
        return finished(job(watch, *map(put, tensors()), transform=transform, accumulate=2))

    assert_equal(run(watch.put), run(torch.clone))


def test_labels_that_a_callback_changes_are_counted_as_they_are(watch):
    def run(put):
        x, y = map(put, tensors())
        relabel = Hooks(on_step=lambda *_: y.clamp_(min=0))
        return finished(job(watch, x, y, accumulate=2, callbacks=[relabel]))

    assert_equal(run(watch.put), run(torch.clone))


def test_evaluating_and_predicting_give_what_the_cpus_data_gives(watch):
    def results(put):
        made = job(watch, *map(put, tensors()))
        with torch.inference_mode():
            batch = next(iter(made.valid))
        return made.trainer.evaluate(made.valid), on_cpu([made.trainer.predict(made.valid), batch])

    assert_close(results(watch.put), results(torch.clone))
