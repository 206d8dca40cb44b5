import pytest
import torch
from torch import nn

import treadle
from tests.helpers import assert_equal, finished, stop_at, trainer_for
from treadle import Loader
from treadle.data import Arrays, Normalize, RandomCrop, RandomFlip

DEVICES = ["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)]


def on(device, tensor):
    return tensor if device == "cpu" else tensor.to(torch.accelerator.current_accelerator())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(3, 5, 6), (5, 6)])
def test_each_image_gets_a_window_of_its_own_and_every_window_occurs(shape, device):
    images = on(device, torch.rand(400, *shape))
    padded, crops = nn.functional.pad(images, (1,) * 4, value=7), RandomCrop((4, 6), 1, fill=7)(images)
    places = [(top, left) for top in range(4) for left in range(3)]
    matches = torch.stack([(padded[..., y : y + 4, x : x + 6] == crops).flatten(1).all(1) for y, x in places])
    assert matches.sum(0).tolist() == [1] * 400
    assert matches.sum(1).min() > 15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("vertical", "p"), [(False, 0.5), (True, 0.2), (False, 0), (False, 1)])
def test_a_share_of_the_images_is_mirrored_and_the_input_is_untouched(vertical, p, device):
    images = on(device, torch.rand(1000, 2, 3, 5))
    before, flipped = images.clone(), RandomFlip(p, vertical=vertical)(images)
    mirrored = (flipped == images.flip(2 if vertical else 3)).flatten(1).all(1)
    assert torch.equal(flipped[~mirrored], before[~mirrored])
    assert torch.equal(images, before)
    assert mirrored.float().mean().item() == pytest.approx(p, abs=0.05)


def test_normalising_by_hand():
    images = torch.tensor([0, 255, 51, 102], dtype=torch.uint8).view(1, 2, 1, 2)
    for each in (images, images / 255):
        assert Normalize([0.5, 0.2], [0.25, 0.1])(each).flatten().tolist() == pytest.approx([-2, 2, 0, 2], abs=1e-6)
    assert Normalize(0.5, 0.5)(images[0]).shape == (2, 1, 2)


def test_an_image_and_its_mask_move_together_and_other_fields_stay():
    masks, both = torch.randint(1, 9, (50, 6, 6)), ["image", "mask"]
    batch = {"image": masks[:, None].float(), "mask": masks, "label": torch.arange(50)}
    moved = nn.Sequential(RandomCrop(6, 2, fill={"mask": -100}, field=both), RandomFlip(field=both))(batch)
    assert torch.equal(moved["image"][:, 0], moved["mask"].clamp(min=0).float())
    assert (moved["mask"].min(), moved["label"] is batch["label"], batch["mask"] is masks) == (-100, True, True)


def test_in_eval_mode_the_crop_is_central_and_nothing_is_mirrored():
    images = torch.rand(9, 1, 6, 6)
    assert torch.equal(nn.Sequential(RandomCrop(4, 3), RandomFlip(1)).eval()(images), images[..., 1:5, 1:5])


@pytest.mark.parametrize("in_the_model", [False, True])
def test_augmented_training_resumes_exactly_in_the_loader_or_on_the_device(in_the_model):
    def run(*callbacks, workers=0, **options):
        treadle.seed(0)
        data = Arrays(torch.randint(256, (12, 1, 6, 6), dtype=torch.uint8), torch.arange(12) % 2)
        augment = nn.Sequential(RandomCrop(6, 1), RandomFlip(), Normalize(0.5, 0.3))
        model = nn.Sequential(augment if in_the_model else nn.Identity(), nn.Flatten(), nn.Linear(36, 2))
        loader = Loader(data, 4, num_workers=workers, batch_transform=None if in_the_model else augment)
        trainer = trainer_for(model, nn.CrossEntropyLoss(), lr=0.1, callbacks=callbacks)
        assert list(model.state_dict()) == ["2.weight", "2.bias"]
        return finished(treadle.Job(trainer, loader, epochs=2), **options)

    run(stop_at(4), workers=2, run_dir="run")
    assert_equal(run(run_dir="run"), run())


@pytest.mark.parametrize(
    ("transform", "batch", "message"),
    [
        (RandomFlip(), [torch.ones(2, 3, 8, 8), torch.ones(2, 8, 8)], r"2 fields.*field=\[0, 1\]"),
        (RandomFlip(), [torch.ones(2, 8)], "0 fields"),
        (RandomFlip(), torch.ones(2, 8, 8, 3), "channels first"),
        (RandomFlip(field="x"), {"image": torch.ones(2, 8, 8)}, r"field 'x' of \['image'\]"),
        (RandomCrop(4, field=[0, 1]), [torch.ones(2, 8, 8), torch.ones(2, 6, 6)], "one height and width"),
        (RandomCrop(9), torch.ones(2, 8, 8), "cannot cut"),
        (Normalize([0, 0, 0], 1), torch.ones(3, 8, 8), "3 channels"),
    ],
)
def test_what_is_no_batch_of_images_is_explained(transform, batch, message):
    with pytest.raises(treadle.DataError, match=message):
        transform(batch)


@pytest.mark.parametrize(
    "make", [lambda: RandomCrop(0), lambda: RandomFlip(2), lambda: Normalize(0, 0), lambda: Normalize([0, 0], [1] * 3)]
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(treadle.ConfigError):
        make()
