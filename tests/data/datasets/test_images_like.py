"""New images, with the classes of a training set or a run."""

from pathlib import Path

import pytest
from PIL import Image

import treadle
from treadle.data import ImageFolder


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), "red").save(name)


@pytest.fixture(params=["dataset", "run"])
def like(request):
    write("train/cat/1.png", "train/dog/1.png")
    Path("run").mkdir()
    Path("run/encoding.json").write_text('{"format": 1, "classes": ["cat", "dog"]}')
    return "run" if request.param == "run" else ImageFolder("train")


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (["dog/a.png", "dog/b/c.png"], [1, 1]),
        (["a.png", "b.png"], [-100, -100]),
        (["2024/a.png", "dog/b.png", "e.png"], [-100, -100, -100]),
        (["test/a.png", "train/b.png"], [-100, -100]),
    ],
)
def test_every_image_is_kept_and_all_or_none_have_labels(like, files, labels):
    write(*(f"new/{name}" for name in files))
    images = ImageFolder("new", like=like)
    assert (list(images.paths), images.labels.tolist(), images.classes) == (files, labels, ["cat", "dog"])


def test_one_image_is_a_dataset_of_one(like):
    images = ImageFolder("train/dog/1.png", like=like)
    assert (list(images.paths), images[0][0][:, 0, 0].tolist()) == (["1.png"], [255, 0, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "a run on one"), ("{", "cannot read"), ("[]", "not an encoding"), ('{"format": 2}', "Upgrade")],
)
def test_a_run_without_usable_classes_is_explained(text, message):
    write("run/a.png")
    if text is not None:
        Path("run/encoding.json").write_text(text)
    with pytest.raises(treadle.TreadleError, match=message):
        ImageFolder("run", like="run")
