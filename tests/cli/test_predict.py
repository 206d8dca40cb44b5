"""`treadle predict`, with the recipes that `treadle new` writes and with a user's own."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

import treadle
from tests.helpers import files_in, on_purpose
from treadle.cli.main import main
from treadle.training.recipe import load_recipe

pytestmark = on_purpose("data-wait")

# Its weights stay as they are set, so the predictions can be worked out by hand.
RECIPE = """
import torch, treadle
from torch import nn
from treadle.data import Arrays, Table

def network():
    model = nn.Sequential(nn.Linear(1, len({weights}), bias=False), {last})
    nn.init.zeros_(model[0].weight)
    return model

def build():
    model = network()
    model[0].weight.data[:, 0] = torch.tensor({weights})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trainer = treadle.Trainer(model, optimizer, {loss}, progress=False)
    return treadle.Job(trainer, treadle.Loader({dataset}, 4, True, batch_transform={transform}), epochs=1)

def for_prediction(input, run_dir):
    return network(), treadle.Loader({new}, 2, shuffle=True, drop_last=True)
"""
PARTS = {
    "weights": [0.0, 1.0],
    "last": "",
    "loss": "nn.CrossEntropyLoss()",
    "dataset": 'Table("t.csv", "kind", "x")',
    "transform": None,
    "new": "Table(input, like=run_dir)",
}
ONE_OUTPUT = {"weights": [1.0], "transform": "lambda batch: (batch[0], batch[1].float()[:, None])"}
NO_ENCODING = {"dataset": 'Arrays(*Table("t.csv", "kind", "x").arrays)', "new": "Table(input)"}


def run(command):
    return main(command.split())


def predictions(source, flags=""):
    assert run(f"predict recipe.py {source} --out out.csv {flags}") == 0
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def train_by_hand(classes=("no", "yes"), **parts):
    with open("t.csv", "w", newline="") as file:
        rows = [[x / 4, classes[k % 2], k / 3, k / 7] for k, x in enumerate([3, 1, 4, 2])]
        csv.writer(file).writerows([["x", "kind", "=cost", "age"], *rows])
    Path("new.csv").write_text("x\n1.0986123\n-2.1972246\n1.3862944\n")  # the logarithms of 3, 1/9 and 4
    Path("recipe.py").write_text(RECIPE.format(**PARTS | parts))
    assert run("train recipe.py") == 0


@pytest.mark.parametrize(
    ("parts", "labels"),
    [
        ({}, "yes no yes"),
        ({"last": "nn.LogSoftmax(1)", "loss": "nn.NLLLoss()"}, "yes no yes"),
        ({"last": "nn.Softmax(1)", "loss": "lambda p, y: nn.functional.nll_loss(p.log(), y)"}, "yes no yes"),
        (ONE_OUTPUT | {"loss": "nn.BCEWithLogitsLoss()"}, "yes no yes"),
        (ONE_OUTPUT | {"last": "nn.Sigmoid()", "loss": "nn.BCELoss()"}, "yes no yes"),
        (NO_ENCODING, "1 0 1"),
    ],
)
def test_a_classifier_gives_its_label_and_that_labels_probability(parts, labels):
    train_by_hand(**parts)
    header, *rows = predictions("new.csv")
    assert header == ["row", "label", "probability"]
    assert rows == [list(row) for row in zip("234", labels.split(), ["0.75", "0.9", "0.8"], strict=True)]


@pytest.mark.parametrize(
    "parts", [{"loss": "nn.BCEWithLogitsLoss()"}, {"last": "nn.Sigmoid()", "loss": "nn.BCELoss()"}]
)
def test_a_binary_loss_on_each_class_gives_each_its_own_probability(parts):
    train_by_hand(weights=[-1.0, 1.0], transform="lambda batch: (batch[0], torch.eye(2)[batch[1]])", **parts)
    assert predictions("new.csv")[1:] == [["2", "yes", "0.75"], ["3", "no", "0.9"], ["4", "yes", "0.8"]]


def test_a_message_that_asks_for_an_argument_says_where_it_goes(capsys):
    train_by_hand()
    Path("new.csv").write_text("x;y\n1.234;5\n")
    assert run("predict recipe.py new.csv --out out.csv") == 1
    assert 'decimal="." or ",".\nThat argument goes in for_prediction, in recipe.py.' in capsys.readouterr().err


def test_settings_that_the_run_did_not_record_are_named(capsys):
    train_by_hand()
    predictions("new.csv")
    assert "did not record" not in capsys.readouterr().err
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace("build()", "build(size: int = 64)"))
    predictions("new.csv")
    assert "did not record size, so the recipe's defaults stand in" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_at_a_url_predicts_as_a_local_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    train_by_hand()
    url = f"memory://{tmp_path.name}/run"
    load_recipe(Path("recipe.py"))().fit(run_dir=url)
    assert predictions("new.csv", f"--run-dir {url}") == predictions("new.csv")


def test_one_output_of_unknown_meaning_is_refused_with_a_line_that_works(capsys):
    train_by_hand(**ONE_OUTPUT, loss="lambda p, y: (p - y).abs().mean()")
    assert run("predict recipe.py new.csv --out out.csv") == 1
    line = capsys.readouterr().err.splitlines()[-1].strip()
    text = Path("recipe.py").read_text().replace("return network(),", f"model = network(); {line}; return model,")
    Path("recipe.py").write_text(text)
    assert predictions("new.csv")[1] == ["2", "yes", "0.75"]


def test_each_amount_has_a_column_and_one_that_is_not_finite_is_empty():
    train_by_hand(weights=[-2.0, 1000.0], loss="nn.MSELoss()", dataset='Table("t.csv", ["=cost", "age"], "x")')
    Path("new.csv").write_text("x\n1.5\n1e38\n-0.25\n")
    with pytest.warns(treadle.TreadleWarning, match="not finite for 1 of the inputs, such as row 3"):
        rows = predictions("new.csv")
    assert rows == [["row", "'=cost", "age"], ["2", "-3.0", "1500.0"], ["3", "", ""], ["4", "0.5", "-250.0"]]


@pytest.mark.parametrize(
    ("classes", "cells"), [(("=1+1", "@a,b"), {"'=1+1", "'@a,b"}), (("-1", "-2+cmd|x"), {"-1", "'-2+cmd|x"})]
)
def test_a_formula_stays_text_and_a_number_a_number(classes, cells):
    train_by_hand(classes, dataset='Table("t.csv", "kind", "x", categorical="kind")')
    assert {row[1] for row in predictions("new.csv")[1:]} == cells


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ("new.csv --out new.csv", ("", ""), "is left as it is"),
        ("new.csv --out ./t.csv", ("", ""), "is left as it is"),
        ("new.csv --out memory://bucket/out.csv", ("", ""), "--out"),
        ("memory://bucket/new.csv --out out.csv", ("", ""), "the input"),
        ("new.csv --out recipe.py", ("", ""), "ends in .csv"),
        ("new.csv --out t.csv/out.csv", ("", ""), "cannot write"),
        ("absent.csv --out out.csv", ("", ""), "absent.csv"),
        ("new.csv --out out.csv --run-dir elsewhere", ("", ""), "not a run's directory"),
        (
            "new.csv --out out.csv",
            ("def for_prediction", "def other"),
            "def for_prediction(input, run_dir, **settings)",
        ),
        ("new.csv --out out.csv", ("input, run_dir)", "input, run_dir, width)"), "width"),
        ("new.csv --out out.csv", ("return network(), ", "return "), "must return (model, loader)"),
        ("new.csv --out out.csv", ("like=run_dir", "standardize=True"), "not encoded as training is"),
        ("new.csv --out out.csv", ("2, shuffle=True", "2, sampler=[0, 2]"), "2 of its dataset's 3"),
        ("new.csv --out out.csv", ("Linear(1, len", "Linear(2, len"), "another model"),
    ],
)
def test_a_mistake_is_explained_and_no_file_changes(arguments, change, message, capsys):
    train_by_hand()
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace(*change))
    Path("out.csv").write_text("earlier predictions")
    before = files_in(".")
    assert run(f"predict recipe.py {arguments}") == 1
    assert message in capsys.readouterr().err
    assert files_in(".") == before


def write_sales(path="t.csv"):
    """The price is 1,000 a unit of size, and 50,000 more in the north. The kind is the region's."""
    sizes = np.random.RandomState(0).uniform(100, 200, 64).round(1)
    rows = [
        f"{x},{['north', 'south'][k % 2]},{1000 * x + 50_000 * (k % 2 == 0)},{'ab'[k % 2]}" for k, x in enumerate(sizes)
    ]
    Path(path).write_text("\n".join(["size,region,price,kind", *rows]))


def test_a_new_recipe_for_classes_needs_only_its_run_and_lines_up_with_the_file():
    write_sales()
    assert run("new --table t.csv --target kind --exclude price") == 0
    assert run("train recipe.py --hidden 8 --lr 0.1 --epochs 3 --seed 4") == 0
    Path("t.csv").unlink()
    Path("clean.csv").write_text("size,region\n150,south\n120.5,north\n")
    _, south, north = predictions("clean.csv")
    assert (south[:2], north[:2]) == (["2", "b"], ["3", "a"])

    Path("new.csv").write_text("Sales\nkind;region;note;size\n?;south;x;150\n;;;\n;north;y;120,5\n\n")
    assert predictions("new.csv")[1:] == [["3", *south[1:]], ["4", "", ""], ["5", *north[1:]]]


@pytest.mark.slow
def test_a_new_recipe_for_an_amount_predicts_in_its_units():
    write_sales()
    assert run("new --table t.csv --target price --exclude kind --numeric price") == 0
    assert run("train recipe.py --lr 0.03 --epochs 15 --run-dir r") == 0
    shutil.rmtree("r/checkpoints")
    Path("t.csv").unlink()
    Path("new.csv").write_text("region,size\nnorth,150\nsouth,120\n")
    header, *rows = predictions("new.csv", "--run-dir r")
    assert (header, [float(row[1]) for row in rows]) == (["row", "price"], pytest.approx([200_000, 120_000], rel=0.05))


def test_a_new_recipe_leaves_out_counters_and_identifiers_and_reports_dates(capsys):
    noise = np.random.RandomState(0).randn(300)
    rows = [f"{k},user-{k * 7919:x},{x:.3f},2024010{k % 9 + 1},{'ab'[k // 150]}" for k, x in enumerate(noise)]
    Path("t.csv").write_text("\n".join(["Unnamed: 0,user,noise,day,kind", *rows]))
    with pytest.warns(treadle.TreadleWarning, match='date-column.*"day"'):
        assert run("new --table t.csv --target kind") == 0
    said = [line for line in capsys.readouterr().err.splitlines() if "leaves it out" in line]
    assert ['"Unnamed: 0"' in said[0], '"user"' in said[1], len(said)] == [True, True, 2]
    assert 'exclude=["Unnamed: 0", "user"]' in Path("recipe.py").read_text()


def test_a_new_recipe_reads_a_workbook_that_pandas_saved_with_its_index(capsys):
    book = openpyxl.Workbook()
    for row in [[None, "size", "kind"], *([k, k * 7 % 10 / 4 if k else None, "ab"[k % 2]] for k in range(20))]:
        book.active.append(row)
    book.save("t.xlsx")
    assert run("new --table t.xlsx --target kind") == 1
    assert "With treadle new, that is --categorical or --fill" in capsys.readouterr().err
    assert run("new --table t.xlsx --target kind --fill median") == 0
    assert load_recipe(Path("recipe.py"))().train.dataset.feature_names == ["size"]


@pytest.mark.slow
def test_the_blank_recipe_predicts_too():
    assert (run("new"), run("train recipe.py --epochs 2 --lr 0.03")) == (0, 0)
    Path("new.csv").write_text("a,b\n0.1,0.0\n3.5,-3.0\n")
    assert [row[:2] for row in predictions("new.csv")] == [["row", "label"], ["2", "0"], ["3", "1"]]


def write_images(colours):
    for name, colour in colours.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 12), colour).save(name)


def test_a_new_recipe_for_images_predicts_for_any_folder_or_one_image(capsys):
    write_images({f"photos/{colour}/{k}.png": colour for colour in ("red", "blue") for k in range(5)})
    assert (run("new --images photos"), run("train recipe.py --size 8 --epochs 4")) == (0, 0)
    shutil.rmtree("photos")
    write_images({"new/=x.png": "red", "new/2024/é.jpg": "blue", "new/z.png": "blue"})
    header, *rows = predictions("new")
    assert header == ["file", "label", "probability"]
    assert [row[:2] for row in rows] == [["2024/é.jpg", "blue"], ["'=x.png", "red"], ["z.png", "blue"]]
    [[name, label, probability]] = predictions("new/z.png")[1:]
    assert (name, label, float(probability)) == ("z.png", "blue", pytest.approx(float(rows[2][2]), abs=1e-5))

    Path("phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert (run("predict recipe.py phone.HEIC --out out.csv"), "Convert it" in capsys.readouterr().err) == (1, True)

    Path("new/broken.png").write_text("no image")
    assert (run("predict recipe.py new --out out.csv"), "broken.png" in capsys.readouterr().err) == (1, True)
    text = Path("recipe.py").read_text()
    Path("recipe.py").write_text(text.replace("Loader(images, batch_size,", 'Loader(images, 2, on_error="skip",'))
    with pytest.warns(treadle.TreadleWarning, match="broken.png"):
        labels = [row[:2] for row in predictions("new")[1:]]
    assert labels == [rows[0][:2], rows[1][:2], ["broken.png", ""], rows[2][:2]]


def test_a_pretrained_recipe_without_timm_gives_the_install_command(monkeypatch, capsys):
    write_images({f"photos/{colour}/{k}.png": colour for colour in ("red", "blue") for k in range(5)})
    monkeypatch.setitem(sys.modules, "timm", None)
    assert (run("new --images photos --pretrained"), Path("recipe.py").exists()) == (1, False)
    assert "pip install timm" in capsys.readouterr().err
