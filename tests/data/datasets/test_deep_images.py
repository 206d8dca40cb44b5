import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import treadle
from treadle.data import ImageFolder


def tiff(pixels, bits, photometric, order="<", sample_format=1):
    """A TIFF of two pixels, written byte by byte, since Pillow cannot write most of these."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(pixels), 339: sample_format}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items() if value is not None]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 24) + pixels.ljust(16, b"\0")
    return start + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def greys(content, size=None, name="a.tif"):
    Path("root/x").mkdir(parents=True, exist_ok=True)
    Path("root/x", name).write_bytes(content)
    return ImageFolder("root", size=size)[0][0][0, 0].tolist()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(struct.pack("<2H", 0, 55 * 257), 16, 0), [255, 200]),
        (tiff(struct.pack(">2H", 0, 55 * 257), 16, 0, ">"), [255, 200]),
        (tiff(struct.pack("<2H", 0, 55 * 257), 16, 1), [0, 55]),
        (tiff(struct.pack("<2H", 0, 55 * 257), 16, None), [0, 55]),
        (tiff(bytes([0, 55]), 8, 0), [255, 200]),
        (tiff(bytes.fromhex("fff333"), 12, 1), [255, 51]),
        (tiff(struct.pack("<2f", 0, 0.2), 32, 0, sample_format=3), [255, 204]),
        (tiff(bytes([0, 55]), 8, 1, sample_format=2), [0, 55]),
    ],
    ids=range(8),
)
def test_a_tiffs_tags_give_its_depth_and_which_end_is_white(content, expected):
    assert greys(content) == greys(content, size=(1, 2)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(struct.pack("2b", -1, 55), 8, 1, sample_format=2), "signed"),
        (tiff(struct.pack("<2d", 0, 0.2), 64, 1, sample_format=3), "a kind of TIFF"),
    ],
    ids=range(2),
)
def test_a_tiff_that_cannot_be_shown_is_refused_with_the_cause(content, message):
    with pytest.raises(treadle.DataError, match=message):
        greys(content)


def test_the_transparent_value_of_a_16_bit_png_is_white():
    Image.fromarray(np.array([[0, 55 * 257]], np.uint16)).save("a.png", transparency=0)
    assert greys(Path("a.png").read_bytes(), name="a.png") == [255, 55]
