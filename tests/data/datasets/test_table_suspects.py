"""What a Table reads, and warns of. Any warning that a test does not expect is an error."""

from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.data import Table, split
from treadle.data.datasets.tables.table import identifiers_in, suspects_of

ROWS = 60
NOISE = np.random.default_rng(0).normal(size=ROWS).round(4)
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun"]


def written(content):
    Path("t.csv").write_text(content, "utf-8")
    return "t.csv"


def with_column(name, cell):
    """A file that is sorted by class. `cell` makes the column `name` from a row's index."""
    rows = [f"{cell(k)},{NOISE[k]},{'ab'[k >= ROWS / 2]}" for k in range(ROWS)]
    return written("\n".join([f"{name},noise,kind", *rows]))


@pytest.mark.parametrize(
    ("name", "cell", "code"),
    [
        ("Unnamed: 0", str, "identifier"),
        ("Unnamed: 0.1", lambda k: 3 * SHUFFLED[k], "identifier"),
        ("Zeile", lambda k: k + 1, "identifier"),
        ("#", lambda k: k + 500, "identifier"),
        ("index", lambda k: k * k, "identifier"),
        ("PassengerId", lambda k: 7 * k + 892, "identifier"),
        ("patient_id", lambda k: k // 2, "identifier"),
        ("Order No.", lambda k: 1000 + SHUFFLED[k], "identifier"),
        ("account number", lambda k: 5_000_000 + 9973 * SHUFFLED[k], "identifier"),
        ("sample_id", lambda k: f"S{k // 2}", "identifier"),
        ("month", lambda k: f"{MONTHS[k % 6]}-24", "date-column"),
        ("when", lambda k: f"{['March', 'Okt.', 'janv.'][k % 3]} 2024" if k else "", "date-column"),
        ("when", lambda k: f"Q{1 + k % 4} 2024", "date-column"),
        ("when", lambda k: f"Mon {1 + k % 9} Jan 2024", "date-column"),
        ("sold", lambda k: 20240101 + k % 3, "date-column"),
        ("sold", lambda k: 20240101 + k % 28 if k else 0, "date-column"),
        ("sold", lambda k: 202401 + k % 12, "date-column"),
        ("sold", lambda k: 20240101093000 + k, "date-column"),
        ("Datum", lambda k: 13012024 + 1_000_000 * (k % 3), "date-column"),
    ],
)
def test_an_identifier_or_a_date_is_read_with_one_warning_unless_it_is_meant(name, cell, code):
    path = with_column(name, cell)
    with pytest.warns(treadle.TreadleWarning, match=rf'\[{code}\].*"{name}".*exclude=') as caught:
        table = Table(path, "kind")
    assert (len(caught), [(each.code, each.column) for each in suspects_of(table)]) == (1, [(code, name)])
    assert [each.column for each in identifiers_in(path, "kind")] == [name] * (code == "identifier")
    kind = "numeric" if len(table.feature_names) == 2 else "categorical"
    assert Table(path, "kind", **{kind: name}).arrays[0].equal(table.arrays[0])
    assert Table(path, like=table).arrays[0].equal(table.arrays[0])
    assert Table(path, "kind", exclude=name).feature_names == ["noise"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("height", lambda k: sorted(NOISE)[k]),
        ("area", lambda k: 50 + k),
        ("year", lambda k: 1960 + k),
        ("age", str),
        ("week number", lambda k: k + 1),
        ("day", lambda k: k + 1),
        ("visits", lambda k: k // 3),
        ("number of staff", lambda k: 3 * SHUFFLED[k]),
        ("cell number", lambda k: SHUFFLED[k] ** 3),
        ("price index", lambda k: 100 + k),
        ("humid", lambda k: SHUFFLED[k]),
        ("NO", lambda k: k % 40 + 3),
        ("store_id", lambda k: k % 5),
        ("population", lambda k: 20_000_000 + 9973 * k),
        ("price", lambda k: 200_000 + 500 * (k % 9)),
        ("month", lambda k: MONTHS[k % 6]),
        ("model", lambda k: f"Mark {k % 3}"),
    ],
)
def test_a_healthy_column_gets_no_warning(name, cell):
    path = with_column(name, cell)
    assert suspects_of(split(Table(path, "kind"))[0]) == identifiers_in(path, "kind") == []


@pytest.mark.parametrize(
    ("name", "cell", "found"),
    [
        ("", str, ["column 1"]),
        ("name", lambda k: f"Person {k}", ["name"]),
        ("customerID", lambda k: f"{7000 + k}-VHVEG", ["customerID"]),
        ("price", lambda k: f"${k}", []),
        ("", lambda k: NOISE[-k], []),
    ],
)
def test_identifiers_are_also_found_among_the_columns_that_are_refused(name, cell, found):
    path = with_column(name, cell)
    with pytest.raises(treadle.DataError):
        Table(path, "kind")
    assert [each.column for each in identifiers_in(path, "kind", decimal=None)] == found


def test_a_counter_that_is_listed_or_is_the_only_feature_is_meant():
    path = with_column("id", str)
    for options in ({"features": ["id", "noise"]}, {"exclude": "noise"}, {"numeric": "ID"}):
        assert suspects_of(Table(path, "kind", **options)) == identifiers_in(path, "kind", **options) == []


@pytest.mark.parametrize("typed", ["cat.", "\uff43\uff41\uff54"])
def test_a_class_that_is_typed_in_two_ways_is_warned_of(typed):
    path = written(f"x,kind\n1,cat\n2,dog\n4,{typed}\n")
    with pytest.warns(treadle.TreadleWarning, match='two-spellings.*row 4, column "kind"'):
        assert Table(path, "kind").classes == Table(path, "kind", categorical="kind").classes


SHOPS = ["North,1,10.5", "South,2,20.5", "North,4,30", "South,4,40", "North,5,50", "South,6,60"]


def shops(*rows):
    return written("\n".join(["shop,staff,sales", *rows]))


@pytest.mark.parametrize(
    ("rows", "options", "row"),
    [
        ([*SHOPS, "Average,3.67,35.2"], {}, 8),
        ([*SHOPS, "MEAN (n=6):,1,1"], {"exclude": "shop"}, 8),
        ([*SHOPS, "Average,3.67,35.2"], {"categorical": "shop"}, 8),
        ([*SHOPS, "Total,22,211", "Mittelwert,3.67,35.2"], {}, 8),
        ([*SHOPS, "Max,6,60"], {}, 8),
        ([*SHOPS, ",22,211"], {}, 8),
        (["Total,22,211", *SHOPS], {}, 2),
        ([*SHOPS[:2], "Subtotal,3,31", *SHOPS[2:]], {}, 4),
    ],
    ids=range(8),
)
def test_a_summary_row_is_read_with_a_warning(rows, options, row):
    with pytest.warns(treadle.TreadleWarning, match=rf"\[summary-row\].*row {row}\b.*Remove the row"):
        assert len(Table(shops(*rows), "sales", **options)) == len(rows)


def test_a_summary_row_in_a_file_to_predict_is_warned_of_too():
    trained = Table(shops(*SHOPS), "sales", exclude="shop")
    with pytest.warns(treadle.TreadleWarning, match="summary-row"):
        Table(shops(*SHOPS, "Average,1,1"), like=trained)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (["Average,1,1", *SHOPS, "Average,2,2"], {}),
        (["Good,1,1", "Poor,2,2.5", "Good,3,3", "Average,9,9"], {}),
        ([*SHOPS, "Average,1,1"], {"categorical": "shop"}),
        ([*SHOPS, "Max,3,1"], {}),
        ([*SHOPS, "Mean Street,3.67,35.2"], {}),
    ],
    ids=range(5),
)
def test_a_real_row_with_such_a_name_gets_no_warning(rows, options):
    assert suspects_of(Table(shops(*rows), "sales", **options)) == []


@pytest.mark.parametrize("weights", [[1.234, 2.125, 3.375], [1.234, 0.5, 2]])
def test_a_list_of_answers_does_not_turn_a_fraction_into_thousands(weights):
    path = written("weight,answers\n" + "".join(f'{weight},"1,{k + 2}"\n' for k, weight in enumerate(weights)))
    with pytest.warns(treadle.TreadleWarning, match=r'decimal-mark.*categorical=\["answers"\]'):
        assert Table(path).arrays[0][:, 0].tolist() == pytest.approx(weights)
    assert Table(path, categorical="answers").arrays[0][:, 0].tolist() == pytest.approx(weights)


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("w;other\n1.234;1,2\n", 1234),
        ("w;other\n1,234;1,2\n", 1.234),
        ("w\tother\n1.234\t1.2\n", 1.234),
        ('w,other\n"1,234",1.2\n', 1234),
        ('w,other\n1.234,"120,50"\n', 1234),
        ('w,other\n2.345,"7,0"\n1.234,"1,2"\n', 1234),
        ('w,other\n987,"1,2"\n1.234,"1,3"\n', 1234),
        ("w;other\n" + "12;1,2\n" * 400 + "1,234;1,2\n", 1.234),
    ],
    ids=range(8),
)
def test_a_decimal_mark_that_comes_from_another_column_is_said(content, last, capsys):
    assert Table(written(content)).arrays[0][-1, 0].item() == pytest.approx(last)
    assert 'in "w" are read with the decimal mark' in capsys.readouterr().err


@pytest.mark.parametrize("content", ["w,other\n1.234,1.2\n", "w;other\n1,234;1,2\n0,5;1\n"])
def test_nothing_is_said_of_a_decimal_mark_that_is_plain(content, capsys):
    assert Table(written(content)).arrays[0][0, 0].item() == pytest.approx(1.234)
    assert not capsys.readouterr().err
