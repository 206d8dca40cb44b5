"""The recipe of `treadle new --images --pretrained`, with timm's real weights."""

import csv
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import treadle
from tests.helpers import assert_equal
from treadle.cli.main import main
from treadle.training.recipe import load_recipe


@pytest.fixture(autouse=True)
def _photos(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for colour in ("red", "blue"):
        Path("photos", colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (40 + number, 30), colour).save(f"photos/{colour}/{number}.png")


def run(command):
    return main(command.split())


def go_offline(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route to host")

    monkeypatch.setattr("timm.models._builder.load_pretrained", refuse)


def test_it_starts_from_the_backbone_with_its_preprocessing_and_a_lower_rate():
    assert run("new --images photos --pretrained") == 0
    job, original = load_recipe(Path("recipe.py"))(), timm.create_model("resnet18.a1_in1k", pretrained=True)
    model = job.trainer.model.eval()
    assert_equal(model[-2].layer4.state_dict(), original.layer4.state_dict())

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    images, labels = next(iter(job.valid))
    expected = transform(Image.new("RGB", (40, 30), ["blue", "red"][labels[0]]))
    torch.testing.assert_close(model[:-2](images)[0], expected)

    head, body = job.trainer.optimizer.param_groups
    assert [tuple(each.shape) for each in head["params"]] == [(512,), (512,), (2, 512), (2,)]
    assert (len(body["params"]), body["lr"] < head["lr"]) == (len(list(original.parameters())) - 2, True)


def test_it_predicts_as_the_trained_model_does_without_its_photos_or_a_download(monkeypatch):
    assert run("new --images photos --pretrained") == 0
    assert run("train recipe.py --size 32 --batch-size 8 --epochs 1") == 0
    job = load_recipe(Path("recipe.py"))(size=32)
    image = next(image for image, label in job.valid.dataset if label == 1)  # all red ones are alike
    probabilities = treadle.load_weights(job.trainer.model, "runs/recipe").eval()(image[None]).softmax(1)[0]
    shutil.copy("photos/red/0.png", "new.png")
    shutil.rmtree("photos")
    go_offline(monkeypatch)
    assert run("predict recipe.py new.png --out out.csv") == 0
    _, (file, label, probability) = csv.reader(Path("out.csv").read_text().splitlines())
    assert (file, label) == ("new.png", ["blue", "red"][probabilities.argmax()])
    assert float(probability) == pytest.approx(probabilities.max().item(), abs=1e-5)


@pytest.mark.parametrize(("name", "cause"), [("", "no route to host"), ("resnet19", "Unknown model")])
def test_weights_that_cannot_be_fetched_are_explained_and_nothing_is_written(name, cause, monkeypatch, capsys):
    go_offline(monkeypatch)
    assert (run(f"new --images photos --pretrained {name}"), Path("recipe.py").exists()) == (1, False)
    message = capsys.readouterr().err
    assert ("cannot fetch the weights" in message, cause in message) == (True, True)


def test_a_copied_folder_stands_in_for_the_network():
    timm.models.save_for_hf(timm.create_model("test_resnet"), "copied", safe_serialization=True)
    assert run("new --images photos --pretrained local-dir:copied") == 0
    assert run("train recipe.py --size 64 --epochs 1") == 0
    assert run("predict recipe.py photos --out out.csv") == 0
