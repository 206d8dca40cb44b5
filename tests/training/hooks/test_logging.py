"""`trainer.log`, `on_evaluate`, and the columns that only log lines have."""

import base64
import contextlib
import json
import math
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import treadle
from tests.helpers import (
    Crash,
    Hooks,
    Weight,
    adversaries,
    assert_equal,
    checkpoints,
    crash_at,
    files_in,
    finished,
    log_of,
    noisy_job,
    on_disk,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from tests.released import jobs
from treadle.training.step import train_step


def logging(hook, values):
    """A callback that logs `values(step)`."""
    return Hooks(**{hook: lambda trainer, record: trainer.log(values(record["step"]))})


def fitted(*callbacks, steps=6, valid=None, **fit):
    trainer = trainer_for(Weight(), callbacks=callbacks)
    trainer.fit(ones(100), valid, **{"steps": steps, "log_every": 2, "run_dir": "run"} | fit)
    return trainer


def column(name, run_dir="run"):
    return {line["step"]: line[name] for line in log_of(run_dir) if name in line}


def record_of(run_dir="run"):
    return json.loads(Path(run_dir, "run.json").read_bytes())


def media_of(run_dir):
    return {path.name: data for path, data in files_in(Path(run_dir, "media")).items()}


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("on_start", {2: 0}),
        ("on_step", {2: 2, 3: 3, 4: 4, 6: 6}),
        ("on_log", {2: 2, 4: 4, 6: 6}),
        ("on_evaluate", {3: 3, 6: 6}),
        ("on_validation", {3: 3, 6: 6}),
        ("on_end", {6: 6}),
    ],
)
def test_a_number_joins_the_line_of_its_step_or_the_next(hook, expected):
    trainer = fitted(logging(hook, lambda step: {"mine": step}), validate_every=3)
    assert column("mine") == expected
    assert [line["step"] for line in log_of("run") if "train_loss" in line] == [2, 3, 4, 6]
    assert len(log_of("run")) == 4
    assert trainer.history.get("mine") == ([3, 6] if hook == "on_evaluate" else None)


def test_numbers_of_all_kinds_become_plain_ones():
    weight = torch.ones(1, 1, requires_grad=True)
    values = {"a": weight * 0.5, "b": np.float32(0.25), "c": np.array([3]), "d": np.True_, "e": math.nan}
    history = fitted(logging("on_evaluate", lambda _: values)).history
    assert [(history[name][0], type(history[name][0])) for name in "abcd"] == [
        (0.5, float), (0.25, float), (3, int), (1, int)
    ]  # fmt: skip
    assert math.isnan(history["e"][0])
    assert column("e") == {6: None}


def test_a_number_on_a_device_is_not_read_before_the_line():
    steps = []  # reading a tensor on the meta device is an error

    def on_step(trainer, record):
        steps.append(record["step"])
        trainer.log({"mine": torch.ones((), device="meta")})

    with pytest.raises(RuntimeError, match="meta"):
        fitted(Hooks(on_step=on_step), log_every=5)
    assert steps == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (0.5, "takes a dict"),
        ({3: 1}, "needs names"),
        ({"a\n": 1}, "needs names"),
        ({"step": 1}, 'column "step" of its own'),
        ({"grad_norm": 1}, 'column "grad_norm" of its own'),
        ({"train_loss": 1}, 'column "train_loss" of its own'),
        ({"valid_loss": 1}, 'column "valid_loss" of its own'),
        ({"a": None}, "of type NoneType"),
        ({"a": [1, 2]}, "of type list"),
        ({"a": torch.ones(5)}, r"shape \(5,\)"),
        ({"a": torch.ones(8, 8, 3)}, r"\(C, H, W\)"),
        ({"a": torch.ones(3, 2, 2, dtype=torch.int64)}, "uint8"),
        ({"a" * 300: "text"}, "too long"),
    ],
)
@pytest.mark.parametrize("hook", ["on_step", "on_evaluate"])
def test_what_cannot_be_logged_is_refused(hook, values, message):
    with pytest.raises(treadle.ConfigError, match=message):
        fitted(logging(hook, lambda _: values), valid=ones(1), run_dir=None)


def test_logging_outside_fit_is_refused():
    with pytest.raises(treadle.ConfigError, match="from a callback"):
        trainer_for(Weight()).log({"a": 1})


def test_without_a_directory_numbers_reach_on_log_and_nothing_is_written():
    seen = []
    watcher = Hooks(on_log=lambda _, line: seen.append(line["mine"]))
    fitted(logging("on_step", lambda step: {"mine": step, "text": "a"}), watcher, run_dir=None)
    assert (seen, files_in(".")) == ([2, 4, 6], {})


def test_text_and_pictures_are_stored_and_reported():
    from matplotlib.figure import Figure

    values = {
        "../<b>": "<script>é</script>",
        "tensor": torch.tensor([[[0.0, 2.0]], [[0.5, -1.0]], [[1.0, 0.2]]]),
        "grey": torch.full((1, 2, 1), 7, dtype=torch.uint8),
        "pillow": Image.new("CMYK", (3, 2)),
        "figure": Figure(figsize=(1, 2), dpi=10),
    }
    fitted(logging("on_end", lambda _: values))
    assert Path("run/media/00000006-..%2F%3Cb%3E.txt").read_text("utf-8") == "<script>é</script>"
    pictures = {path.stem[9:]: np.array(Image.open(path)) for path in Path("run/media").glob("*.png")}
    assert pictures["tensor"].tolist() == [[[0, 128, 255], [255, 0, 51]]]
    assert pictures["grey"].tolist() == [[7], [7]]
    assert (pictures["pillow"].shape, pictures["figure"].shape) == ((2, 3, 3), (20, 10, 4))

    page = Path("run/report.html").read_text("utf-8")
    assert "&lt;script&gt;é&lt;/script&gt;" in page
    assert "../&lt;b&gt;, step 6" in page
    assert not re.search("<script|<b>", page)
    embedded = {base64.b64decode(data) for data in re.findall(r'src="data:image/png;base64,(.*?)"', page)}
    assert embedded == {path.read_bytes() for path in Path("run/media").glob("*.png")}


def test_the_report_stays_small_however_much_is_logged():
    fitted(logging("on_step", lambda step: {"noise": torch.rand(3, 500, 700), "text": f"number {step} " * 10**5}))
    page = Path("run/report.html").read_text("utf-8")
    assert len(page) < 1_500_000
    assert re.findall(r"noise, step (\d)", page) == re.findall(r"<pre>number (\d)", page) == list("3456")


def test_the_report_draws_a_rare_number_of_a_long_log():
    fitted(logging("on_step", lambda step: {"rare": 0.125} if step == 7 else {}), steps=1300, log_every=1, epochs=13)
    assert "0.125 at step 7" in Path("run/report.html").read_text("utf-8")


def chatty():
    def of_step(step):
        return {"odd": step + random.random(), "sample": f"{random.random()}"} if step % 2 else {}

    return [
        logging("on_step", of_step),
        logging("on_log", lambda step: {"line": random.random()}),
        logging("on_evaluate", lambda step: {"knn": random.random(), "grid": torch.rand(1, 2, 2)}),
        logging("on_validation", lambda step: {"after": random.random()}),
    ]


@pytest.mark.parametrize(
    "trouble",
    [stop_at(1), stop_at(5), crash_at(8), *(crash_at(6, hook=each) for each in ("on_evaluate", "on_validation"))],
)
def test_a_resume_loses_nothing_and_leaves_nothing_twice(trouble):
    noisy_job(trainer={"callbacks": chatty()}).fit(run_dir="whole")
    with contextlib.suppress(Crash):
        noisy_job(trainer={"callbacks": [*chatty(), trouble]}).fit(run_dir="run")
    noisy_job(trainer={"callbacks": chatty()}).fit(run_dir="run")
    assert_equal(on_disk("run"), on_disk("whole"))
    assert media_of("run") == media_of("whole")
    assert None not in column("grad_norm").values()


def test_media_of_lost_steps_is_dropped():
    with pytest.raises(Crash):
        fitted(logging("on_step", lambda _: {"text": "a"}), crash_at(5), validate_every=3)
    fitted(validate_every=3)
    assert sorted(media_of("run")) == [f"0000000{step}-text.txt" for step in (1, 2, 3)]


@on_purpose("short-ema")
def test_on_evaluate_sees_the_scored_weights_in_eval_mode():
    seen = []

    def on_evaluate(trainer, record):
        again = trainer.evaluate(ones(1))["loss"]
        seen.append((trainer.model.w.item(), record["valid_loss"], again))
        assert not trainer.model.training
        assert not torch.is_grad_enabled()

    trainer = trainer_for(Weight(), ema=0.5, callbacks=[Hooks(on_evaluate=on_evaluate)])
    trainer.fit(ones(1), ones(1), epochs=2)
    assert seen == [(-0.5,) * 3, (-1.25,) * 3]  # the live weight is -1, and then -2


def test_on_evaluate_disturbs_neither_training_nor_other_callbacks():
    def meddle(trainer, record):
        trainer.model(torch.randn(8, 4))
        trainer.model.train()

    def run(*callbacks):
        draws = []
        note = dict.fromkeys(["on_step", "on_log", "on_validation", "on_end"], lambda *_: draws.append(random.random()))
        return finished(noisy_job(trainer={"callbacks": [*callbacks, Hooks(**note)]})), draws

    assert_equal(run(Hooks(on_evaluate=meddle)), run())


@pytest.mark.parametrize("valid", [None, ones(1)])
def test_best_and_the_plateau_scheduler_follow_a_logged_score(valid, capsys):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    scoring = logging("on_evaluate", lambda step: {"knn": [0.1, 0.9, 0.5, 0.4, 1.0][step - 1]})
    trainer = trainer_for(model, optimizer=optimizer, scheduler=plateau, callbacks=[scoring], progress=True)
    history = trainer.fit(ones(1), valid, epochs=5, best=treadle.Best("knn", "max", patience=2), run_dir="run")
    assert (history["knn"], history["lr"]) == ([0.1, 0.9, 0.5, 0.4], [1, 1, 1, 0.5])
    assert model.w.item() == treadle.load_weights(Weight(), "run").w.item() == -2
    assert (record_of()["best"]["score"], record_of()["last"]["knn"]) == (0.9, 0.4)
    assert "best: 0.9 at step 2" in Path("run/report.html").read_text("utf-8")
    assert "knn 0.9000" in capsys.readouterr().out


def test_a_monitor_that_no_callback_logs_is_named_with_those_that_are():
    with pytest.raises(treadle.ConfigError, match=r'"kmm" is not a column.*train_loss, knn'):
        fitted(logging("on_evaluate", lambda _: {"knn": 1}), best=treadle.Best("kmm", "max"))


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"precision": "fp16"}])
def test_grad_norm_is_that_of_the_lines_step_before_clipping(options):
    batches = [torch.full((1,), value / 16) for value in (1, 3, 2, 4, 5, 7, 6, 8, 2, 2)]
    history = trainer_for(Weight(), accumulate=2, **options).fit(batches, epochs=1, log_every=2, run_dir="run")
    assert column("grad_norm") == pytest.approx({2: 3 / 16, 4: 7 / 16, 5: 2 / 16})
    assert not {"grad_norm", "count", "count_per_s"} & set(history)


@pytest.mark.parametrize("length", [{"steps": 11}, {"epochs": 1}])
def test_the_norm_is_taken_only_for_log_lines(monkeypatch, length):
    calls, norm = [], train_step.gradient_norm
    monkeypatch.setattr(train_step, "gradient_norm", lambda parameters: calls.append(1) or norm(parameters))
    trainer_for(Weight()).fit(ones(11), log_every=5, validate_every=7, run_dir="run", **length)
    assert column("grad_norm") == {5: 1, 7: 1, 10: 1, 11: 1}
    assert len(calls) == 4


def test_phases_have_a_norm_each_and_count_their_batches_once():
    adversaries().fit(run_dir="run", log_every=1, epochs=1)
    first, second, *_ = log_of("run")
    assert (first["grad_norm"], "grad_norm.g" in first) == (first["grad_norm.d"], False)
    assert second["grad_norm"] ** 2 == pytest.approx(second["grad_norm.d"] ** 2 + second["grad_norm.g"] ** 2)
    assert column("count") == {1: 4, 2: 8, 3: 12, 4: 16, 5: 18}


def test_count_is_the_total_of_targets_over_a_resume():
    batch = torch.randn(4, 2), torch.tensor([0, 1, -100, 1])
    lines = []
    for extra in ([stop_at(3)], []):
        callbacks = [Hooks(on_log=lambda _, line: lines.append(line)), *extra]
        trainer = trainer_for(nn.Linear(2, 2), nn.CrossEntropyLoss(), callbacks=callbacks)
        trainer.fit([batch] * 6, epochs=1, log_every=2, run_dir="run")
    assert column("count") == {2: 6, 4: 12, 6: 18}
    assert [line["count_per_s"] / line["examples_per_s"] for line in lines] == pytest.approx([0.75] * 3)


@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")
def test_a_run_stored_without_a_count_shows_none_and_still_has_the_rate():
    jobs.fit("list", run_dir=shutil.copytree(jobs.FIXTURES / "runs/list", "run"))
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["count"] is None
    assert last["count_per_s"] > 0


@pytest.mark.parametrize(("step", "saved"), [(3, []), (6, ["step-00000003.pt"])])
def test_a_pruned_trial_records_its_last_validation_and_still_resumes(step, saved):
    pruning = [logging("on_validation", lambda step: {"mine": step}), crash_at(step, hook="on_validation")]
    with pytest.raises(Crash):
        fitted(*pruning, valid=ones(1), validate_every=3)
    record = record_of()
    assert (record["status"], record["step"], record["best"]["score"]) == ("failed", step, -step)
    assert (record["last"]["valid_loss"], column("mine")[step]) == (-step, step)
    assert treadle.load_weights(Weight(), "run").w.item() == -step
    assert [path.name for path in checkpoints("run")] == saved

    with pytest.raises(Crash):  # the steps are made again, and until then nothing tells of them
        fitted(crash_at(step - 1), valid=ones(1), validate_every=3)
    assert (record_of()["step"], Path("run/best.pt").exists()) == ((3, True) if saved else (None, False))
    assert fitted(valid=ones(1), validate_every=3).history["valid_loss"] == [-3, -6]
