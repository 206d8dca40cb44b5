"""Text encodings, through every reader. Each expected value is what the first release gives for the same bytes."""

import gzip
from pathlib import Path

import pytest
from PIL import Image

import treadle
from treadle.cli.main import main
from treadle.data import ImageFolder, Lines, Table
from treadle.data.fingerprint import fingerprint

BOM = "\ufeff"
UNICODE = [("", "utf-8"), ("", "utf-16-le"), ("", "utf-16-be")]
UNICODE += [(BOM, encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
WESTERN = ["cat", "£12", "crème brûlée", "ÉCOLE ÀÉ ÖÄÜ", "½ ± € ™ €", "\x1b[31mERROR\x1b[0m", "\x1b[1mé\x1b[0m"]
OTHER = ["кошка", "北京", "고양이", "😀 👍🏽", "│ █▓ → ✓"]


def saved(data, name="t.csv"):
    Path(name).write_bytes(data)
    return name


def csv_of(word, rows=2):
    return "BMI,kind\r\n" + f"21.5,{word}\r\n" * rows  # "BM" is also how a bitmap starts


def words_in(data, **options):
    table = Table(saved(data), features="BMI", **options)
    assert set(table.arrays[0].flatten().tolist()) == {21.5}
    return table.column("kind").tolist()


@pytest.mark.parametrize(("bom", "encoding"), UNICODE)
@pytest.mark.parametrize("rows", [1, 2, 400])
def test_unicode_is_read_as_it_was_written(bom, encoding, rows, capsys):
    for word in WESTERN + OTHER:
        data = (bom + csv_of(word, rows)).encode(encoding)
        assert words_in(data) == [word] * rows
        assert list(Lines(saved(data))) == ["BMI,kind"] + [f"21.5,{word}"] * rows
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("bom", "encoding"), UNICODE)
@pytest.mark.parametrize("text", ["a", "ab\n", "Ärger\r\n", "£12\r\n", "x £ x £ £5 £5\n", "½ ± € ™ €\r", "猫\n狗\n"])
def test_a_tiny_file_of_lines(text, bom, encoding):
    assert list(Lines(saved((bom + text).encode(encoding)))) == text.splitlines()


@pytest.mark.parametrize(("bom", "encoding"), UNICODE)
def test_an_empty_file_is_refused(bom, encoding):
    with pytest.raises(treadle.DataError, match="no lines"):
        Lines(saved(bom.encode(encoding)))
    with pytest.raises(treadle.DataError, match="no rows"):
        Table(saved(bom.encode(encoding)))


@pytest.mark.parametrize("rows", [1, 2, 400])
@pytest.mark.parametrize(
    ("word", "encoding", "garbled"),
    [
        *[(word, "cp1252", word) for word in WESTERN if not word.isascii()],
        ("кошка", "cp1251", "êîøêà"),
        ("Łódź", "cp1250", "£ódŸ"),
        ("北京", "gbk", "±±¾©"),
        ("고양이", "euc-kr", "°í¾çÀÌ"),
        ("東京", "shift_jis", "“Œ\u2039ž"),
    ],
)
def test_a_code_page_is_read_as_windows_1252_with_a_note_unless_it_is_given(word, encoding, garbled, rows, capsys):
    data = csv_of(word, rows).encode(encoding)
    assert words_in(data, encoding=encoding) == [word] * rows
    assert Lines(saved(data), encoding=encoding)[-1] == f"21.5,{word}"
    assert not capsys.readouterr().err
    assert words_in(data) == [garbled] * rows
    assert "read as Windows-1252" in capsys.readouterr().err
    with pytest.raises(treadle.DataError, match="line 2, is not in utf-8"):
        Lines(saved(data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_compressed_table(encoding):
    assert words_in(gzip.compress(csv_of("£12").encode(encoding))) == ["£12", "£12"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_is_at_the_end_of_a_large_file(encoding):
    data = (csv_of("x" * 1000, 11_000) + "21.5,café\r\n").encode(encoding)
    assert words_in(data)[-1] == "café"
    if encoding == "utf-8":
        assert Lines(saved(data))[-1] == "21.5,café"
    else:
        with pytest.raises(treadle.DataError, match="line 11002, is not in utf-8"):
            Lines(saved(data))


@pytest.mark.parametrize(("bom", "encoding"), UNICODE)
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_any_boundary(shift, bom, encoding):
    texts = ["x" * (shift + 1)] + ["a b c 😀😀😀北京"] * 600
    assert list(Lines(saved((bom + "\n".join(texts)).encode(encoding)))) == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_is_no_part_of_the_fingerprint(encoding):
    text = "北京" * 3000 + "\n"
    marked = Lines(saved((BOM + text).encode(encoding), "marked.txt"))
    assert list(marked) == [text.strip()]
    assert fingerprint(marked) == fingerprint(Lines(saved(text.encode(encoding)), encoding=encoding))


@pytest.mark.parametrize(
    ("bom", "encoding", "given"),
    [
        (BOM, "utf-8", "cp1252"),
        (BOM, "utf-16-be", "utf-8"),
        (BOM, "utf-16-le", "utf-16-be"),
        ("", "utf-8", "utf-8-sig"),
        ("", "utf-16-be", "utf-16"),
        ("", "utf-16-le", "UTF16"),
        ("", "utf-32-be", "utf-32"),
        ("", "utf-32-le", "utf-32"),
    ],
)
def test_a_given_encoding_yields_to_a_byte_order_mark_and_needs_no_byte_order(bom, encoding, given):
    data = (bom + csv_of("café")).encode(encoding)
    assert words_in(data, encoding=given) == ["café", "café"]
    assert list(Lines(saved(data), encoding=given)) == ["BMI,kind", "21.5,café", "21.5,café"]


@pytest.mark.parametrize("data", [b"BMI,kind\n21.5,a\0b\n21.5,cat\n", csv_of("cat").encode("utf-32-le")])
def test_zero_bytes_are_not_mistaken_for_utf_16(data):
    with pytest.raises(treadle.DataError, match="is not text"):
        Table(saved(data))
    with pytest.raises(treadle.DataError, match="has a zero byte"):
        Lines(saved(data))


@pytest.mark.parametrize("word", WESTERN + OTHER)
def test_one_stray_zero_byte_is_refused_wherever_it_is(word):
    for text in (csv_of(word, 1), f"{word} 😀 👍🏽\n"):
        for place in range(len(text) + 1):
            data = f"{text[:place]}\0{text[place:]}".encode()
            with pytest.raises(treadle.DataError, match="is not text"):
                Table(saved(data))
            with pytest.raises(treadle.DataError, match="has a zero byte"):
                Lines(saved(data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_table_of_image_labels_and_a_new_recipe(encoding):
    Path("photos").mkdir()
    for name in ("a.png", "b.png"):
        Image.new("RGB", (2, 2)).save(f"photos/{name}")
    labels = saved("file,class\na.png,£5\nb.png,crème\n".encode(encoding))
    assert ImageFolder("photos", labels=labels).classes == ["crème", "£5"]

    table = saved(("BMI,qualité\n" + "21.5,£\n30.5,crème\n" * 10).encode(encoding))
    assert main(["new", "--table", table, "--target", "qualité"]) == 0
    assert 'categorical=["qualité"]' in Path("recipe.py").read_text("utf-8")
