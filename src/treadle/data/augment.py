"""Image transforms that work on a whole batch at once, with separate draws for each image."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import fields_of, with_fields
from treadle.core.errors import ConfigError, DataError, real_number, whole_number
from treadle.data.fetching.resident import device_for_draws, upload

Field = str | int


class _OnImages(nn.Module):
    """Base of the transforms. Takes `(N, C, H, W)` or `(N, H, W)` images, or a batch with such fields."""

    moves_pixels = True  # if so, an image and its segmentation mask must have the same size

    def __init__(self, field: Field | Sequence[Field] | None) -> None:
        super().__init__()
        if isinstance(field, str | int):
            field = [field]
        self.fields = None if field is None else list(field)

    def forward(self, batch: Any) -> Any:
        fields = fields_of(batch)
        if fields is None:
            return self._transformed({0: self._checked(batch, "the batch")})[0]
        names = self.fields or self._image_field(fields)
        images = {name: self._checked(fields.get(name), f"field {name!r} of {list(fields)}") for name in names}
        if len({(len(each), *each.shape[-2:]) for each in images.values()}) > 1 and self.moves_pixels:
            shapes = {name: tuple(each.shape) for name, each in images.items()}
            raise DataError(f"{type(self).__name__} needs its fields to be of one height and width, not {shapes}.")
        return with_fields(batch, fields | self._transformed(images))

    def _transformed(self, images: dict[Any, Tensor]) -> dict[Any, Tensor]:
        raise NotImplementedError

    def _image_field(self, fields: Mapping[Any, Any]) -> list[Any]:
        names = [name for name, value in fields.items() if isinstance(value, Tensor) and value.ndim in (3, 4)]
        if len(names) != 1:
            remedy = f"Name it with field=, or all that belong together with field={names}." if names else ""
            found = f"{len(names)} fields that may be images, (N, C, H, W) or (N, H, W)"
            raise DataError(f"{type(self).__name__} found {found}, among {list(fields)}. {remedy}".strip())
        return names

    def _checked(self, images: Any, name: str) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim not in (3, 4):
            found = f"has shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"is {type(images).__name__}"
            raise DataError(f"{type(self).__name__} takes a (N, C, H, W) or (N, H, W) tensor, but {name} {found}.")
        if images.ndim == 4 and images.shape[3] in (1, 3, 4) and images.shape[1] > 4 and images.shape[2] > 4:
            raise DataError(
                f"{type(self).__name__} takes channels first, (N, C, H, W), but {name} has shape "
                f"{tuple(images.shape)}. Move them with .permute(0, 3, 1, 2)."
            )
        return images


class RandomCrop(_OnImages):
    """Pads each image, then crops it at a random position. In eval mode it crops the centre.

    Args:
        size: The crop's side, or its height and width.
        padding: Pixels to add on each side first.
        fill: The value of those pixels, or `{field: value}`.
        field: The batch's field that holds the images. Several, such as an image and its mask, get the same crops.
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        padding: int = 0,
        *,
        fill: float | Mapping[Field, float] = 0,
        field: Field | Sequence[Field] | None = None,
    ) -> None:
        super().__init__(field)
        sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        self.size = tuple(whole_number("size", side) for side in sides)
        self.padding = whole_number("padding", padding, least=0)
        self.fill = fill

    def _transformed(self, images: dict[Any, Tensor]) -> dict[Any, Tensor]:
        first = next(iter(images.values()))
        spare = [have + 2 * self.padding - want for have, want in zip(first.shape[-2:], self.size, strict=True)]
        if min(spare) < 0:
            raise DataError(
                f"RandomCrop cannot cut {self.size} from images of {tuple(first.shape[-2:])} with "
                f"padding={self.padding}. Lower size, or pad more."
            )
        rows = torch.arange(len(first), device=first.device)
        tops, lefts = (self._offsets(first, room) for room in spare)
        cropped = {}
        for name, each in images.items():
            fill = self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill
            padded = nn.functional.pad(each, (self.padding,) * 4, value=fill) if self.padding else each
            windows = padded.unfold(-2, self.size[0], 1).unfold(-2, self.size[1], 1)  # a view of all possible crops
            cropped[name] = windows.movedim((-4, -3), (1, 2))[rows, tops, lefts]
        return cropped

    def _offsets(self, images: Tensor, room: int) -> Tensor | int:
        if not self.training:
            return room // 2
        return upload(torch.randint(room + 1, (len(images),), device=device_for_draws(images)), images.device)


class RandomFlip(_OnImages):
    """Flips each image horizontally, or vertically, with probability `p`. In eval mode it flips none."""

    def __init__(self, p: float = 0.5, *, vertical: bool = False, field: Field | Sequence[Field] | None = None) -> None:
        super().__init__(field)
        self.p = real_number("p", p, "a probability, from 0 to 1", below=1 + 1e-15)
        self.vertical = vertical

    def _transformed(self, images: dict[Any, Tensor]) -> dict[Any, Tensor]:
        if not self.training:
            return images
        first = next(iter(images.values()))
        dim = -2 if self.vertical else -1
        chosen = upload(torch.rand(len(first), device=device_for_draws(first)) < self.p, first.device)
        if first.is_cpu:  # flipping only the chosen halves the work, but `nonzero` would synchronize an accelerator
            rows = chosen.nonzero()[:, 0]
            return {name: x.index_copy(0, rows, x.index_select(0, rows).flip(dim)) for name, x in images.items()}
        return {name: x.flip(dim).where(chosen.view(-1, *[1] * (x.ndim - 1)), x) for name, x in images.items()}


class Normalize(_OnImages):
    """Computes `(x - mean) / std` for each channel. uint8 images are first scaled to float32, from 0 to 1."""

    moves_pixels = False
    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        field: Field | Sequence[Field] | None = None,
    ) -> None:
        super().__init__(field)
        means, stds = (torch.as_tensor(each, dtype=torch.float64).reshape(-1, 1, 1) for each in (mean, std))
        if not (stds > 0).all() or len({len(means), len(stds)} - {1}) > 1:
            raise ConfigError(f"mean and std need a value for each channel, with std above 0, but are {mean}, {std}.")
        self.register_buffer("scale", (1 / stds).float(), persistent=False)
        self.register_buffer("shift", (-means / stds).float(), persistent=False)

    def _transformed(self, images: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return {name: self._normalized(each) for name, each in images.items()}

    def _normalized(self, images: Tensor) -> Tensor:
        channels = images.shape[1] if images.ndim == 4 else 1
        if len(self.shift) not in (1, channels):
            raise DataError(f"Normalize has {len(self.shift)} channels, and images of {tuple(images.shape)} do not.")
        scale = self.scale / 255 if images.dtype is torch.uint8 else self.scale  # before moving: a GPU rounds otherwise
        dtype = images.dtype if images.is_floating_point() else torch.float32
        return images.to(dtype, copy=True).mul_(upload(scale, images.device)).add_(upload(self.shift, images.device))
