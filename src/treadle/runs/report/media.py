"""The text and pictures that the report shows: the newest of each name, within a limit on the page's size."""

import base64
import contextlib
import html
import io
import itertools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from treadle.runs.media import TEXT, MediaFile, media_files

_STEPS_PER_NAME = 4
_MAX_CHARACTERS = 4000  # of one text
_MAX_PICTURE_BYTES = 150_000  # a larger picture is shown as a JPEG of `_THUMBNAIL` pixels
_THUMBNAIL = (640, 640)
_MAX_TOTAL_BYTES = 2_000_000
_MAX_SHOWN = 200


class Shown(NamedTuple):
    name: str
    step: int
    text: str = ""
    picture: str = ""  # a data URL


def media_to_show(run_dir: Path) -> list[Shown]:
    by_name = defaultdict[str, list[MediaFile]](list)
    for file in sorted(media_files(run_dir), reverse=True):
        by_name[file.name].append(file)
    # Every name's newest comes before any name's second newest, in case the limit is reached.
    rounds = itertools.zip_longest(*(files[:_STEPS_PER_NAME] for files in by_name.values()))
    chosen = [file for files in rounds for file in files if file is not None]
    shown: list[Shown] = []
    size = 0
    for file in chosen[:_MAX_SHOWN]:
        with contextlib.suppress(OSError):  # the file is damaged, or a resume has just deleted it
            shown.append(_read(file))
            size += len(html.escape(shown[-1].name + shown[-1].text).encode()) + len(shown[-1].picture)
        if size >= _MAX_TOTAL_BYTES:
            break
    return sorted(shown)


def data_url(picture: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def _read(file: MediaFile) -> Shown:
    if file.kind != TEXT:
        return Shown(file.name, file.step, picture=_picture(file.path))
    with file.path.open(encoding="utf-8", errors="replace") as stream:
        text = stream.read(_MAX_CHARACTERS)
        return Shown(file.name, file.step, text=f"{text}..." if stream.read(1) else text)


def _picture(path: Path) -> str:
    if path.stat().st_size <= _MAX_PICTURE_BYTES:
        return data_url(path.read_bytes())
    from PIL import Image

    jpeg = io.BytesIO()
    with Image.open(path) as image:
        smaller = image.convert("RGB")
    smaller.thumbnail(_THUMBNAIL)
    smaller.save(jpeg, "JPEG")
    return data_url(jpeg.getvalue(), "jpeg")
