"""The examples, and the code in the README and the docs."""

import gzip
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx
from tests.helpers import ROOT, log_of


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


@pytest.mark.parametrize("page", ["README.md", "docs/training.md"])
def test_a_pages_code_runs_and_learns(page):
    """A block marked `python` runs after those above it; one marked `py` only shows a signature."""
    Path("page.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))))
    losses = runpy.run_path("page.py")["history"]["valid_loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("example", ["fashion_mnist", "image_folder", "wine"])
def test_an_example_passes_check(example):
    if example != "wine" and not DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    command = [sys.executable, "-m", "treadle", "check", ROOT / f"examples/{example}.py"]
    result = subprocess.run(command + ["--limit", "1500"] * (example != "wine"), capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("pass  "), result.stderr) == (0, 3, ""), result.stdout


@pytest.mark.parametrize("page", ["loading", "workers", "streams", "datasets", "tables", "packs", "check"])
def test_a_pages_code_runs_as_a_script(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"))
    Path("page.py").write_text("\n".join(blocks))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert (bool(blocks), result.returncode, "Warning" in result.stderr) == (True, 0, False), result.stderr


def test_the_table_example_learns_and_predicts_from_its_run():
    output = subprocess.check_output([sys.executable, ROOT / "examples/wine.py"], text=True)
    assert max(line["valid_accuracy"] for line in log_of("runs/wine") if "valid_accuracy" in line) > 0.9
    assert output.endswith("Predicted: ['class_0', 'class_1', 'class_2']\n")


@pytest.mark.skipif(not DEBIAN_FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_folder_example_learns_from_real_images_and_alike_from_their_pack():
    command = [sys.executable, "-m", "treadle", "train", ROOT / "examples/image_folder.py", "--limit", "1500"]
    subprocess.run([*command, "--run-dir", "folder"], check=True)
    subprocess.run([*command, "--run-dir", "pack", "--packed"], check=True)
    assert log_of("folder")[-1]["valid_accuracy"] > 0.7
    assert log_of("pack") == log_of("folder")
