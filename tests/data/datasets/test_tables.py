import gc
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch import nn

import treadle
from tests.helpers import assert_equal, trainer_for
from treadle import Loader
from treadle.data import Table, folds, split

CLEAN = "size,colour,weight,kind\n1.5,red,1200,cat\n-2,crème,30.25,dog\n0.125,red,4,cat\n"
SEMI = CLEAN.replace(",", ";").replace(".", ",")
FEATURES = torch.tensor([[1.5, 0, 1, 1200], [-2, 1, 0, 30.25], [0.125, 0, 1, 4]])


def table(content, target="kind", *features, name="t.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(name, target, *features, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("è", "e\u0300"),
        CLEAN.replace("\n", "\r\n") + "\x1a",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,,\n   \n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("cat\n", "cat,\n").replace("dog\n", "dog,\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.upper(),
        CLEAN.replace("1200", '"1,200"').replace("-2", "\u22122").replace("0.125", "1.25E-01").replace(",4", ",+4."),
        CLEAN.replace(",red", ', "red"').replace("kind", '"kind"'),
        CLEAN.replace("size", '"size\n(cm)"'),
        "\n\nAnimals, as weighed\n\n" + CLEAN,
        "Animals,,,\nMade:,2024,,\n,,,\n" + CLEAN,
        "".join("," + line for line in CLEAN.splitlines(True)),
        SEMI,
        SEMI.replace("1200", "1.200,00"),
        SEMI.replace("1200", "1\u00a0200"),
        SEMI.replace("size", "size, cm").replace("weight", "weight, kg"),
        SEMI.replace(";", "\t").encode("utf-16"),
        "sep=;\r\n" + SEMI,
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
    ids=repr,
)
def test_a_file_as_people_save_it_gives_the_same_tensors(content):
    read = table(content)
    assert_equal(read.arrays, (FEATURES, torch.tensor([0, 1, 0])))
    assert [name.lower() for name in read.classes] == ["cat", "dog"]
    assert table(content, None).arrays[0].shape == (3, 6)


def test_parquet_gives_the_same_and_its_gaps_are_named():
    columns = {
        "size": pa.array([1.5, -2, 0.125], pa.float32()),
        "colour": pa.array(["red", "crème", "red"]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(
        pa.table(columns | {"weight": [1200, 30.25, 4], "kind": [False, True, False]}), "t.parquet"
    )
    assert_equal(Table("t.parquet", "kind").arrays, (FEATURES, torch.tensor([0, 1, 0])))
    pyarrow.parquet.write_table(pa.table({"a": [1, None, 5], "b": [[1]] * 3}), "t.parquet")
    assert Table("t.parquet", exclude="b", fill="mean").arrays[0].tolist() == [[1], [3], [5]]
    for features, message in (("a", 'row 2, column "a": the cell is empty'), ("b", "holds list")):
        with pytest.raises(treadle.DataError, match=message):
            Table("t.parquet", features=features)
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes()[:-9])
    with pytest.raises(treadle.DataError, match="cut short"):
        Table("t.parquet")


@pytest.mark.parametrize(("encoding", "text"), [("utf-8", "a"), ("utf-8", "é"), ("utf-8-sig", "é"), ("cp1252", "é")])
def test_a_large_file_is_read_alike(encoding, text):
    content = "Title\nx,kind\n" + f'0.123456789012345678,"{text}"\n' * 40_000
    assert (len(read := table((content + "5,b").encode(encoding))), read[-1][0], text in read.classes) == (
        40_001,
        5,
        True,
    )
    with pytest.raises(treadle.DataError, match="row 40003"):
        table((content + "?,b").encode(encoding))


def test_examples_batches_and_names():
    read = table(CLEAN, "weight", ["Colour", "size"], one_hot=False)
    assert_equal(read[1], (torch.tensor([0.0, -2]), torch.tensor([30.25])))
    assert_equal(next(iter(Loader(read, 3))), read.arrays)
    assert (read.classes, read.feature_names, list(read.column("kind"))) == (
        None,
        ["colour", "size"],
        ["cat", "dog", "cat"],
    )
    assert table(CLEAN).feature_names == ["size", "colour=crème", "colour=red", "weight"]
    assert table(CLEAN, ["weight", "size"]).arrays[1].tolist() == [[1200, 1.5], [30.25, -2], [4, 0.125]]


def column(*cells, delimiter=","):
    return f"x{delimiter}kind\n" + "".join(f"{cell}{delimiter}cat\n" for cell in cells)


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        (column(1, "", 4, 10), 'row 3, column "x": the cell is empty.*fill=', {"fill": "median"}, [1, 4, 4, 10]),
        (
            "Title\n\n" + column(1, 2, "n/a", "oops"),
            "row 6, .*'n/a' is no number.*1 more",
            {"fill": {"X": 0}},
            [1, 2, 0, 0],
        ),
        (column(1.5, "nan"), "row 3", {"fill": "mean"}, [1.5, 1.5]),
        (column(1, 2, "3+"), "'3\\+' is no number", {"categorical": "x"}, [0, 1, 2]),
        (column("a", "b", 3), "row 4, .*number in a column of text", {"categorical": "x"}, [1, 2, 0]),
        (column("01234", "20095"), "starts with a zero", {"numeric": "x"}, [1234, 20095]),
        (column("1.234", 5, delimiter=";"), "fraction or thousands", {"decimal": ","}, [1234, 5]),
        (column('"1,234"', 5), "fraction or thousands", {"decimal": "."}, [1234, 5]),
        (column("12%", "5%"), "looks like a date or an amount", {"categorical": "x"}, [0, 1]),
        (column("$5", "$6"), "looks like", {"categorical": "x"}, [0, 1]),
        (column("2024-01-02", "2024-01-01"), "looks like a date", {"categorical": "x"}, [1, 0]),
        (column("Yes", "yes"), "'yes' is 'Yes' elsewhere", {"categorical": "x"}, [0, 1]),
        (column("a", "Total"), "row of totals", {"categorical": "x"}, [0, 1]),
        (
            column(*(f"n{k:02d}" for k in range(60))),
            "60 different texts.*exclude",
            {"categorical": "x"},
            list(range(60)),
        ),
        (",x,kind\n0,7,cat\n1,8,cat\n", "row numbers", {"exclude": "column 1"}, [7, 8]),
        ("5.1,cat\n4,cat\n", "no header.*header=", {"header": ["x", "kind"]}, [5.1, 4]),
        (column(1, 2, delimiter=":"), "no column", {"delimiter": ":"}, [1, 2]),
        (column("\u0081", "b").encode("latin-1"), "line 2, is not in utf-8", {"encoding": "latin-1"}, [1, 0]),
    ],
    ids=range(18),
)
def test_what_is_in_doubt_is_asked_and_can_be_answered(content, message, options, expected):
    with pytest.raises(treadle.DataError, match=message):
        table(content)
    assert table(content, one_hot=False, **options).arrays[0][:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (column(1, 2, "12 kg"), {"fill": 0}, "'12 kg' is no number"),
        (column(1.5, 2.5, "3,5", delimiter=";"), {}, "'3,5' is no number"),
        (column(1.5, "1e99"), {}, "too large"),
        (column(1.5, "inf"), {}, "row 3"),
        (column("", ""), {}, "has no values"),
        (CLEAN + "1,red\n", {}, "row 5, has 2 cells"),
        (CLEAN + "1,red,2,cat,3\n", {}, "row 5, has 5 cells"),
        (CLEAN.replace("dog", '"dog'), {}, "row 3, has a quote"),
        (CLEAN.replace("dog", ""), {"fill": 0}, 'row 3, column "kind": the cell is empty'),
        (CLEAN.replace("size", "weight"), {}, 'two columns named "weight"'),
        (CLEAN.replace("kind", "kinds"), {}, 'Did you mean "kinds"'),
        (CLEAN + CLEAN, {}, "row 5, is the header again"),
        ("x,kind\n", {}, "no rows"),
        ("", {}, "no rows"),
        (b"PK\x03\x04", {}, "workbook"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "cut short"),
        (CLEAN, {"features": ["kind"]}, "apart from the target"),
        (CLEAN, {"fill": "mode"}, "fill must be"),
        (CLEAN, {"encoding": "klingon"}, "encoding must"),
        (CLEAN, {"exclude": 3}, "exclude must"),
    ],
    ids=range(20),
)
def test_what_is_wrong_is_named(content, options, message):
    with pytest.raises(treadle.TreadleError, match=message):
        table(content, **options)


@pytest.mark.parametrize(
    ("last", "result"),
    [("7,5;a", 7.5), ("1.234,5;a", 1234.5), ("1.234;a", "thousands"), (";a", "row 90002"), ("0x10;a", "no number")],
)
def test_the_end_of_a_long_file_is_read_as_carefully_as_its_start(last, result):
    content = "x;kind\n" + "12;a\n" * 90_000 + last
    if isinstance(result, str):
        with pytest.raises(treadle.DataError, match=result):
            table(content)
    else:
        assert table(content).arrays[0][-2:, 0].tolist() == [12, result]


@pytest.mark.parametrize(
    ("values", "options", "classes", "targets"),
    [
        ([0, 2, 1, 0], {}, ["0", "1", "2"], [0, 2, 1, 0]),
        ([2.0, 1.0], {}, ["1", "2"], [1, 0]),
        ([1, -1], {}, ["-1", "1"], [1, 0]),
        ([0, 1], {"numeric": "y"}, None, [[0], [1]]),
        ([10, 9, 9, 10], {"categorical": "y"}, ["9", "10"], [1, 0, 0, 1]),
        ([100, 250, 300], {}, None, [[100], [250], [300]]),
        ([0.5, 1], {}, None, [[0.5], [1]]),
    ],
)
def test_a_target_of_numbers_is_never_decided_silently(values, options, classes, targets, capsys):
    read = table("x,y\n" + "".join(f"1,{value}\n" for value in values), "y", **options)
    assert (read.classes, read.arrays[1].tolist()) == (classes, targets)
    assert ('"y" is read as' in capsys.readouterr().err) == (not options and 0.5 not in values)


def test_a_target_that_may_be_either_is_asked_about():
    with pytest.raises(treadle.DataError, match="classes or amounts"):
        table("x,y\n" + "1,3\n1,5\n" * 2, "y")


ROWS = "x,flat,colour,who,kind\n1,0.1,red,p,cat\n3,0.1,blue,p,dog\n,0.1,red,p,cat\n100,0.1,green,q,eel\n,7,red,q,cat\n"


def fitted():
    with pytest.warns(treadle.TreadleWarning, match=r"unseen-category.*row 5, column \"colour\": 'green'"):
        return split(table(ROWS, exclude="who", fill="mean", standardize=True), 2, groups="who")


def test_all_is_fitted_on_the_training_rows_and_reused():
    train, valid = fitted()
    std = np.std([1, 3, 2])
    assert np.allclose(train.arrays[0], [[-1 / std, 0, 0, 1], [1 / std, 0, 1, 0], [0, 0, 0, 1]])
    assert np.allclose(valid.arrays[0], [[98 / std, 0, 0, 0], [0, 6.9, 0, 1]])
    assert (train.classes, valid.labels.tolist(), list(valid.indices)) == (["cat", "dog", "eel"], [2, 0], [3, 4])


def test_each_fold_is_fitted_to_its_own_training_rows():
    for train, valid in folds(table(column(*range(9)), standardize=True), 3):
        own = np.array(train.indices)
        assert np.allclose(valid.arrays[0][:, 0], (np.array(valid.indices) - own.mean()) / own.std())


def test_the_encoding_is_saved_with_the_run_and_another_is_refused():
    (train, valid), new = fitted(), "COLOUR;other;flat;x\nRed;z;0,1;3\nblue;z;0,1;\n"
    trainer = trainer_for(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.01)
    trainer.fit(Loader(train), Loader(valid), epochs=1, run_dir="run")
    saved = torch.load(next(Path("run/checkpoints").iterdir()), weights_only=True)["encoding"]
    assert saved == json.loads(Path("run/encoding.json").read_text())
    for like in (train, "run"):
        read = table(new, None, name="new.csv", like=like)
        assert np.allclose(read.arrays[0], [[1 / np.std([1, 3, 2]), 0, 0, 1], [0, 0, 1, 0]])
        assert (trainer.predict(Loader(read)).shape, read.classes) == ((2, 3), train.classes)
    own = table(new.replace("Red", "red"), None, ["x", "flat", "colour"], fill=0, standardize=True)
    with pytest.raises(treadle.ConfigError, match=r'"x" has the mean 1\.5, not 2\.0.*like='):
        trainer.predict(Loader(own))
    with pytest.raises(treadle.ConfigError, match="valid is not encoded as training is"):
        trainer.fit(Loader(train), Loader(own), epochs=1)
    with pytest.raises(treadle.DataError, match="'fox' is not among the training classes"):
        table("x,flat,colour,kind\n1,1,red,fox\n", like=train)
    with pytest.raises(treadle.ConfigError, match="Leave out"):
        Table("t.csv", like=train, standardize=True)
    with pytest.raises(treadle.DataError, match=r"encoding\.json"):
        Table("t.csv", like="nowhere")


def test_pyarrow_and_pillow_are_imported_on_use_and_a_missing_one_is_named():
    code = "import sys, treadle; assert not {'pyarrow', 'PIL'} & set(sys.modules); sys.modules['pyarrow'] = None"
    result = subprocess.run([sys.executable, "-c", f"{code}; treadle.data.Table('x')"], capture_output=True, text=True)
    assert "pip install pyarrow" in result.stderr


def test_only_numbers_in_use_have_a_say_in_the_decimal_mark():
    tagged = 'tags,w,kind\n"1,2",1.234,a\n"3,4",2.500,b\n"2,5",3.125,a\n'
    for options in ({"exclude": "tags"}, {"features": "w"}):
        assert table(tagged, **options).arrays[0].flatten().tolist() == pytest.approx([1.234, 2.5, 3.125])
    with pytest.raises(treadle.DataError, match="Give decimal="):
        table("version;w;kind\n1.2;1,234;a\n1.3;2,500;b\n1.2;3,125;a\n", categorical="version")


def test_numbers_as_text_in_parquet_follow_the_same_rules():
    pyarrow.parquet.write_table(pa.table({"w": ["1,234", "2,500"], "y": [1.0, np.nan]}), "t.parquet")
    assert Table("t.parquet", None, "w", decimal=",").arrays[0].flatten().tolist() == pytest.approx([1.234, 2.5])
    with pytest.raises(treadle.DataError, match="Give decimal="):
        Table("t.parquet", None, "w")
    with pytest.raises(treadle.DataError, match=r"row 2.*empty"):
        Table("t.parquet", "y", "w", categorical="y", decimal=",")


@pytest.mark.parametrize("tail", ["", ",,\n"])  # a blank row takes the file off the quick path
@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ("Total,7,a", {"exclude": "n"}, "row 402.*totals"),
        ("Total,7,a", {"fill": 0}, "row 402.*totals"),
        ("n,x,kind", {"fill": 0}, "row 402, is the header again"),
        ("01234,7,a", {}, "row 402.*starts with a zero"),
        ("5,inf,a", {"fill": 0}, "row 402"),
        ("5,7,NA", {}, "row 402.*'NA' is no class"),
    ],
)
def test_a_late_row_that_is_no_example_is_named(last, options, message, tail):
    rows = "".join(f"{90_000 + k},{k}.5,{'ab'[k % 2]}\n" for k in range(400))
    with pytest.raises(treadle.DataError, match=message):
        table(f"n,x,kind\n{rows}{last}\n{tail}", **options)


def test_a_row_of_units_is_not_filled():
    with pytest.raises(treadle.DataError, match=r"row 2.*units"):
        table("w,h,kind\nkg,cm,class\n1,2,a\n3,4,b\n", fill=0, header=1)


def test_groups_are_the_files_own_text_whatever_the_spelling():
    ids = [str(1234567890123456700 + k) for k in range(10)]
    read = table("id,x,kind\n" + "".join(f"{each},0.5,a\n" for each in ids), exclude="id")
    assert (read.column("id").tolist(), len(folds(read, 10, groups="id"))) == (ids, 10)
    people = table("p,x,kind\nAnn,1,a\n1,2,a\nann,3,a\n1.0,4,a\n", exclude="p")
    assert sorted(part.indices.tolist() for part in split(people, 0.5, groups="p")) == [[0, 2], [1, 3]]


def test_a_file_to_predict_may_have_an_empty_target_but_no_other():
    trained = table(CLEAN)
    assert len(table("size,colour,weight,kind\n1,red,2,\n", None, name="new.csv", like=trained)[0]) == 1
    with pytest.raises(treadle.ConfigError, match="like= decides"):
        table(CLEAN, "size", like=trained)


@pytest.mark.parametrize("blank_row", ["", " \n"])
def test_arrows_threads_are_given_no_python_object_which_could_abort_the_exit(blank_row, monkeypatch):
    import pyarrow.csv

    read_csv, reads = pyarrow.csv.read_csv, []

    def watched(file, read, parse, convert):
        is_copy = pyarrow.total_allocated_bytes() - allocated >= file.size()
        reads.append((is_copy, read.use_threads and parse.invalid_row_handler is not None))
        return read_csv(file, read, parse, convert)

    monkeypatch.setattr(pyarrow.csv, "read_csv", watched)
    Path("t.csv").write_text("x,y\n" + "1.5,a\n" * 20_000 + f"{blank_row}2.5,b\n")
    gc.collect()
    allocated = pyarrow.total_allocated_bytes()
    assert Table("t.csv", "y").arrays[0][-2:].tolist() == [[1.5], [2.5]]
    assert set(reads) == {(True, False)}
