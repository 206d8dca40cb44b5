import contextlib
import copy
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset

import treadle
from tests.diagnose.jobs import CHEAP, HEALTHY, PLANTED, Apply, Mapped, Spare, jittered, job, mlp, points
from tests.helpers import ROOT, Weight, trainer_for
from treadle import Loader
from treadle.data import Arrays, ImageFolder
from treadle.diagnose.check import CODES


def codes(made, **options):
    return [finding.code for finding in treadle.check(made, seconds=600, **options).findings]


@pytest.mark.parametrize(("code", "make"), PLANTED)
def test_a_planted_mistake_is_found(code, make):
    found = codes(make())
    effects = {"cannot-overfit", "no-gradient", "unshuffled", "schedule-length"}  # of some of the others
    assert (code in found, set(found) - {code} - effects) == (True, set()), found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_job_has_no_finding_and_gets_no_warning(kind, seed):
    treadle.seed(seed)
    made = HEALTHY[kind]()
    report = treadle.check(made, seconds=600)
    assert (report.findings, [rung.verdict for rung in report.rungs[:2]]) == ([], ["pass", "pass"])
    made.fit(epochs=1)


@pytest.mark.parametrize(("code", "make"), CHEAP)
def test_fit_warns_of_a_cheap_one_once_unless_its_code_is_silenced(code, make):
    def warned(silenced):
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", rf"\[{silenced}\]")
            with contextlib.suppress(IndexError, ValueError, treadle.NonFiniteError):  # which the mistake leads to
                make().fit()
        return [each.message.code for each in caught if isinstance(each.message, treadle.TreadleWarning)]

    assert (warned("none").count(code), warned(code).count(code)) == (1, 0)


def test_each_code_is_planted_and_documented():
    documented = re.findall(r"(?m)^\| `([a-z-]+)` \|", (ROOT / "docs/check.md").read_text("utf-8"))
    assert set(CODES) == {code for code, _ in PLANTED} == set(documented)


def test_the_first_rung_gives_each_groups_norm_before_and_after(capsys):
    model = nn.Sequential(Weight(3), Weight(4))
    optimizer = torch.optim.SGD([{"params": [model[0].w]}, {"params": [model[1].w], "lr": 0.5}], lr=0.25)
    trainer = trainer_for(model, optimizer=optimizer)
    groups = treadle.check(treadle.Job(trainer, [torch.ones(2)])).as_dict()["groups"]
    assert groups == [
        {"lr": 0.25, "before": 3, "after": 2, "change": 1},
        {"lr": 0.5, "before": 4, "after": 2.5, "change": 1.5},
    ]
    assert "norm 3 to 2" in capsys.readouterr().out


def test_a_finding_names_its_culprit_and_can_be_ignored():
    assert '"spare.weight", "spare.bias"' in treadle.check(job(Spare())).findings[0].message
    assert codes(job(Spare()), ignore=["no-gradient"]) == []
    with pytest.raises(treadle.ConfigError, match="no finding's code"):
        treadle.check(job(), ignore="gradient")


def test_a_huge_dataset_is_sampled_and_its_leak_still_shows():
    reads = []

    class Huge(torch.utils.data.Dataset):
        def __init__(self, length):
            self.length = length

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            reads.append(index)
            x = torch.randn(10, generator=torch.Generator().manual_seed(index))
            return x, x[:4].argmax()

    made = job(train=lambda _: Loader(Huge(10**9), 16, shuffle=True), valid=lambda _: Loader(Huge(10**7), 16))
    assert (codes(made), len(reads) < 10_000) == (["leak"], True)


def test_files_in_both_sets_are_a_leak_however_they_are_augmented(tmp_path):
    for number in range(20):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (number, 0, 99 * (number % 2))).save(f"{number % 2}/{number}.png")
    made = job(nn.Sequential(nn.Flatten(), Apply(lambda x: x / 255), mlp(inputs=12)))
    made.train = Loader(ImageFolder(".", lambda image: image + torch.rand(())), 4, shuffle=True)
    made.valid = Loader(ImageFolder(tmp_path), 4)
    assert codes(made) == ["leak"]


class Held(torch.utils.data.Dataset):
    """Like torchvision's sets: each has its own copy of the data, or a list of files, and a transform."""

    def __init__(self, data, targets, transform):
        self.data, self.targets, self.transform = copy.deepcopy(data), targets.tolist(), transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x = self.data[index]
        return self.transform(torch.load(x) if isinstance(x, str) else x), self.targets[index]


def in_files(x, folder):
    Path(folder).mkdir(exist_ok=True)
    return [torch.save(row.clone(), path := f"{folder}/{number}.pt") or path for number, row in enumerate(x)]


def findings_in(train, valid):
    return codes(job(train=lambda _: Loader(train, 16, shuffle=True), valid=lambda _: Loader(valid, 16)))


def packed(x, y):
    treadle.data.pack(Arrays(x, y), "pack", progress=False)
    return lambda transform: treadle.data.Packed("pack", lambda example: (transform(example[0]), example[1]))


# From the data, a function that makes the whole dataset with a transform.
ORIGINS = {
    "arrays": lambda x, y: functools.partial(Held, x, y),
    "files": lambda x, y: functools.partial(Held, in_files(x, "all"), y),
    "wrapped": lambda x, y: functools.partial(Mapped, Arrays(x, y)),
    "wrapped copies": lambda x, y: lambda transform: Mapped(Arrays(x.clone(), y.clone()), transform),
    "packed": packed,
}


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize(("first_valid", "expected"), [(79, ["leak"]), (80, [])])
def test_rows_in_both_sets_are_a_leak_though_one_is_augmented(origin, first_valid, expected):
    whole, rows = ORIGINS[origin](*points(100)), torch.randperm(100)
    train, valid = Subset(whole(jittered), rows[:80].tolist()), Subset(whole(torch.clone), rows[first_valid:] - 100)
    assert findings_in(train, valid) == expected


def test_sets_that_are_only_alike_are_no_leak():
    (x, y), (other, _) = points(100), points(100)
    assert findings_in(Held(x, y, jittered), Held(other, y, torch.clone)) == []
    assert findings_in(Held(in_files(x, "a"), y, jittered), Held(in_files(other, "b"), y, torch.clone)) == []
    assert findings_in(Held(x, y, jittered), Held(x, y, torch.clone)) == ["leak"]


@pytest.mark.parametrize("settings", [(0, 1), (False, True), ("train", "valid"), np.arange(2), (object(), object())])
def test_any_setting_may_choose_other_examples(settings):
    x, y = points(100)
    train, valid = Held(x, y, jittered), Held(x, y, lambda x: x.flip(0))
    train.part, valid.part = settings
    assert findings_in(train, valid) == []


def test_a_dataset_that_refers_to_another_or_to_itself_is_no_wrapper():
    train, valid = Held(*points(100), jittered), Held(*points(100), torch.clone)
    train.valid, valid.train, train.everything = valid, train, Subset(train, range(100))
    assert findings_in(train, valid) == []


def test_keys_need_not_be_rows():
    class Pairs(Held):
        def __getitem__(self, pair):
            return self.data[pair].mean(0), self.targets[pair[0]]

    data = Pairs(*points(100), None)
    assert findings_in(*(Subset(data, list(torch.randint(50, (96, 2)) + first)) for first in (0, 50))) == []


def test_too_little_time_gives_no_verdict_rather_than_a_false_one():
    report = treadle.check(job(lr=1e-5), seconds=1e-6)
    assert (report.findings, report.rungs[1].verdict in ("pass", "unclear")) == ([], True)


@pytest.mark.gpu
def test_a_label_out_of_range_leaves_the_accelerator_usable():
    from tests.diagnose.jobs import changed

    assert codes(changed(lambda x, y: (x, y + 1), device="auto")) == ["label-range"]
    assert codes(job(device="auto")) == []
