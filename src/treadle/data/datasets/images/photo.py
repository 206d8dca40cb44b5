"""Decoding an image file as a viewer would show it: rotated by its EXIF orientation, and converted to sRGB."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError
from PIL.Image import Transpose
from torch import Tensor

from treadle.core.errors import DataError

# Pillow picks a decoder by a file's content. Only these are allowed, because one of the others runs Ghostscript.
_ALLOWED = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_FORMATS = [name for name in _ALLOWED if name in Image.registered_extensions().values()]  # those that this Pillow has
_EXIF_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of a TIFF's tags

# Pillow opens 16-bit WhiteIsZero only in little-endian files. The other byte order decodes like BlackIsZero too.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def read_image(path: str, size: tuple[int, int] | None, crop: bool, max_pixels: int) -> Tensor:
    """Decode an image file into a `(3, height, width)` uint8 tensor."""
    try:
        with _without_pillows_limit(), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise DataError(
                    f"{path} has {image.width:,} x {image.height:,} pixels, over the limit of {max_pixels:,}. "
                    "If it is really so large, raise max_pixels."
                )
            pixels = _decode(image, size, crop)
    except UnidentifiedImageError:
        problem = "is empty, or no image"
        if path.lower().endswith((".tif", ".tiff")):
            problem += ", or a kind of TIFF that Pillow cannot read, such as one of 64-bit numbers or of many bands"
        if path.lower().endswith((".heic", ".heif")):
            raise DataError(f"{path} is named as HEIC, which Pillow does not read. Convert it to JPEG.") from None
        raise DataError(f'{path} {problem}. Replace or remove it, or use on_error="skip".') from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # decoders fail in many ways
        raise DataError(f'cannot read {path}: {error}. Replace or remove it, or use on_error="skip".') from error
    tensor = torch.empty((3, pixels.height, pixels.width), dtype=torch.uint8, device="cpu")
    for plane, band in zip(tensor.numpy(), "RGB", strict=True):  # faster than permuting HWC to CHW
        plane[:] = np.frombuffer(pixels.tobytes("raw", band), np.uint8).reshape(plane.shape)
    return tensor


def _decode(image: Image.Image, size: tuple[int, int] | None, crop: bool) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # Pillow applies a TIFF's orientation when it loads it
    transpose = _exif_transpose(image)
    profile = image.info.get("icc_profile")
    if size is not None:
        sideways = transpose in (Transpose.TRANSPOSE, Transpose.TRANSVERSE, Transpose.ROTATE_90, Transpose.ROTATE_270)
        image = _resize(image, size if sideways else size[::-1], crop)  # Pillow takes (width, height)
    else:
        image.load()
        image = _to_8_bits(image)
    image = _to_srgb(image, profile)
    return image if transpose is None else image.transpose(transpose)


def _exif_transpose(image: Image.Image) -> Transpose | None:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return None
    if image.format == "PNG":
        image.load()  # getexif would load the pixels, and an error in them must not be suppressed below
    with contextlib.suppress(Exception):  # viewers show a photo with damaged EXIF as it is stored
        return _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _resize(image: Image.Image, size: tuple[int, int], crop: bool) -> Image.Image:
    """Resize to `(width, height)`. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if that leaves enough pixels."""
    scales = [want / have for want, have in zip(size, image.size, strict=True)]
    kept = [scale / max(scales) if crop else 1.0 for scale in scales]  # the share of each side left by the crop
    drafted = image.draft(None, (math.ceil(size[0] / kept[0]), math.ceil(size[1] / kept[1])))
    width, height = drafted[1][2:] if drafted else image.size
    left, top = width * (1 - kept[0]) / 2, height * (1 - kept[1]) / 2
    return _to_8_bits(image).resize(size, Image.Resampling.BILINEAR, (left, top, width - left, height - top))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Convert to mode L, RGB, CMYK or LAB, with transparent areas on a white background."""
    tags = getattr(image, "tag_v2", {})  # a TIFF's
    is_signed = _SIGNED in tags.get(ExifTags.Base.SampleFormat, ())
    if tags and (image.mode == "I" or (is_signed and np.asarray(image).max() > 127)):  # Pillow reads -1 as 255
        raise ValueError("it holds signed or 32-bit numbers, which have no range of brightness")
    if image.mode.startswith(("I", "F")):
        return _deep_grey_to_8_bits(image, tags)
    if image.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return shown.convert("L" if image.mode in ("L", "LA") else "RGB")
    return image if image.mode in ("L", "RGB", "CMYK", "LAB") else image.convert("RGB")


def _deep_grey_to_8_bits(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Scale 12 or 16 bits, or floats, by a TIFF's tags. Pillow would clip them at 255, and ignore WhiteIsZero."""
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, which is no range of brightness")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        values = top - values
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], top, values)
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _srgb_transform(profile, image.mode)) is not None:
        return transform.apply(image)  # type: ignore[no-any-return]
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    """Return the conversion from an ICC profile to sRGB. None if the profile is sRGB already, or is unusable."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and (source.profile.profile_description or "").startswith(("sRGB IEC61966", "sRGB built")):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Turn off Pillow's global limit on pixels for a moment, so that `max_pixels` can be higher."""
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        if limit is not None:  # None can mean that another thread turned it off, and will restore it
            Image.MAX_IMAGE_PIXELS = limit
