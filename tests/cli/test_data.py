"""`treadle new` on real data, and `treadle pack`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, log_of
from treadle.cli.main import main
from treadle.data import Packed

ODD = 'it\'s "size=size)" {é} \\n' if sys.platform != "win32" else "it's {é}"


def trained(*arguments, flags=()):
    assert (main(["new", *arguments]), main(["check", "recipe.py"]), main(["train", "recipe.py", *flags])) == (0, 0, 0)
    assert len(Path("recipe.py").read_text("utf-8").splitlines()) < 60
    return log_of("runs/recipe")[-1]


def write_images(folder):
    for number in range(40):
        (file := Path(folder, "dark" if number % 2 else "light", f"{number}.jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(np.random.randint(100 if number % 2 else 256, size=(30 + number, 50, 3), dtype=np.uint8)).save(
            file
        )


@pytest.mark.parametrize("by_table", [False, True])
def test_a_recipe_for_images_trains_as_written(by_table):
    write_images(ODD)
    Path("labels.csv").write_text("id,x,class\n" + "".join(f"{k},0,{k % 2}\n" for k in range(40)))
    labels = ["--labels", "labels.csv", "--columns", "id", "class"] * by_table
    assert trained("--images", ODD, *labels)["valid_accuracy"] == 1


def test_a_recipe_for_a_class_trains_as_written():
    from sklearn.datasets import load_wine

    load_wine(as_frame=True).frame.rename(columns={"target": ODD}).to_csv(f"{ODD}.csv", sep=";", decimal=",")
    assert trained("--table", f"{ODD}.csv", "--target", ODD, "--exclude", "column 1")["valid_accuracy"] > 0.9


def test_a_recipe_for_an_amount_trains_as_written():
    rows = [f"{k if k != 7 else ''},{'ab'[k % 2]},{1000 * k + 50_000 * (k % 2) + 900_000}\n" for k in range(300)]
    Path("t.csv").write_text("x,kind,price\n" + "".join(rows))
    assert trained("--table", "t.csv", "--target", "price", "--fill", "median")["valid_mae"] < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("as_json", [False, True])
def test_a_recipe_for_text_trains_as_written(as_json):
    lines = (ROOT / "LICENSE").read_text().splitlines() * 8
    file = Path("t.jsonl" if as_json else "t.txt")
    file.write_text("\n".join(json.dumps({ODD: line}) if as_json else line for line in lines))
    assert trained("--text", str(file), *["--field", ODD] * as_json)["valid_perplexity"] < 20


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("new --table t.csv", "needs --target"),
        ("new --target x", "goes with --table"),
        ("new --table t.csv --target kind", 'no column "kind"'),
        ("new --images nowhere", "cannot read"),
        ("new --text t.jsonl", r"['a'] as --field"),
        ("pack t.csv p", "not a folder of images"),
        ("pack source.py:missing p", "no function missing"),
        ("pack source.py:f p --size 3", "--size is for a folder"),
    ],
)
def test_wrong_data_is_explained_and_nothing_is_written(command, message, capsys):
    Path("t.csv").write_text("x,y\n1,2\n")
    Path("t.jsonl").write_text('{"a": "b"}\n' * 9)
    Path("source.py").touch()
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert not {"recipe.py", "p"} & {path.name for path in Path().iterdir()}


def test_packing_a_folder_or_a_functions_dataset(capsys):
    write_images("root")
    assert main(["pack", "root", "p", "--size", "6", "8", "--crop", "--num-workers", "2"]) == 0
    assert (Packed("p")[0][0].shape, Packed("p").classes) == ((3, 6, 8), ["dark", "light"])
    output = capsys.readouterr()
    assert ("p has 40 examples" in output.out, "40/40" in output.err) == (True, True)
    Path("source.py").write_text("def squares():\n    return [k * k for k in range(4)]\n")
    assert (main(["pack", "source.py:squares", "p"]), list(Packed("p"))) == (0, [0, 1, 4, 9])


def test_what_a_message_asks_for_can_be_given_as_a_flag():
    Path("t.csv").write_text("".join(f"{k % 2}.5,{'ab'[k % 2]}\n" for k in range(60)))
    assert trained("--table", "t.csv", "--target", "kind", "--header", "x", "kind")["valid_accuracy"] == 1
    Path("t.txt").write_bytes("café\n".encode("cp1252") * 20)
    assert (main(["new", "b", "--text", "t.txt", "--encoding", "cp1252"]), main(["train", "b.py"])) == (0, 0)


@pytest.mark.parametrize("odd", ['{"text": null}', '{"other": "a"}', '"a"'])
def test_every_record_must_have_its_text(odd, capsys):
    Path("t.jsonl").write_text('{"text": "a"}\n' * 2000 + odd)
    assert (main(["new", "--text", "t.jsonl"]), "record 2,001" in capsys.readouterr().err) == (1, True)
