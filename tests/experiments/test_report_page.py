"""What the page makes of a run's files: marks, scales, the worst examples, and its size."""

import base64
import html
import io
import json
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import treadle
from tests.experiments.test_report import ODD, in_a_browser, text_of
from tests.helpers import Hooks, on_purpose, trainer_for
from treadle.data import Arrays, Lines, Table
from treadle.runs.media import checksum_of, save_worst_pictures
from treadle.runs.stored import read_run

PARENT = {"run_dir": "s3://bucket/<a>", "step": 800, "skip_batches": 20, "restart_schedule": True}


def written(lines, run_dir="run", **record):
    Path(run_dir).mkdir(parents=True, exist_ok=True)
    Path(run_dir, "run.json").write_text(json.dumps({"format": 1, "status": "finished"} | record))
    Path(run_dir, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run_dir


def page_of(run_dir):
    return treadle.report(run_dir).read_text("utf-8")


def chart_in(page, title):
    return re.search(f"<figcaption>{title}</figcaption>(.*?)</figure>", page, re.DOTALL)[1]


def points_in(chart):
    return [tuple(map(float, point.split(","))) for point in re.search('points="(.*?)"', chart)[1].split()]


def command_in(page):
    return shlex.split(html.unescape(re.search("<code>(.*?)</code>", page)[1]))


def log_with_spikes(steps, spikes):
    """A line for every tenth step. `spikes` has their sizes, by step."""
    for step in range(10, steps + 1, 10):
        inside = [(each, spikes[each]) for each in range(step - 9, step + 1) if each in spikes]
        spike = {"spike_step": inside[0][0], "spike_size": inside[0][1]} if inside else {}
        yield {"step": step, "train_loss": spike.get("spike_size", 1.0), "grad_norm": 1.0} | spike


def test_a_forks_page_names_its_parent():
    lines = [{"step": 1000, "train_loss": 1}]
    page = page_of(written(lines, "runs/b", parent=PARENT))
    assert "Forked from s3://bucket/&lt;a&gt; at step 800, skipping 20 batches, with a new schedule." in page
    assert f'class="fork" d="M{58 + 0.8 * 356:.1f} ' in page
    written(lines, "runs/c", parent={"run_dir": "runs/a", "step": 0, "skip_batches": 0, "restart_schedule": False})
    assert "runs/c: Forked from runs/a at step 0.<" in page_of("runs")


def test_a_healthy_runs_page_has_no_marks_and_no_command():
    assert not re.search("<path|<code|Forked", page_of(written(log_with_spikes(100, {}), failed_step=7)))


def test_the_loss_and_each_gradient_norm_have_a_log_scale():
    lines = [{"step": k, "train_loss": 10.0**-k, "grad_norm.d": 10.0**k, "grad_norm.g": 0} for k in range(5)]
    page = page_of(written([*lines, {"step": 5, "train_loss": 0}]))
    for title in ("loss, log scale", "gradient norm of d, log scale"):
        gaps = np.diff([y for _, y in points_in(chart_in(page, title))])
        assert gaps == pytest.approx([gaps[0]] * 4, abs=0.11)
        assert abs(gaps[0]) > 35
    assert len(points_in(chart_in(page, "loss"))) == 6
    assert len(points_in(chart_in(page, "gradient norm of g"))) == 5
    assert "log scale" not in page_of(written([{"step": 1, "train_loss": 1}, {"step": 2, "train_loss": -1}]))


def test_any_range_can_be_drawn_on_a_log_scale():
    values = [1e-310, 1e-299, 1e-9, 0.1, 0.3, 1, 1.0000001, 2.9, 299, 1000, 9e299]
    for low, high in zip(values * 2, values + sorted(values, key=str), strict=True):
        page = page_of(written([{"step": 1, "train_loss": low}, {"step": 2, "train_loss": high}]))
        heights = [y for points in re.findall('points=".*?"', page) for _, y in points_in(points)]
        assert 12 <= min(heights) <= max(heights) <= 214


def test_spikes_outlast_the_thinning_of_a_long_log_and_the_worst_has_a_command():
    spikes = {1233: 12.0, 20_017: 4500.0, 20_027: 11.0, 39_991: 30.0}
    run_dir = written(log_with_spikes(50_000, spikes), "it's a; run")
    lines = read_run(Path(run_dir)).lines()
    assert len(lines) < 1010
    assert {line["spike_step"]: line["spike_size"] for line in lines if "spike_step" in line} == spikes
    page = page_of(run_dir)
    assert "4 spikes, the worst at step 20,017: 4,500 times the usual value" in page
    assert command_in(page) == ["treadle", "explain", "recipe.py", "--run-dir", run_dir, "--step", "20017"]
    for title in ("loss", "loss, log scale", "gradient norm, log scale"):
        marks = re.findall(r'class="spike" d="M(\S+) .*?step ([\d,]+)', chart_in(page, title))
        assert sorted(marks) == [("200.5", "20,017"), ("342.7", "39,991"), ("66.8", "1,233")]  # 20,027 is too close
    assert "<figcaption>spike" not in page


def test_the_command_is_for_the_step_that_failed_if_one_did():
    page = page_of(written(log_with_spikes(100, {33: 50.0}), status="failed", failed_step=104, step=90))
    assert (command_in(page)[-1], page.count('path class="failure"')) == ("104", 3)
    assert "Failed at step 104" in page


def test_thinning_keeps_the_same_steps_of_runs_that_are_compared():
    def steps(run_dir, spike, best):
        written(log_with_spikes(30_000, {spike: 20.0}), run_dir, best={"step": best, "score": 1})
        return {line["step"] for line in read_run(Path(run_dir)).lines()}

    assert steps("a", 20, 70) ^ steps("b", 1000, 5000) == {20, 70, 1000, 5000}


def noise(side):
    png = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.randbytes(3 * side**2)).save(png, "PNG")
    return png.getvalue()


@pytest.mark.slow
def test_a_million_steps_with_much_of_everything_stay_under_5_mb():
    def line(step):
        sets = [
            f"valid_{name}_{metric}" for name in "abc" for metric in ["loss", *range(69 if step % 1000 == 0 else 0)]
        ]
        spike = {} if step % 100 else {"spike_step": step - 1, "spike_size": 10 + step % 977}
        return {"step": step, **{name: random.random() for name in ["train_loss", "grad_norm", *sets]}, **spike}

    pictures, texts = [noise(128) for _ in range(10)], dict.fromkeys(["input", "target", "predicted"], '"' * 400)
    worst = [{"index": 0, "loss": 1.0, "picture": checksum_of(png), **texts} for png in pictures]
    analysis = {"confusion": [[10**6] * 100] * 100, "worst": worst}
    written(map(line, range(10, 10**6 + 1, 10)), analysis=analysis, best={"step": 10, "score": 1})
    save_worst_pictures(Path("run"), pictures)
    for number in range(1, 101):
        Path(f"run/media/00000010-{number}-text.txt").write_text('"' * 5000)
        Path(f"run/media/00000010-{number}-picture.png").write_bytes(noise(220))
    page = page_of("run")
    assert 3_000_000 < len(page.encode()) < 5_000_000
    assert "10,000 spikes" in page


RECORD = {
    "step": 10,
    "status": "failed",
    "failed_step": 11,
    "parent": PARENT,
    "best": {"monitor": "valid_loss", "score": 1.0, "step": 10},
    "warnings": {"a": "b"},
    "config": {"lr": 1},
    "versions": {"torch": "2"},
    "changes": [{"step": 1, "name": "lr", "new": 2}],
    "analysis": {
        "confusion": [[1, 0], [0, 1]],
        "measure": "m",
        "worst": [{"index": 0, "loss": 1.0, "target": 0, "picture": ""}],
    },
}


def spoilt(value, wrong):
    """Copies of `value`, each with one part replaced."""
    yield wrong
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in spoilt(value[key], wrong))
    elif isinstance(value, list):
        yield from ([part, *value[1:]] for part in spoilt(value[0], wrong))


@pytest.mark.parametrize("wrong", [None, ["<x>"], {"<x>": 1}, "<x>", -1, 0.5, 10**400], ids=lambda x: str(x)[:9])
def test_a_wrong_type_anywhere_in_run_json_leaves_a_page(wrong):
    lines = [{"step": 10, "valid_loss": 1.0}, {"step": 11, "spike_step": wrong, "spike_size": wrong}]
    written(lines, "runs/a", **RECORD)
    for number, record in enumerate(list(spoilt(RECORD, wrong))[1:]):
        page = page_of(written(lines, f"runs/{number}", **record))
        assert ("<figcaption>loss" in page, "<x>" in page) == (True, False), record
    assert "<figcaption>loss" in page_of("runs")


def three_runs():
    """A table, an image and a text run, each with long and odd texts."""
    long = "w" * 300
    Path("t.csv").write_text(f"{long},kind,y\n" + "".join(f"{k},<i>{k % 2},{k}.5\n" for k in range(12)))
    Path("t.txt").write_text("".join(f"{ODD} {k} {long}\n" for k in range(12)), "utf-8")
    images = Arrays(torch.rand(40, 3, 8, 8), torch.arange(40))
    images.classes = [f"{ODD} {k}" for k in range(40)]
    text = Lines("t.txt", lambda line: (torch.tensor([*line.encode()[:9]]), len(line) % 2))
    jobs = {
        "table": (Table("t.csv", "y", categorical="kind", standardize=True), nn.Linear(3, 1), nn.MSELoss()),
        "image": (images, nn.Sequential(nn.Flatten(), nn.Linear(192, 40)), nn.CrossEntropyLoss()),
        "text": (text, nn.EmbeddingBag(256, 2), nn.CrossEntropyLoss()),
    }
    logging = Hooks(on_end=lambda trainer, _: trainer.log({long[:150]: long, "wide": torch.rand(3, 4, 2000)}))
    for name, (data, model, loss_fn) in jobs.items():
        trainer, loader = trainer_for(model, loss_fn, lr=0.01, callbacks=[logging]), treadle.Loader(data, 20)
        trainer.fit(loader, loader, epochs=2, run_dir=name, config={long: long})
    return list(jobs)


@on_purpose("leak")
def test_the_page_shows_the_worst_examples_from_a_copy_of_the_runs_files():
    for name in three_runs():
        shutil.copytree(name, f"copy/{name}", ignore=shutil.ignore_patterns("*.pt", "*.html"))
        assert page_of(f"copy/{name}") == Path(name, "report.html").read_text("utf-8")
    assert re.search(r"w: (\d+), kind: &lt;i&gt;\d</pre>\s*<dl><div><dt>label</dt><dd>\1.5<", page_of("table"))
    assert text_of(page_of("text")).count(ODD) == 10
    page, worst = page_of("image"), json.loads(Path("image/run.json").read_bytes())["analysis"]["worst"]
    shown = re.findall(r'example (\d+)</figcaption>\s*<img src=".*?,(.*?)".*?<dd>(.*?)</dd>', page, re.DOTALL)
    for number, (each, (index, picture, label)) in enumerate(zip(worst, shown, strict=True), 1):
        assert (int(index), html.unescape(label)) == (each["index"], f"{ODD} {each['target']}")
        assert base64.b64decode(picture) == Path(f"image/media/00000000-@worst-{number}.png").read_bytes()
    Path("image/media/00000000-@worst-1.png").write_bytes(noise(8))  # a later model's, which was never saved
    assert page_of("image").count("<img") == page.count("<img") - 1


def test_a_run_at_a_url_has_its_pictures_and_its_spike_in_the_page(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    url, x = f"memory://{tmp_path.name}/run", torch.rand(100, 8, 1, 4, 4)
    y = torch.randn(100, 8, 1).index_fill(0, torch.tensor([82]), 1000)
    batches = list(zip(x, y, strict=True))
    trainer = trainer_for(nn.Sequential(nn.Flatten(), nn.Linear(16, 1)), nn.MSELoss(), lr=1e-5)
    trainer.fit(batches, batches[:2], epochs=1, validate_every=25, run_dir=url)
    page = page_of(url)
    assert (page.count("<img"), command_in(page)[-4:]) == (10, ["--run-dir", url, "--step", "83"])


MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    pictures: [...page.images].filter(image => image.naturalWidth).length,
    examples: page.querySelectorAll(".worst figure").length,
    foreign: page.querySelectorAll("script, [src=x], .worst i").length,
  })))</script>"""


@pytest.mark.slow
@on_purpose("leak")
def test_a_browser_fits_each_page_to_a_phone_and_to_a_desktop():
    run_dirs = [
        *three_runs(),
        written(log_with_spikes(100, {33: 50.0}), "x" * 200, parent=PARENT | {"run_dir": "y" * 200}),
    ]
    frames = [
        f'<iframe width={w} srcdoc="{html.escape(page_of(each))}"></iframe>' for each in run_dirs for w in (360, 1300)
    ]
    Path("frames.html").write_text(f'<meta charset="utf-8">{MEASURE}{"".join(frames)}', "utf-8")
    measured = json.loads(re.search("<body>(.*)</body>", in_a_browser("frames.html"), re.DOTALL)[1])
    counts = [(1, 10), (11, 10), (1, 10), (0, 0)]
    assert measured == [{"overflow": 0, "pictures": p, "examples": e, "foreign": 0} for p, e in counts for _ in "pd"]
