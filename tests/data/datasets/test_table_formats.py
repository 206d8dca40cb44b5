"""Tables in other files than plain CSV, and how their rows are numbered."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import pickle
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import treadle
from tests.helpers import assert_equal
from treadle.data import Lines, Table, split
from treadle.data.datasets.tables import cells
from treadle.data.datasets.tables.table import file_rows, rows_left_out

HEADER = ["size", "colour", "weight", "kind"]
ROWS = [[1.234, "red", 1200, "cat"], [-2, "crème", 30.25, "dog"], [0.125, "red", 4, "cat"]]
TENSORS = (torch.tensor([[1.234, 0, 1, 1200], [-2, 1, 0, 30.25], [0.125, 0, 1, 4]]), torch.tensor([0, 1, 0]))
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CSV = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *ROWS]).encode()
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def written(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(*, merge=(), hide=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hide else "visible"
        for row in rows:
            sheet.append(row)
    for cell_range in merge:
        sheet.merge_cells(cell_range)
    book.active = sheet
    book.save("t.xlsx")
    return "t.xlsx"


def parquet(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)


FILES = {
    "t.csv.bz2": bz2.compress(CSV),
    "t.csv.xz": lzma.compress(CSV),
    "t.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "t.zip": zipped({"data/t.csv": CSV, "__MACOSX/data/._t.csv": b"x"}),
    "t.jsonl": JSONL,
    "t.jsonl.gz": gzip.compress(JSONL),
    "windows.jsonl": JSONL.decode().replace("\n", "\r\n\r\n").encode("utf-16"),
    "quoted.ndjson": JSONL.replace(b"30.25", b'"30.25"').replace(b"-2", b'"-2"'),
    "t.json": json.dumps(RECORDS, indent=2).encode(),
    "text.xls": CSV,
}


@pytest.mark.parametrize("name", FILES)
def test_a_compressed_or_json_file_gives_the_same_tensors(name):
    assert_equal(Table(written(FILES[name], name), "kind").arrays, TENSORS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((FILES[name][:-9], "cut short") for name in ("t.csv.bz2", "t.csv.xz", "t.csv.zst", "t.zip")),
        (zipped({"a.csv": CSV, "b.csv": CSV}), "zip archive of 2 files"),
        (JSONL + b'\n{"size": 1,', "line 5, is not JSON"),
        (b'{"size": {"0": 1}, "kind": {"0": "cat"}}', "nested values, and no rows"),
        (JSONL + b"[1]", "row 4, is no JSON object"),
        (JSONL + b'\n{"colour": "red", "weight": 1, "kind": "cat"}', 'row 5, column "size": the cell is empty'),
        (JSONL.replace(b"-2", b"[-2]"), '"size" holds list'),
        (JSONL.replace(b"-2", b'{"a": 1}'), '"size" holds struct'),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "as a workbook.*password"),
    ],
    ids=range(12),
)
def test_what_is_wrong_with_such_a_file_is_named(content, message):
    with pytest.raises(treadle.DataError, match=message):
        Table(written(content, "t"), "kind")


def test_json_lines_that_start_with_something_else_are_still_known_by_their_name():
    with pytest.raises(treadle.DataError, match="line 1, is not JSON"):
        Table(written(b"// animals\n" + JSONL, "t.jsonl"), "kind")


def test_lines_names_bzip2_as_the_cause():
    with pytest.raises(treadle.DataError, match="compressed with bzip2"):
        Lines(written(FILES["t.csv.bz2"]))


def test_string_views_in_parquet_are_text():
    def read(*shops, **options):
        columns = {"shop": shops, "x": ["1,5", "2,5", "4,5"]}
        views = {name: pa.array(values, pa.string_view()) for name, values in columns.items()}
        pyarrow.parquet.write_table(pa.table(views), "t.parquet")
        return Table("t.parquet", **options)

    assert read("a", "b", None).arrays[0].tolist() == [[0, 1, 0, 1.5], [0, 0, 1, 2.5], [1, 0, 0, 4.5]]
    with pytest.raises(treadle.DataError, match="row of totals"):
        read("a", "b", "Total")


def test_a_column_of_lists_can_be_excluded():
    records = [record | {"tags": ["a", "b"]} for record in RECORDS]
    parquet("t.parquet", records)
    for path in ("t.parquet", written(json.dumps(records), "t.json")):
        assert_equal(Table(path, "kind", exclude="tags").arrays, TENSORS)


def test_a_folder_of_parquet_parts_is_one_table():
    for name, record in zip(["part-2.parquet", "part-10.parquet", "part-11"], RECORDS, strict=True):
        parquet(f"parts/{name}", [record])
    for name in ("_SUCCESS", ".part-2.parquet.crc", "README"):
        written("", f"parts/{name}")
    assert_equal(Table("parts", "kind").arrays, TENSORS)
    parquet("parts/part-12.parquet", [RECORDS[0], RECORDS[0] | {"size": None}])
    with pytest.raises(treadle.DataError, match=r'part-12.parquet, row 2, column "size"'):
        Table("parts", "kind")
    parquet("parts/part-12.parquet", [RECORDS[0] | {"age": 1}])
    with pytest.raises(treadle.DataError, match='only one has the column "age"'):
        Table("parts", "kind")
    written("", "parts/part-12.parquet")
    with pytest.raises(treadle.DataError, match=r"part-12.parquet is damaged"):
        Table("parts", "kind")


def test_partitions_give_their_column_and_another_folder_is_refused():
    written(CSV)
    with pytest.raises(treadle.DataError, match="a folder without Parquet files"):
        Table(".", "kind")
    pyarrow.parquet.write_to_dataset(pa.Table.from_pylist(RECORDS), "parts", ["kind", "colour"])
    assert_equal(Table("parts", "kind", HEADER[:3]).arrays, tuple(each[[0, 2, 1]] for each in TENSORS))


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": [HEADER, *ROWS]},
        {
            "Notes": [["Read me"], ["Weighed in May"]],
            "Empty": [],
            "Codes": [["a", "b"], [1, 2]],
            "Data": [HEADER, *ROWS],
        },
        {"Old": [HEADER, *ROWS[:2]], "Data": [HEADER, *ROWS], "hide": ["Old"]},
        {"Data": [["Animals"], ["Made", datetime.date(2024, 1, 2)], [], HEADER, *ROWS], "merge": ["A1:D1"]},
        {"Data": [[], [], *([None, *row] for row in [HEADER, *ROWS])]},
        {"Data": [HEADER, [], ROWS[0], [" "], ROWS[1], [], ROWS[2], [], [""]]},
        {"Data": [HEADER, ROWS[0], ["-2", " crème ", "30.25", "dog"], ROWS[2]]},
        {"Data": [["size", "Looks", None, "kind"], HEADER, *ROWS], "merge": ["A1:A2", "B1:C1", "D1:D2"]},
    ],
    ids=range(8),
)
def test_a_workbook_as_people_save_it_gives_the_same_tensors(sheets):
    assert_equal(Table(workbook(**sheets), "kind").arrays, TENSORS)


def test_a_merged_cell_holds_for_each_of_its_rows():
    read = Table(workbook(Data=[HEADER, ROWS[0], ROWS[2], ROWS[1]], merge=["B2:B3", "D2:D3"]), "kind")
    assert_equal(read.arrays, tuple(each[[0, 2, 1]] for each in TENSORS))


def test_a_formula_is_its_saved_value():
    with zipfile.ZipFile(workbook(Data=[["x", "y"], [1.5, "=A2*2"], [2, 7]])) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with pytest.raises(treadle.DataError, match=r'sheet "Data", row 2, column "y".*no spreadsheet has calculated'):
        Table("t.xlsx")
    sheet = "xl/worksheets/sheet1.xml"
    files[sheet] = files[sheet].replace(b"<v />", b"<v>3</v>").replace(b"<v></v>", b"<v>3</v>")
    assert Table(written(zipped(files), "t.xlsx")).arrays[0].tolist() == [[1.5, 3], [2, 7]]


@pytest.mark.parametrize(
    ("values", "message", "options", "expected"),
    [
        ([1, "#DIV/0!", 3], "row 3.*#DIV/0!.*fill=", {"fill": "mean"}, [1, 2, 3]),
        ([1.234, "n/a", 987], "row 3.*'n/a' is no number", {"fill": 0}, [1.234, 0, 987]),
        ([1.234, "1,5", 2.5], "row 3.*decimal mark", {"decimal": ","}, [1.234, 1.5, 2.5]),
        (["1.234", 5], "fraction or thousands", {"decimal": ","}, [1234, 5]),
        (["01234", 20095], "starts with a zero", {"numeric": "x"}, [1234, 20095]),
        (
            [datetime.date(2024, 1, 2), datetime.date(2023, 5, 6)],
            "'2024-01-02' looks like a date",
            {"categorical": "x"},
            [1, 0],
        ),
    ],
    ids=range(6),
)
def test_a_workbooks_cell_that_is_in_doubt_is_asked_about(values, message, options, expected):
    path = workbook(Data=[["x", "kind"], *([value, "cat"] for value in values)])
    with pytest.raises(treadle.DataError, match=message):
        Table(path, "kind")
    assert Table(path, "kind", one_hot=False, **options).arrays[0][:, 0].tolist() == pytest.approx(expected)


def test_an_error_cell_among_text_is_not_an_empty_category_in_silence(capsys):
    clean = Table(workbook(data=[HEADER, *ROWS]), "kind")
    assert capsys.readouterr().err == ""
    path = workbook(data=[HEADER, *ROWS, [1, "#N/A", 2, "dog"]])
    table = Table(path, "kind")
    assert table.feature_names == [clean.feature_names[0], "colour=", *clean.feature_names[1:]]
    Table(path, like=table)
    said = "in ['colour'], an empty cell is a category of its own. So is a cell with an error"
    assert capsys.readouterr().err.count(said) == 2


def test_an_empty_column_does_not_shift_those_of_a_workbook_without_a_header_in_silence(capsys):
    names = ["a", "b", "c", "y"]
    train = Table(workbook(data=[[1, 2, 3, 0.5], [4, 5, 6, 1.5]]), "y", header=names)
    assert Table(workbook(data=[[None, 7, 8, 9]]), like=train, header=names).arrays[0].tolist() == [[7, 8, 9]]
    assert "3 columns with values, which are read as ['a', 'b', 'c']" in capsys.readouterr().err
    with pytest.raises(treadle.DataError, match="has 3 columns, and header= has 4"):
        Table(workbook(data=[[1, None, 3, 0.5]]), like=train, header=names)


@pytest.mark.parametrize("start", ["<html>", "\ufeff<table border=1>", '<?xml version="1.0"?>', "\n<!DOCTYPE html>"])
def test_a_web_page_that_is_named_as_a_workbook_is_called_what_it_is(start):
    with pytest.raises(treadle.DataError, match="is HTML or XML"):
        Table(written(f"{start}\n<tr><td>size</td></tr>\n<tr><td>1</td></tr>", "t.xls"))


def test_of_several_sheets_that_fit_the_first_is_read_with_a_warning():
    path = workbook(Train=[HEADER, *ROWS], Test=[HEADER, ROWS[1]])
    with pytest.warns(treadle.TreadleWarning, match=r"several-sheets.*\['Train', 'Test'\].*sheet="):
        trained = Table(path, "kind")
    assert_equal(Table(path, like=trained, sheet="test").arrays, tuple(each[1:2] for each in TENSORS))
    for options, message in [({"sheet": "Other"}, "has no sheet"), ({"target": "age"}, "no sheet with the columns")]:
        with pytest.raises(treadle.DataError, match=message):
            Table(path, **options)
    with pytest.raises(treadle.ConfigError, match="sheet= is for a workbook"):
        Table(written(CSV), sheet="Train")


def test_a_workbook_without_a_header_takes_names():
    path = workbook(Data=[[None, *row] for row in ROWS])
    with pytest.raises(treadle.DataError, match="no header"):
        Table(path, "kind")
    trained = Table(path, "kind", header=HEADER)
    assert_equal(trained.arrays, TENSORS)
    for new in (workbook(Data=[[None, *row[:3]] for row in ROWS]), written("1.234,red,1200\n")):
        assert_equal(Table(new, like=trained, header=HEADER)[0], (TENSORS[0][0],))


def trained_on_two_numbers(**options):
    return Table(written("a,b,kind\n1,2,x\n3,4,y\n", "train.csv"), "kind", **options)


@pytest.mark.parametrize(
    ("content", "fill", "rows", "left_out", "said"),
    [
        ("a,b\n1.5,2.5\n,\n2.5,3.5\n", 9, [2, 3, 4], [], ""),
        ("a,b\r\n1.5,2.5\r\n,\r\n2.5,3.5", None, [2, 4], [3], "row 3."),
        ("a,b,kind\n1.5,2.5,x\n,,\n2.5,3.5,y\n", 9, [2, 4], [3], "row 3."),
        ("a,b\n1.5,2.5\n\n2.5,3.5\n\n\n", 9, [2, 4], [3], "row 3."),
        ("a,b\n\n1.5,2.5\n,\n2.5,3.5\n,\n,\n", 9, [3, 4, 5], [2, 6, 7], "rows 2, 6 to 7."),
        ('New\n\na,b,note\n1.5,2.5,"two\nlines"\n"", "",\n2.5,3.5,\n', 9, [4, 5, 6], [], ""),
        ([["a", "b"], [1.5, 2.5], [], [2.5, 3.5]], 9, [2, 3, 4], [], ""),
        ([["a", "b"], [1.5, 2.5], [], [2.5, 3.5]], None, [2, 4], [3], "row 3."),
        ('{"a": 1.5, "b": 2.5}\n\n{}\n{"b": 3.5, "a": 2.5}\n', 9, [1, 3, 4], [2], "row 2."),
    ],
    ids=range(9),
)
def test_a_row_of_a_file_to_predict_is_an_example_or_is_named(content, fill, rows, left_out, said, capsys):
    path = workbook(Data=content) if isinstance(content, list) else written(content)
    new = pickle.loads(pickle.dumps(Table(path, like=trained_on_two_numbers(fill=fill))))
    assert new.arrays[0].tolist() == [[1.5, 2.5], *[[9, 9]] * (len(rows) - 2), [2.5, 3.5]]
    assert (file_rows(new).tolist(), rows_left_out(new)) == (rows, left_out)
    assert capsys.readouterr().err.partition("left out the blank ")[2].partition("\n")[0] == said


def test_in_a_file_of_one_column_a_blank_line_is_an_empty_cell():
    new = Table(written("a\n1\n\n3\n\n"), like=trained_on_two_numbers(exclude="b", fill=9))
    assert new.arrays[0].tolist() == [[1], [9], [3]]


def test_the_parts_of_a_split_know_their_rows():
    table = Table(written("x,kind\n2,a\n\n4,b\n,\n6,a\n7,b\n"), "kind")
    for part in split(table, 0.5):
        assert file_rows(part).tolist() == part.arrays[0][:, 0].tolist()


def test_a_file_to_predict_may_have_any_targets_if_they_are_excluded():
    trained, path = trained_on_two_numbers(), written("a,b,kind\n1,2,?\n3,4,\n5,6,z\n")
    assert_equal(Table(path, like=trained, exclude="Kind").arrays, (torch.tensor([[1.0, 2], [3, 4], [5, 6]]),))
    with pytest.raises(treadle.ConfigError, match="like= decides"):
        Table(path, like=trained, exclude="a")


@pytest.mark.parametrize(("row", "remedy"), [("1,,p", "train with fill=."), ("4,6,Total", "Remove the row.")])
def test_with_like_no_remedy_names_an_argument_that_like_refuses(row, remedy):
    with pytest.raises(treadle.DataError) as caught:
        Table(written(f"a,b,who\n1,2,q\n{row}\n"), like=trained_on_two_numbers())
    assert (str(caught.value).endswith(remedy), "categorical=" in str(caught.value)) == (True, False)


def test_the_work_of_finding_columns_is_linear_in_their_number(monkeypatch):
    def comparisons(width):
        path = written("\n".join([",".join(f"x{k}" for k in range(width)), ",".join("1" * width)]))
        trained, calls = Table(path), []
        monkeypatch.setattr(cells, "name_key", lambda name: calls.append(name) or name)
        Table(path, like=trained)
        return len(calls)

    assert 0 < comparisons(100) <= 10 * comparisons(10)


def test_running_out_of_memory_for_categories_gives_the_remedy(monkeypatch):
    zeros = np.zeros

    def limited(shape, *args, **options):
        if shape == (3, 4):
            raise MemoryError
        return zeros(shape, *args, **options)

    monkeypatch.setattr(np, "zeros", limited)
    with pytest.raises(treadle.DataError, match=r'"colour" has 2 categories.*one_hot=False'):
        Table(written(CSV), "kind")
    assert Table("t.csv", "kind", one_hot=False).arrays[0].shape == (3, 3)
