"""One image file as it is meant to be seen: upright, in sRGB, with three channels."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from treadle.core.errors import DataError

# By content, whatever the name says. Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION = 0x0112
_TURN = Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}


def read_photo(path: str, size: tuple[int, int] | None, crop: bool, max_pixels: int) -> Tensor:
    """A `(3, height, width)` uint8 tensor."""
    try:
        with _without_pillows_limit(), Image.open(path, formats=_formats()) as image:
            if image.width * image.height > max_pixels:
                raise DataError(
                    f"{path} has {image.width:,} x {image.height:,} pixels, over the limit of {max_pixels:,}. "
                    "If it is really so large, raise max_pixels."
                )
            pixels = _pixels(image, size, crop)
    except UnidentifiedImageError:
        raise DataError(f'{path} is empty, or no image. Replace or remove it, or use on_error="skip".') from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # decoders fail in many ways
        raise DataError(f'cannot read {path}: {error}. Replace or remove it, or use on_error="skip".') from error
    tensor = torch.empty((3, pixels.height, pixels.width), dtype=torch.uint8, device="cpu")
    for plane, band in zip(tensor.numpy(), "RGB", strict=True):  # Pillow splits bands quicker than a transpose does
        plane[:] = np.frombuffer(pixels.tobytes("raw", band), np.uint8).reshape(plane.shape)
    return tensor


def _pixels(image: Image.Image, size: tuple[int, int] | None, crop: bool) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # which turns it upright
    turn, profile = _turn_of(image), image.info.get("icc_profile")
    if size is not None:
        sideways = turn in (_TURN.TRANSPOSE, _TURN.TRANSVERSE, _TURN.ROTATE_90, _TURN.ROTATE_270)
        image = _resized(image, size if sideways else size[::-1], crop)
    else:
        image.load()
        image = _in_eight_bits(image)
    image = _in_srgb(image, profile)
    return image if turn is None else image.transpose(turn)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return None
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels, and a failure there must not pass for bad EXIF
    with contextlib.suppress(Exception):  # viewers show a photo with damaged EXIF as it is stored
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    return None


def _resized(image: Image.Image, size: tuple[int, int], crop: bool) -> Image.Image:
    """To a width and a height. A JPEG is decoded at a half, a quarter or an eighth where that is still enough."""
    scales = [want / have for want, have in zip(size, image.size, strict=True)]
    shares = [scale / max(scales) if crop else 1.0 for scale in scales]  # of each side, that is kept
    drafted = image.draft(None, (math.ceil(size[0] / shares[0]), math.ceil(size[1] / shares[1])))
    width, height = drafted[1][2:] if drafted else image.size
    left, top = width * (1 - shares[0]) / 2, height * (1 - shares[1]) / 2
    return _in_eight_bits(image).resize(size, Image.Resampling.BILINEAR, (left, top, width - left, height - top))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """In mode L, RGB, CMYK or LAB. What is transparent is shown on white."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        if image.mode == "I" and image.format == "TIFF":
            raise ValueError("it holds signed or 32-bit numbers, which have no range of brightness")
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, which is no range of brightness")
        return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return shown.convert("L" if image.mode in ("L", "LA") else "RGB")
    return image if image.mode in ("L", "RGB", "CMYK", "LAB") else image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _transform(profile, image.mode)) is not None:
        return transform.apply(image)  # type: ignore[no-any-return]
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> Any:
    """From a colour profile to sRGB. None for sRGB itself, and for one that viewers would pass over too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and (source.profile.profile_description or "").startswith(("sRGB IEC61966", "sRGB built")):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """`max_pixels` takes its place, and could not be raised past it otherwise."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        if limit is not None:  # or another thread is in here, and will put it back
            Image.MAX_IMAGE_PIXELS = limit
