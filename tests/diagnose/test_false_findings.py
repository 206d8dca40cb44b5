"""Healthy jobs that look like mistakes, each beside the mistake that it looks like."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset, IterableDataset

import treadle
from tests.diagnose.jobs import Mapped, jittered, job, mlp, points, step_of
from tests.helpers import trainer_for
from treadle import Loader

OF_DATA = {"unshuffled", "leak", "valid-random"}


def found(made):
    """The findings about the data: those of `check`, and those of `fit`."""
    checked = {finding.code for finding in treadle.check(made, seconds=600, quiet=True).findings}
    with warnings.catch_warnings(record=True, action="always") as caught:
        made.fit(epochs=1)
    return checked & OF_DATA, {getattr(each.message, "code", None) for each in caught} & OF_DATA


NOTHING = (set(), set())


class Windows(Dataset):
    def __init__(self):
        self.text = torch.randint(20, (5000,))

    def __len__(self):
        return 64

    def window(self, start):
        return self.text[start : start + 8], self.text[start + 1 : start + 9]

    def __getitem__(self, index):
        return self.window(int(torch.randint(4000, ())))


class EitherWindows(Windows):
    def __init__(self, is_random=True):
        super().__init__()
        self.generator = random.Random(0) if is_random else None

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        return self.window(self.generator.randrange(4000) if self.generator else index * 8)


class FlowingWindows(IterableDataset):
    def __init__(self):
        self.windows = Windows()

    def __iter__(self):
        return (self.windows[0] for _ in range(64))


def language_job(train, valid, kind=Loader):
    def step(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1])

    return treadle.Job(trainer_for(nn.Embedding(20, 20), step=step), kind(train, 8), kind(valid, 8))


@pytest.mark.parametrize("make", [Windows, EitherWindows, FlowingWindows, lambda: Mapped(Windows(), torch.clone)])
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_random_windows_need_no_shuffle_and_are_no_augmentation(make, kind):
    assert found(language_job(make(), make(), kind)) == NOTHING


def test_windows_in_order_are_unshuffled():
    assert found(language_job(EitherWindows(False), EitherWindows(False))) == ({"unshuffled"}, {"unshuffled"})


def test_looking_at_a_dataset_leaves_its_draws_alone():
    dataset = EitherWindows()
    language_job(dataset, Windows(), DataLoader).fit(epochs=1)
    expected = random.Random(0)
    for _ in range(len(dataset)):
        expected.randrange(4000)
    assert dataset.generator.getstate() == expected.getstate()


class Made(Dataset):
    """Each example is a function of a row."""

    def __init__(self, function, count=64):
        self.rows, self.function = torch.randn(count, 10), function

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.function(self.rows[index])


class Rolled(Made):
    def __getitem__(self, index):
        return self.rows[index].roll(random.randint(0, 3)), index % 4


class Synthetic(Made):
    def __getitem__(self, _):
        x = torch.randn(10)
        return x, x[:4].argmax()


def test_a_random_crop_is_still_augmentation():
    made = job(train=lambda _: Loader(Rolled(None), 8), valid=lambda _: Loader(Rolled(None), 8))
    assert found(made) == ({"unshuffled", "valid-random"}, {"unshuffled"})


def test_made_up_examples_are_no_leak():
    made = job(train=lambda _: DataLoader(Synthetic(None), 8), valid=lambda _: DataLoader(Synthetic(None), 8))
    assert found(made) == NOTHING


def contrastive(views):
    def step(model, batch):
        first, second = map(model, views(batch))
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    return {"step": step}


def two_views(x):
    return jittered(x), jittered(x)


@pytest.mark.parametrize(
    ("example", "how", "expected"),
    [
        (two_views, contrastive(lambda batch: batch), set()),
        (lambda x: (two_views(x), 0), contrastive(lambda batch: batch[0]), set()),
        (lambda x: torch.stack(two_views(x)), contrastive(lambda batch: batch.unbind(1)), set()),
        (lambda x: (jittered(x), x), {"loss_fn": nn.MSELoss()}, set()),
        (lambda x: (jittered(x), int(x.argmax())), {"step": step_of(F.cross_entropy)}, {"valid-random"}),
        (lambda x: (jittered(x),) * 2, {"step": step_of(F.mse_loss)}, {"valid-random"}),
        (lambda x: (y := x.roll(random.randrange(9)), y.square()), {"loss_fn": nn.MSELoss()}, {"valid-random"}),
    ],
)
def test_randomness_that_is_the_task_is_allowed_in_validation(example, how, expected):
    trainer = trainer_for(mlp(outputs=10), lr=0.01, **how)
    assert found(treadle.Job(trainer, Loader(Made(example), 16, True), Loader(Made(example), 16))) == (expected, set())


def test_views_may_be_made_of_a_whole_batch():
    train, valid = (Loader(Made(torch.clone), 16, shuffle, batch_transform=two_views) for shuffle in (True, False))
    assert found(treadle.Job(trainer_for(mlp(), lr=0.01, **contrastive(lambda batch: batch)), train, valid)) == NOTHING


def on_nodes(mask):
    return lambda model, graph: F.cross_entropy(model(graph["x"])[graph[mask]], graph["y"][graph[mask]])


def by_mode(model, graph):
    return on_nodes("train_mask" if model.training else "val_mask")(model, graph)


BOTH_STEPS = {"step": on_nodes("train_mask"), "eval_step": on_nodes("val_mask")}


@pytest.mark.parametrize("graphs", [1, 5])
@pytest.mark.parametrize(
    ("how", "first_valid", "expected"),
    [
        (BOTH_STEPS, 30, set()),
        ({"step": by_mode}, 30, set()),
        (BOTH_STEPS, 29, {"leak"}),
        ({"step": on_nodes("train_mask")}, 30, {"leak"}),
    ],
)
def test_a_graph_leaks_only_if_validation_scores_nodes_that_train(graphs, how, first_valid, expected):
    masks = {"train_mask": torch.arange(40) < 30, "val_mask": torch.arange(40) >= first_valid}
    data = [dict(zip("xy", points(40), strict=True)) | masks for _ in range(graphs)]
    made = treadle.Job(trainer_for(mlp(), lr=0.1, **how), Loader(data, 1, shuffle=True), Loader(data, 1))
    assert found(made) == (expected, expected)


def test_numbers_that_each_collate_fn_looks_up_are_no_leak():
    def loader(data, shuffle):
        return DataLoader(range(len(data[0])), 16, shuffle, collate_fn=lambda rows: (data[0][rows], data[1][rows]))

    assert found(job(train=lambda _: loader(points(), True), valid=lambda _: loader(points(64), False))) == NOTHING


@pytest.mark.parametrize("dropout", [0, 0.9])
def test_no_training_test_passes_without_a_fall(dropout):
    made = job(mlp(middle=[nn.Dropout(dropout)]), lr=1e-8)
    made.options["epochs"] = 10**6  # over which even this rate would add up
    assert "pass" not in [rung.verdict for rung in treadle.check(made, seconds=600).rungs[1:]]


def test_a_rate_that_starts_low_is_tried_at_its_peak():
    made = job(schedule=lambda o: treadle.per_step(LambdaLR(o, lambda step: min(1e-6 + step / 50, 1))))
    assert [rung.verdict for rung in treadle.check(made, seconds=600).rungs] == ["pass"] * 3


def test_an_optimizer_may_spend_its_first_step_on_statistics():
    class Late(torch.optim.Adam):
        has_begun = False

        def step(self):
            if self.has_begun:
                super().step()
            self.has_begun = True

    report = treadle.check(job(optimizer=lambda model: Late(model.parameters(), 0.01)), seconds=600, quiet=True)
    assert (report.findings, report.rungs[0].verdict) == ([], "pass")
