"""The examples, and the code in the README and the docs."""

import gzip
import json
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx
from tests.distributed.launching import ended, started
from tests.helpers import ROOT, log_of
from treadle.training.recipe import load_recipe

FORTUNES = Path("/usr/share/games/fortunes")


@pytest.fixture(autouse=True)
def _path_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_learns_from_a_few_real_images():
    recipe = ROOT / "examples/fashion_mnist.py"
    command = [
        sys.executable,
        "-m",
        "treadle",
        "train",
        recipe,
        "--limit",
        "1500",
        "--epochs",
        "4",
        "--batch-size",
        "32",
    ]
    output = subprocess.check_output(command, text=True)
    assert float(re.search(r"Test accuracy: (\S+)", output)[1]) > 0.75


IDX = b"\0\0\x08\x02" + struct.pack(">II", 2, 3) + bytes(range(6))


@pytest.mark.parametrize(("name", "content"), [("x.gz", gzip.compress(IDX, mtime=0)), ("x", IDX), ("x.gz", IDX)])
def test_idx_files_are_read_compressed_or_not(name, content):
    Path(name).write_bytes(content)
    assert read_idx(Path(), "x").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("content", [None, b"", IDX[:-1], gzip.compress(IDX, mtime=0)[:-9], b"<html>Not found</html>"])
def test_a_missing_or_damaged_idx_file_is_named(content):
    if content is not None:
        Path("x.gz").write_bytes(content)
    with pytest.raises(treadle.DataError, match=r"x\.gz"):
        read_idx(Path(), "x")


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/tutorial.md", "docs/moving.md"])
def test_a_pages_code_runs_and_learns(page):
    """A block marked `python` runs after those above it; one marked `py` only shows a signature."""
    Path("page.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))))
    losses = runpy.run_path("page.py")["history"]["valid_loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("fashion_mnist", marks=pytest.mark.slow),
        pytest.param("image_folder", marks=pytest.mark.slow),
        "wine",
    ],
)
def test_an_example_passes_check(example):
    if example != "wine" and not DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    build = load_recipe(ROOT / f"examples/{example}.py")
    report = treadle.check(build(**{"limit": 1500} if example != "wine" else {}), seconds=600)
    assert (report.findings, [rung.verdict for rung in report.rungs]) == ([], ["pass"] * 3)


# For each recipe: what it needs, settings for a small size, and a score with the range that it must reach.
RECIPES = {
    "language_model": (FORTUNES, {"limit": 30, "max_length": 24, "max_tokens": 48, "epochs": 1}, "perplexity", 5, 260),
    "detection": (ROOT, {"pages": 600, "epochs": 12, "batch_size": 16}, "recall", 0.6, 1),
    "gan": (ROOT, {"epochs": 30}, "loss", -0.1, 0.3),
    "endless_stream": (FORTUNES, {"steps": 200}, "perplexity", 1, 25),
    "pretrain": (FORTUNES, {"steps": 150, "width": 32, "layers": 1, "context": 32, "lr": 0.01}, "prose_loss", 1, 3.1),
    "staged": (DEBIAN_FOLDER, {"limit": 320, "frozen_steps": 3, "epochs": 2}, "accuracy", 0.5, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_learns_and_passes_check_and_verify(name):
    needed, settings, column, least, most = RECIPES[name]
    if not needed.exists():
        pytest.skip(f"needs {needed}")
    build = load_recipe(ROOT / f"examples/{name}.py")
    assert least < build(**settings).fit()[f"valid_{column}"][-1] <= most
    settings = settings | small_stand_in(name)
    report = treadle.check(build(**settings), seconds=600)
    assert (report.findings, {rung.verdict for rung in report.rungs} - {"unclear"}) == ([], {"pass"})
    assert treadle.verify(build, settings, steps=10).exact


@pytest.mark.slow
@pytest.mark.skipif(not FORTUNES.exists() or sys.platform == "win32", reason="needs Debian's fortunes, and signals")
@pytest.mark.parametrize("ranks", [1, 2])
def test_pretraining_ends_with_the_same_bits_however_it_is_interrupted(ranks):
    command = [sys.executable, "-m", "tests.interruptions", "--count=5", f"--ranks={ranks}", f"--seed={ranks}"]
    status, output, errors = ended(started(command))
    assert status == 0, output + errors
    assert len(json.loads(output)["survived"]) == 5  # one of each kind


def small_stand_in(name):
    """The pretrained models take minutes to check and to verify on a CPU. These are of their classes, but narrow."""
    import transformers

    if name == "language_model":
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("small")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2))
    elif name == "staged":
        model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1]))
    else:
        return {}
    model.save_pretrained("small")
    return {"name": "small", "lr": 0.01}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["loading", "workers", "streams", "mixtures", "datasets", "tables", "packs", "check", "results", "predicting"],
)
def test_a_pages_code_runs_as_a_script(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"))
    Path("page.py").write_text("\n".join(blocks))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    warnings = re.findall(r"Warning(?!: \[data-wait\]).*", result.stderr)  # on a busy machine, any run may wait
    assert (bool(blocks), result.returncode, warnings) == (True, 0, []), result.stderr


@pytest.mark.slow
def test_the_table_example_learns_and_predicts_from_its_run():
    output = subprocess.check_output([sys.executable, ROOT / "examples/wine.py"], text=True)
    assert max(line["valid_accuracy"] for line in log_of("runs/wine") if "valid_accuracy" in line) > 0.9
    assert output.endswith("Predicted: ['class_0', 'class_1', 'class_2']\n")


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_folder_example_learns_from_real_images_and_alike_from_their_pack():
    command = [sys.executable, "-m", "treadle", "train", ROOT / "examples/image_folder.py", "--limit", "1500"]
    subprocess.run([*command, "--run-dir", "folder"], check=True)
    subprocess.run([*command, "--run-dir", "pack", "--packed"], check=True)
    assert log_of("folder")[-1]["valid_accuracy"] > 0.7
    assert log_of("pack") == log_of("folder")
