import gzip
import json
import random
from pathlib import Path

import pytest

import treadle
from tests.helpers import METHODS
from treadle import Loader
from treadle.data import Lines

TEXTS = ["one", "  twó\u2028\x0c ", "\u0a0d\u0d0a 三 😀"]


def lines(content, name="t.txt", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Lines(name, **options)


@pytest.mark.parametrize("chunk", [4, 12, 2**22])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("end", "last"), [("\n", "\n"), ("\n", ""), ("\r\n", "\r\n"), ("\r", "\r"), ("\n \t\n\n", "\n\n")]
)
def test_a_file_as_people_save_it_gives_the_same_lines(end, last, encoding, chunk, monkeypatch):
    monkeypatch.setattr("treadle.data.datasets.lines._CHUNK", chunk)
    assert list(lines((end.join(TEXTS) + last).encode(encoding))) == TEXTS


@pytest.mark.parametrize("seed", range(20))
def test_any_text_agrees_with_splitting_it(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr("treadle.data.datasets.lines._CHUNK", draw.choice([4, 16, 64]))
    text = "x" + "".join(draw.choices(["a", "é", " ", "\n", "\r\n"], k=draw.randrange(200)))
    assert list(lines(text, keep_blank=True)) == text.splitlines()
    assert list(lines(text)) == [line for line in text.splitlines() if line.strip()]


def test_blank_lines_are_reported(capsys):
    assert lines("a\n\nb\n\n")[-1] == "b"
    assert "left out 1 blank line." in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
def test_json_lines_through_workers(method):
    read = lines("".join(json.dumps({"n": k}) + "\n" for k in range(5)), "t.JSONL")
    batches = Loader(read, 3, num_workers=1, multiprocessing_context=method)
    assert [batch["n"].tolist() for batch in batches] == [[0, 1, 2], [3, 4]]


def test_a_line_that_is_no_json_is_named_or_skipped():
    read = lines("1\n\n\n2\n{3\n\n4", json=True, transform=float)
    with pytest.raises(treadle.DataError, match=r"t\.txt, line 5, is not JSON"):
        list(Loader(read, 4))
    with pytest.warns(treadle.TreadleWarning, match="line 5"):
        assert next(iter(Loader(read, 4, on_error="skip"))).tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\nb\ncafé".encode("cp1252"), {}, "line 3, is not in utf-8.*encoding="),
        ("some text here\n\0", {}, "line 2, has a zero byte"),
        ("a\nb".encode("utf-16")[:-1], {}, "line 2, is not in utf-16"),
        (gzip.compress(b"a", mtime=0), {}, "gzip.*Stream"),
        (" \n", {}, "no lines"),
        ("", {}, "no lines"),
        ("a\n12345678901\nb", {"max_line_bytes": 10}, r"t\.txt, line 2, is longer than 10 bytes.*max_line_bytes"),
        ("[1, 2]", {"name": "t.json"}, "one JSON array"),
        ("[\n1\n]", {"name": "t.json"}, "line 1, is not JSON"),
    ],
)
def test_what_is_wrong_is_named(content, options, message):
    with pytest.raises(treadle.DataError, match=message):
        lines(content, **options)


def test_a_given_encoding_and_the_default_limit():
    assert lines("café".encode("cp1252"), encoding="cp1252")[0] == "café"
    with pytest.raises(treadle.DataError, match="longer than 67,108,864"):
        lines(b"x" * (2**26 + 1))
    assert len(Lines("t.txt", max_line_bytes=2**27)[0]) == 2**26 + 1


def test_a_file_that_changes_or_is_missing_is_an_error():
    read = lines("a\nb\n")
    Path("t.txt").write_text("new\na\nb\n")
    with pytest.raises(treadle.DataError, match="has changed"):
        read[0]
    with pytest.raises(treadle.DataError, match=r"cannot read.*nowhere"):
        Lines("nowhere")
