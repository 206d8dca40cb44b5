"""The worst examples that a run keeps for its report."""

import contextlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

import treadle
from tests.helpers import Crash, assert_equal, crash_at, files_in, on_disk, on_purpose, trainer_for
from treadle import Loader, Output
from treadle.data import Arrays, ImageFolder, Lines, Pad, Table, split


def analysis_of(model, valid, loss_fn=None, **options):
    """Of a model that training leaves as it is."""
    trainer = trainer_for(model, loss_fn, lr=0, **options)
    trainer.fit([next(iter(valid))], valid, epochs=1, run_dir="run")
    return json.loads(Path("run/run.json").read_bytes())["analysis"]


def assert_worst(analysis, losses, measure):
    expected = losses.detach().topk(10)
    assert analysis["measure"] == measure
    assert [each["index"] for each in analysis["worst"]] == expected.indices.tolist()
    assert [each["loss"] for each in analysis["worst"]] == pytest.approx(expected.values.tolist(), rel=1e-4)


def step_with(loss_fn):
    def step(model, batch):
        preds = model(batch[0])
        return Output(loss_fn(preds, batch[1]), preds=preds, targets=batch[1])

    return step


@pytest.mark.parametrize("micro_batch", [None, 5])
@pytest.mark.parametrize(
    "options",
    [{}, {"weight": torch.linspace(1, 2, 2000)}, {"label_smoothing": 0.1}, {"reduction": "sum", "ignore_index": 7}],
)
def test_many_classes_have_their_worst_examples_and_the_scores_keep_their_bits(options, micro_batch):
    x, y = torch.randn(50, 4), torch.randint(2000, (50,)).index_fill(0, torch.tensor([3, 4]), 7)
    model, valid, loss_fn = nn.Linear(4, 2000), Loader(Arrays(x, y), 16), nn.CrossEntropyLoss(**options)
    analysis = analysis_of(model, valid, loss_fn, micro_batch=micro_batch)
    losses = F.cross_entropy(model(x), y, reduction="none", ignore_index=loss_fn.ignore_index)
    assert_worst(analysis, losses, "cross-entropy")
    first = analysis["worst"][0]
    assert (first["target"], first["predicted"]) == (y[first["index"]], model(x)[first["index"]].argmax())
    assert analysis["confusion"] is None
    without_run = trainer_for(model, loss_fn, micro_batch=micro_batch).evaluate(valid)["loss"]
    assert json.loads(Path("run/run.json").read_bytes())["best"]["score"] == without_run


def test_many_classes_cost_no_second_pass_over_the_scores():
    def passes(**options):
        valid = [(torch.randn(64, 4), torch.arange(64))] * 3
        trainer = trainer_for(nn.Linear(4, 10_000), nn.CrossEntropyLoss())
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
            trainer.fit([(torch.randn(2, 4), torch.arange(2))], valid, epochs=1, **options)
        on_scores = [event.name for event in profiled.events() if [64, 10_000] in event.input_shapes[:1]]
        views = ("slice", "select", "squeeze", "as_strided", "detach", "resolve_", "to")
        views_and_rows = (*views, "index", "nll_loss", "cross_entropy_loss")
        return sorted(name for name in on_scores if not name.removeprefix("aten::").startswith(views_and_rows))

    assert passes(run_dir="run") == passes()
    assert passes().count("aten::log_softmax") == 3


def test_many_classes_of_a_step_function_are_measured_a_few_rows_at_a_time():
    x, y, model = torch.randn(50, 4), torch.randint(10_000, (50,)), nn.Linear(4, 10_000)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
        analysis = analysis_of(model, Loader(Arrays(x, y), 50), step=step_with(F.cross_entropy))
    assert_worst(analysis, F.cross_entropy(model(x), y, reduction="none"), "cross-entropy")
    rows = [event.input_shapes[0][0] for event in profiled.events() if event.name == "aten::log_softmax"]
    assert rows == [50, 50, 13, 13, 13, 11]  # training, the validation's loss, and the report's


def test_the_confusion_matrix_has_a_limit():
    def confusion(classes):
        batches = [(torch.randn(2, 1), torch.tensor([0, classes - 1]))]
        return trainer_for(nn.Linear(1, classes), nn.CrossEntropyLoss()).analyze(batches).confusion

    assert (confusion(4096).shape, confusion(4097)) == ((4096, 4096), None)


def squared(preds, targets):
    return (preds - targets).square().mean(1)


def binary(preds, targets):
    return -torch.where(targets > 0.5, preds.sigmoid(), 1 - preds.sigmoid()).log().mean(1)


def soft(preds, targets):
    return -(targets * preds.log_softmax(1)).sum(1)


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize(
    ("loss_fn", "to_targets", "by_hand", "measure"),
    [
        (nn.MSELoss(), torch.clone, squared, "squared error"),
        (nn.L1Loss(), torch.sigmoid, squared, "squared error"),
        (nn.BCEWithLogitsLoss(), lambda y: (y > 0).float(), binary, "binary cross-entropy"),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), lambda y: (y > 0).float(), binary, "binary cross-entropy"),
        (nn.CrossEntropyLoss(), lambda y: y.softmax(1), soft, "cross-entropy"),
    ],
)
def test_amounts_are_measured_as_suits_the_loss(loss_fn, to_targets, by_hand, measure, as_step):
    x, y, model = torch.randn(50, 4), to_targets(torch.randn(50, 3)), nn.Linear(4, 3)
    how = {"step": step_with(loss_fn)} if as_step else {"loss_fn": loss_fn}
    assert_worst(analysis_of(model, Loader(Arrays(x, y), 8), **how), by_hand(model(x), y), measure)


def test_probabilities_are_not_taken_for_scores():
    x, y, model = torch.randn(50, 4), torch.arange(50) % 3, nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    analysis = analysis_of(model, Loader(Arrays(x, y), 8), lambda p, t: F.nll_loss(p.log(), t))
    assert_worst(analysis, -model(x)[range(50), y].log(), "cross-entropy")


@pytest.mark.parametrize("one_hot", [True, False])
def test_a_tables_row_is_shown_as_it_is_in_the_file(one_hot):
    rows = [(f"{k * 0.37:.2f}".rstrip("0").rstrip("."), ["red", "<b>"][k % 2], 1234567 + k, k + 0.5) for k in range(30)]
    Path("t.csv").write_text("size,colour,year,price\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    _, valid = split(Table("t.csv", "price", standardize=True, one_hot=one_hot), 0.5)
    model = nn.Linear(len(valid.feature_names), 1)
    worst = analysis_of(model, Loader(valid, 4), nn.MSELoss())["worst"]
    assert len(worst) == 10
    for each in worst:
        size, colour, year, price = rows[valid.indices[each["index"]]]
        assert (each["input"], each["target"]) == (f"size: {size}, colour: {colour}, year: {year}", str(price))
        assert each["file"] == f"t.csv, row {year - 1234567 + 2}"  # below the header
        assert float(each["predicted"]) == pytest.approx(model(valid[each["index"]][0]).item(), abs=1e-4)


class Letters:
    def decode(self, ids):
        return "".join("_abcdefgh"[each] for each in ids)


def next_token(model, batch):
    """As Hugging Face's models do it: the labels are the inputs, and the loss shifts them."""
    scores = model(batch["input_ids"])
    loss = F.cross_entropy(scores[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    return Output(loss, count=(batch["labels"][:, 1:] >= 0).sum(), preds=scores, targets=batch["labels"])


def test_tokens_are_shifted_as_the_loss_shifts_them_and_decoded_without_their_padding():
    model, texts = nn.Embedding(9, 9), [torch.randint(1, 9, (3 + k % 7,)) for k in range(30)]
    pad = Pad({"input_ids": 0, "labels": -100}, mask="attention_mask")
    pad.tokenizer = Letters()
    valid = Loader([{"input_ids": ids, "labels": ids} for ids in texts], 9, collate_fn=pad)
    analysis = analysis_of(model, valid, step=next_token)
    assert_worst(analysis, torch.stack([F.cross_entropy(model(ids[:-1]), ids[1:]) for ids in texts]), "cross-entropy")
    for each in analysis["worst"]:
        ids = texts[each["index"]]
        expected = [Letters().decode(part) for part in (ids[:-1], ids[1:], model(ids[:-1]).argmax(1))]
        assert [each["input"], each["target"], each["predicted"]] == expected


def test_an_input_is_not_cut_to_the_length_of_a_shorter_target():
    batch = torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([[8, 7, -100, -100, -100]])
    [each] = analysis_of(nn.Embedding(9, 9), [batch], step=step_with(lambda p, t: F.cross_entropy(p[0], t[0])))["worst"]
    assert (each["input"], each["target"]) == ("1 2 3 4 5", "8 7")


@on_purpose("uncounted-padding")
def test_a_line_is_shown_as_text_and_bytes_are_decoded():
    lines = [f"line {k} é" + "x" * 500 * (k == 0) for k in range(10)]
    Path("a.txt").write_text("\n".join(lines), "utf-8")
    dataset = Lines("a.txt", lambda line: (torch.tensor([*line.encode()[:-1]]), torch.tensor([*line.encode()[1:]])))
    valid = Loader(dataset, 4, collate_fn=Pad({0: 0, 1: -100}, mask=None))
    analysis = analysis_of(nn.Embedding(256, 256), valid, lambda p, t: F.cross_entropy(p.transpose(1, 2), t))
    worst = sorted(analysis["worst"], key=lambda each: each["index"])
    assert [(each["input"], each["target"]) for each in worst[1:]] == [(line, line[1:]) for line in lines[1:]]
    assert worst[0]["input"] == lines[0][:400] + "..."


def test_pixels_are_summed_up_by_class():
    x, y, model = torch.rand(12, 1, 4, 4), torch.zeros(12, 4, 4, dtype=torch.int64), nn.Conv2d(1, 3, 1)
    y[:, 0] = 2
    analysis = analysis_of(model, Loader(Arrays(x, y), 5), nn.CrossEntropyLoss())
    assert_worst(analysis, F.cross_entropy(model(x), y, reduction="none").mean((1, 2)), "cross-entropy")
    assert analysis["worst"][0]["target"] == "75% class 0, 25% class 2"


@on_purpose("input-scale")
def test_a_stream_that_reuses_its_memory_gives_the_examples_but_no_index():
    class Reusing:
        def __iter__(self):
            batch = {"x": torch.zeros(3, 1), "y": torch.zeros(3, 1)}
            for first in (30, 0, 10, 20):
                batch["x"].copy_(torch.arange(first, first + 3.0)[:, None])
                yield batch | {"name": [f"n{first + k}" for k in range(3)]}

    def step(model, batch):
        preds = batch["x"] + 0 * model(batch["x"])
        return Output(F.mse_loss(preds, batch["y"]), preds=preds, targets=batch["y"])

    worst = analysis_of(nn.Linear(1, 1), Reusing(), step=step)["worst"]
    numbers = [32, 31, 30, 22, 21, 20, 12, 11, 10, 2]
    assert [(each["index"], each["input"]) for each in worst] == [(None, f"x: {k}\nname: n{k}") for k in numbers]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_loss_alone_tells_of_an_example_only_in_batches_of_one(batch_size):
    x, model = torch.randn(13, 2), nn.Linear(2, 1)
    analysis = analysis_of(model, Loader(list(x), batch_size))
    if batch_size == 1:
        assert_worst(analysis, model(x)[:, 0], "loss")
    else:
        assert analysis is None


def test_an_example_that_is_not_finite_is_the_worst_and_one_that_is_ignored_is_none():
    x, y = torch.randn(5, 2), torch.tensor([0, -100, 1, 1, 0])
    x[3] = math.nan
    trainer = trainer_for(nn.Linear(2, 2), nn.CrossEntropyLoss(), metrics={"right": treadle.metrics.Accuracy()})
    best = treadle.Best("valid_right", "max")
    trainer.fit([(x[:1], y[:1])], Loader(Arrays(x, y), 5), epochs=1, best=best, run_dir="run")
    first, *others = json.loads(Path("run/run.json").read_bytes())["analysis"]["worst"]
    assert (first["index"], first["loss"], {each["index"] for each in others}) == (3, None, {0, 2, 4})


class Grey(nn.Linear):
    def forward(self, images):
        return super().forward(images.float().mean((1, 2, 3))[:, None] / 255)


def photos(*callbacks):
    for k in range(12):
        Path("photos", "ab"[k % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (256, 64), (k, 2 * k, 200 * (k % 2))).save(f"photos/{'ab'[k % 2]}/{k}.png")
    treadle.seed(0)
    valid = Loader(torch.utils.data.Subset(ImageFolder("photos"), range(11, 0, -1)), 4)
    trainer = trainer_for(Grey(1, 2), nn.CrossEntropyLoss(), lr=0.1, callbacks=callbacks)
    return treadle.Job(trainer, list(valid), valid, epochs=3)


def pictures_in(run_dir):
    return {path.name: data for path, data in files_in(Path(run_dir, "media")).items()}


def test_pictures_are_small_files_beside_run_json_and_are_the_best_models():
    photos().fit(run_dir="run")
    record = json.loads(Path("run/run.json").read_bytes())
    assert set(pictures_in("run")) == {f"00000000-@worst-{number}.png" for number in range(1, 11)}
    for number, each in enumerate(record["analysis"]["worst"], 1):
        k, pixels = int(Path(each["file"]).stem), np.array(Image.open(f"run/media/00000000-@worst-{number}.png"))
        assert (pixels.shape, pixels[5, 5].tolist(), each["target"]) == ((32, 128, 3), [k, 2 * k, 200 * (k % 2)], k % 2)
    assert Path("run/run.json").stat().st_size < 4000


def test_a_resume_has_the_same_examples_and_makes_lost_pictures_again():
    photos().fit(run_dir="whole")
    with contextlib.suppress(Crash):
        photos(crash_at(6, hook="on_validation")).fit(run_dir="run")
    photos().fit(run_dir="run")
    assert_equal(on_disk("run"), on_disk("whole"))
    shutil.rmtree("run/media")
    photos().fit(run_dir="run")
    assert pictures_in("run") == pictures_in("whole")


@pytest.mark.parametrize("shape", [(1, 4, 5), (4, 5), (4, 5, 3)])
def test_a_normalised_picture_is_stretched_to_be_seen(shape):
    x = torch.full((1, *shape), -2.0)
    x.view(-1)[0] = 3
    model = nn.Sequential(nn.Flatten(), nn.Linear(x.numel(), 1))
    analysis_of(model, [(x, torch.ones(1, 1))], nn.MSELoss())
    pixels = np.array(Image.open("run/media/00000000-@worst-1.png"))
    assert (pixels.shape[:2], pixels.flat[0], pixels.sum()) == ((4, 5), 255, 255)


def test_a_fork_has_its_parents_name_and_the_pictures_of_a_best_model_from_before_it():
    photos().fit(run_dir="parent")
    photos().fit(run_dir="fork", start_from=treadle.Fork("parent", 9))
    page = Path("fork/report.html").read_text("utf-8")
    assert (page.count("<img"), "parent at step 9." in page) == (10, True)
