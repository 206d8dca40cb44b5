"""`media/`: the text and pictures that callbacks log, in a file for each name and step.

It also has the pictures of the best model's worst examples, under names that nothing logged can have.
"""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.runs.files import remove_unfinished, replacing, writing

FOLDER = "media"
TEXT, PICTURE = "txt", "png"
_WORST = "@worst-"  # in the name of anything logged, "@" is escaped
_FILE_NAME = re.compile(rf"(\d{{8,}})-(?!{_WORST})(.+)\.({TEXT}|{PICTURE})")
_MAX_NAME_BYTES = 200  # file systems allow 255
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Media(NamedTuple):
    """A text as UTF-8, or a picture as PNG."""

    kind: str
    data: bytes


class MediaFile(NamedTuple):
    step: int
    name: str
    kind: str
    path: Path


def as_media(name: str, value: Any) -> Media:
    """Encode what was logged, at once, since the caller may change or close it afterwards."""
    from PIL import Image

    if len(_escaped(name).encode()) > _MAX_NAME_BYTES:
        raise ConfigError(f'trainer.log: "{name}" is too long for the name of a file. Shorten it.')
    if isinstance(value, str):
        return Media(TEXT, value.encode(errors="backslashreplace"))
    png = io.BytesIO()
    if isinstance(value, Tensor):
        Image.fromarray(_pixels(name, value)).save(png, "PNG")
    elif isinstance(value, Image.Image):
        (value if value.mode in _PNG_MODES else value.convert("RGB")).save(png, "PNG")
    elif hasattr(value, "savefig"):
        value.savefig(png, format="png")
    else:
        raise ConfigError(
            f'trainer.log: "{name}" is of type {type(value).__name__}. Give a number, a string, a (C, H, W) tensor, '
            "a Pillow image or a matplotlib figure."
        )
    return Media(PICTURE, png.getvalue())


def save_media(run_dir: Path, step: int, name: str, media: Media) -> None:
    folder = run_dir / FOLDER
    with writing(folder):
        folder.mkdir(exist_ok=True)
    with replacing(folder / f"{step:08d}-{_escaped(name)}.{media.kind}", durably=False) as file:
        file.write(media.data)


def save_worst_pictures(run_dir: Path, pictures: Sequence[bytes | None]) -> None:
    """Write the best model's pictures over those of the last. None is deleted, as an upload may be reading it."""
    for number, png in enumerate(pictures, 1):
        path = run_dir / FOLDER / f"{0:08d}-{_WORST}{number}.{PICTURE}"  # of step 0, so that no resume drops it
        with writing(path):
            if png is None or (path.exists() and path.read_bytes() == png):
                continue
            path.parent.mkdir(exist_ok=True)
        with replacing(path, durably=False) as file:
            file.write(png)


def worst_pictures(run_dir: Path) -> dict[str, bytes]:
    """Returns them by their checksums. run.json names them so, since it is behind them until the next save."""
    pictures = []
    for path in (run_dir / FOLDER).glob(f"*-{_WORST}*.{PICTURE}"):
        with contextlib.suppress(OSError):
            pictures.append(path.read_bytes())
    return {checksum_of(png): png for png in pictures}


def checksum_of(png: bytes) -> str:
    return f"{zlib.crc32(png):08x}"


def media_files(run_dir: Path) -> Iterator[MediaFile]:
    for path in (run_dir / FOLDER).glob("*"):
        if match := _FILE_NAME.fullmatch(path.name):
            yield MediaFile(int(match[1]), unquote(match[2]), match[3], path)


def drop_media_after(run_dir: Path, step: int) -> None:
    """Delete what was logged in steps that a crash lost."""
    with writing(run_dir / FOLDER):
        remove_unfinished(run_dir / FOLDER)
        for file in list(media_files(run_dir)):
            if file.step > step:
                file.path.unlink()


def _escaped(name: str) -> str:
    """Returns `name` with %2F for a slash, and so on, so that it is one file's name on any system."""
    return re.sub(r"[^\w .-]", lambda match: quote(match[0], safe=""), name)


def _pixels(name: str, tensor: Tensor) -> Any:
    """Returns a (C, H, W) tensor as the array of bytes that Pillow takes."""
    if tensor.ndim != 3 or len(tensor) not in (1, 3, 4) or tensor.numel() == 0:
        raise ConfigError(
            f'trainer.log: "{name}" has the shape {tuple(tensor.shape)}. Give one number, such as its mean, or one '
            "picture as (C, H, W) with 1, 3 or 4 channels."
        )
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        tensor = tensor.float().nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
    if tensor.dtype != torch.uint8:
        raise ConfigError(f'trainer.log: the picture "{name}" is {tensor.dtype}. Give uint8, or floats from 0 to 1.')
    return tensor.permute(1, 2, 0).squeeze(2).contiguous().numpy()
