import io
import os
import struct
import sys
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

import treadle
from tests.helpers import METHODS, assert_equal, finished, stop_at, trainer_for
from treadle import Loader
from treadle.data import ImageFolder, Normalize, split

RED, GREEN, BLUE, WHITE = [250, 0, 0], [0, 250, 0], [0, 0, 250], [255, 255, 255]
TURN = Image.Transpose


def write(*paths, root="root"):
    for number, path in enumerate(paths):
        (file := Path(root, path)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(file, "PNG")


def quarters():
    """64 wide and 32 high: red, green above; blue, white below."""
    return Image.fromarray(np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(16, 0).repeat(32, 1))


def corners(image):
    return image[:, [2, 2, -3, -3], [2, -3, 2, -3]].T.numpy().astype(int)


def read(image, name, size=None, **options):
    Path("root/a").mkdir(parents=True, exist_ok=True)
    image.save(f"root/a/{name}", **options)
    return ImageFolder("root", size=size)[0][0]


def test_classes_are_sorted_folders_and_what_systems_leave_is_passed_over():
    write("dog/b.png", "cat/a.JPG", "cat/.DS_Store", "cat/._a.JPG", ".ipynb_checkpoints/c.png", "__MACOSX/cat/a.JPG")
    Path("root/cat/Thumbs.db").touch()
    images = ImageFolder("root")
    assert (images.classes, list(images.paths)) == (["cat", "dog"], ["cat/a.JPG", "dog/b.png"])
    expected = torch.zeros(3, 4, 4, dtype=torch.uint8)
    assert_equal(images[1], (expected, 1))
    assert ImageFolder("root", torch.max)[0] == (1, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs names kept as they are, and links")
def test_accents_depth_and_links():
    write(unicodedata.normalize("NFD", "école/x/y/é.png"), "f/1.png")
    write("2.png", root="elsewhere")
    os.symlink("../elsewhere", "root/g")
    os.symlink("..", "root/f/up")
    images = ImageFolder("root")
    os.chdir("elsewhere")
    assert (images.classes, [label for _, label in images]) == (["f", "g", "école"], [0, 1, 2])


@pytest.mark.parametrize(
    ("extra", "message"), [("a/b.heic", "b.heic"), ("loose.png", "no class folder"), ("c/.x", "no images")]
)
def test_nothing_is_left_out_silently(extra, message):
    write("a/1.png", "b/1.png", extra)
    with pytest.warns(treadle.TreadleWarning, match=f"files-left-out.*{message}"):
        assert ImageFolder("root").classes == ["a", "b"]


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "cannot read"),
        (["a/notes.txt"], {}, "has no images"),
        (["1.png"], {}, "labels="),
        (["train/a/1.png", "val/a/1.png"], {}, "look like splits"),
        (["a/1.png", "z/1.png"], {"classes": ["a", "b"]}, "class 'z'"),
        (["a/1.png"], {"classes": "a"}, "each class once"),
        (["a/1.png"], {"transform": 64}, "size="),
        (["a/1.png"], {"size": (0, 1)}, "size"),
    ],
)
def test_a_wrong_folder_is_explained(paths, options, message):
    write(*paths)
    with pytest.raises(treadle.TreadleError, match=message):
        ImageFolder("root", **options)


def classifier(classes=3, **options):
    treadle.seed(0)
    model = nn.Sequential(Normalize(0.5, 0.5), nn.Flatten(), nn.Linear(48, classes))
    return trainer_for(model, nn.CrossEntropyLoss(), lr=0.01, **options)


@pytest.mark.parametrize("loader", [Loader, DataLoader])
def test_a_class_has_one_number_in_training_and_validation_or_fit_refuses(loader):
    write("a/1.png", "b/1.png", "c/1.png", root="train")
    write("a/1.png", "c/1.png", root="valid")
    write("x/1.png", root="other")
    train, trainer = ImageFolder("train"), classifier()
    with pytest.raises(treadle.ConfigError, match=r"class 1 is 'c' in valid, and 'b' in training.*classes="):
        trainer.fit(loader(train), loader(split(ImageFolder("valid"), 1)[1]), epochs=1)
    with pytest.raises(treadle.ConfigError, match="class 1 is 'c' in a part of the dataset, and 'b' in another"):
        trainer.fit(loader(ConcatDataset([train, ImageFolder("valid")])), epochs=1)
    valid = ImageFolder("valid", classes=train.classes)
    trainer.fit(loader(train), loader(valid), epochs=1, run_dir="run")
    assert valid.labels.tolist() == [0, 2]
    assert '"classes"' in Path("run/encoding.json").read_text()
    with pytest.raises(treadle.ConfigError, match="class 1"):
        trainer.evaluate(loader(ImageFolder("valid")))
    with pytest.warns(treadle.TreadleWarning, match="other-classes"):
        trainer.evaluate(loader(ImageFolder("other")))
    assert trainer.predict(loader(ImageFolder("other/x", classes=train.classes))).shape == (1, 3)


@pytest.mark.filterwarnings(r"ignore:\[examples-skipped\]")
def test_a_jpeg_cut_in_half_is_named_or_skipped_and_the_run_still_resumes_exactly():
    Path("root/a").mkdir(parents=True)
    for number in range(5):
        Image.fromarray(np.random.randint(256, size=(64, 64, 3), dtype=np.uint8)).save(f"root/a/{number}.jpg")
    os.truncate("root/a/2.jpg", os.path.getsize("root/a/2.jpg") // 2)
    with pytest.raises(treadle.DataError, match=r"2\.jpg.*truncated"):
        list(Loader(ImageFolder("root", size=4)))

    def run(*callbacks, **options):
        loader = Loader(ImageFolder("root", size=4), 2, True, on_error="skip", seed=0)
        assert (sum(len(labels) for _, labels in loader), [each.key for each in loader.skipped]) == (4, [2])
        return finished(treadle.Job(classifier(callbacks=callbacks), loader, epochs=3), **options)

    run(stop_at(4), run_dir="run")
    assert_equal(run(run_dir="run"), run())
    os.rename("root/a/4.jpg", "root/a/5.jpg")
    with pytest.raises(treadle.ResumeError, match=r"train\.files"):
        run(run_dir="run")


STORED = {2: TURN.FLIP_LEFT_RIGHT, 3: TURN.ROTATE_180, 4: TURN.FLIP_TOP_BOTTOM, 5: TURN.TRANSPOSE, 6: TURN.ROTATE_90}
STORED |= {7: TURN.TRANSVERSE, 8: TURN.ROTATE_270}


@pytest.mark.parametrize("size", [None, (12, 20)])
@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif", "x.webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_upright_however_the_camera_was_held(orientation, name, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = read(quarters().transpose(STORED[orientation]), name, size, exif=exif)
    assert image.shape == (3, *(size or (32, 64)))
    assert np.abs(corners(image) - [RED, GREEN, BLUE, WHITE]).max() < 12


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("RGB", "x.jpeg", {"progressive": True}),
        ("RGB", "x.jpg", {"exif": b"Exif\0\0damaged"}),
        ("RGB", "x.jpg", {"icc_profile": b"damaged"}),
        ("RGB", "x.png", {"format": "JPEG"}),
        ("RGB", "x.jpg", {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("CMYK", "x.jpg", {}),
        ("CMYK", "x.tiff", {}),
        ("LAB", "x.tiff", {}),
        ("RGBA", "x.png", {}),
        ("P", "x.gif", {}),
        ("P", "x.bmp", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_colours_are_true_in_every_mode(mode, name, options, size):
    tolerance = 30 if mode == "LAB" else 16  # eight bits of LAB are coarse for pure colours
    stored = quarters().quantize(4) if mode == "P" else quarters().convert(mode)
    assert np.abs(corners(read(stored, name, size, **options)) - [RED, GREEN, BLUE, WHITE]).max() < tolerance


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize(
    ("image", "name", "value"),
    [
        (Image.new("L", (8, 8), 77), "x.jpg", 77),
        (Image.new("1", (8, 8), 1), "x.tif", 255),
        (Image.new("I;16", (8, 8), 77 * 257), "x.png", 77),
        (Image.new("I;16B", (8, 8), 77 * 257), "x.tif", 77),
        (Image.new("F", (8, 8), 0.2), "x.tif", 51),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "x.png", 255),
        (Image.new("LA", (8, 8), (0, 51)), "x.png", 204),
    ],
)
def test_grey_deep_and_transparent_images(image, name, value, size):
    assert_equal(read(image, name, size), torch.full((3, 8, 8), value, dtype=torch.uint8))


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in ((b"rXYZ", b"temp"), (b"gXYZ", b"rXYZ"), (b"temp", b"gXYZ"), (b"\0s\0R\0G", b"\0s\0G\0R")):
        profile = profile.replace(old, new)  # so that its first channel is green
    assert np.abs(corners(read(quarters(), "x.png", icc_profile=profile)) - [GREEN, RED, BLUE, WHITE]).max() < 4


@pytest.mark.parametrize("shape", [(375, 500), (333, 1001)])
@pytest.mark.parametrize("crop", [False, True])
def test_a_reduced_decode_is_close_to_a_full_one(shape, crop):
    from PIL import ImageOps

    smooth = Image.fromarray(np.random.randint(256, size=(9, 9, 3), dtype=np.uint8)).resize(shape[::-1])
    read(smooth, "x.jpg", quality=95)
    with Image.open("root/a/x.jpg") as full:
        expected = ImageOps.fit(full, (60, 40), 2) if crop else full.resize((60, 40), 2)
    image = ImageFolder("root", size=(40, 60), crop=crop)[0][0]
    assert np.abs(image.permute(1, 2, 0).numpy() - np.asarray(expected, int)).mean() < 1.5


def test_too_many_pixels_are_refused_from_the_header_and_the_limit_can_be_lifted(monkeypatch):
    write("a/x.png")
    data = bytearray(Path("root/a/x.png").read_bytes())
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("root/a/y.png").write_bytes(data)
    with pytest.raises(treadle.DataError, match=r"y\.png has 60,000 x 60,000 pixels.*max_pixels"):
        ImageFolder("root")[1]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert (ImageFolder("root", max_pixels=16)[0][0].shape, Image.MAX_IMAGE_PIXELS) == ((3, 4, 4), 1)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF", "WEBP", None])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_file_that_is_cut_short_or_no_image_is_named(kind):
    write("a/x.png")
    file = io.BytesIO(b"<html>Not found</html>")
    if kind:
        Image.fromarray(np.random.randint(256, size=(40, 40, 3), dtype=np.uint8)).save(file, kind)
    for size in (0, 20, len(file.getvalue()) * 2 // 3):
        Path("root/a/x.png").write_bytes(file.getvalue()[:size])
        with pytest.raises(treadle.DataError, match=r"x\.png"):
            ImageFolder("root")[0]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("file,class\n007.png,10\nsub/b.png,9\nc.png,10\n", None),
        ("label;id\r\n9;B\r\n10;007\r\n10;c\r\n;\r\n", None),
        ("Size,File,Class\n1,root/c.png,10.0\n1,sub\\b.png,9.0\n1,./007.PNG,10.0\n", ("file", "class")),
    ],
)
def test_a_table_of_labels(table, columns):
    write("007.png", "c.png", "sub/b.png")
    Path("root/labels.csv").write_text(table)
    images = ImageFolder("root", labels="root/labels.csv", columns=columns)
    assert (images.classes, [(int(image[0, 0, 0]), label) for image, label in images]) == (
        ["9", "10"],
        [(0, 1), (1, 1), (2, 0)],
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("f,c\na.png,x\nz.png,x\n", "row 3, column \"f\": 'z.png' is no image"),
        ("f,c\na.png,x\nb,x\n", "could be b.jpg or b.png"),
        ("f,c\na.png,x\na.png,y\n", "'y' here and 'x' above"),
        ("f,c\na.png,x\nb.png,\n", 'row 3, column "c"'),
        ("f,c\na.png,0.5\n", "is no class"),
        ("f,c\na.png,Cat\nb.png,cat\n", "Spell them alike"),
        ("a.png,x\nb.png,y\n", "first row"),
        ("f,c,d\na.png,x,y\n", "columns="),
    ],
)
def test_a_wrong_table_of_labels_is_explained(table, message):
    write("a.png", "b.png", "b.jpg")
    Path("labels.csv").write_text(table)
    with pytest.raises(treadle.DataError, match=message):
        ImageFolder("root", labels="labels.csv")


@pytest.mark.parametrize("method", METHODS)
def test_workers_read_the_same(method):
    write("a/1.png", "a/2.png", "b/3.png")
    images = ImageFolder("root", size=3)
    assert_equal(list(Loader(images, 2, num_workers=1, multiprocessing_context=method)), list(Loader(images, 2)))


@pytest.mark.parametrize(
    ("folders", "message"),
    [(("training_set", "test_set"), "splits"), (("seg_train", "test1"), "splits"), (("cat", "cat "), "Merge")],
)
def test_folders_that_are_likely_no_classes_must_be_declared(folders, message):
    write(*(f"{folder}/x/a.png" for folder in folders))
    with pytest.raises(treadle.DataError, match=message):
        ImageFolder("root")
    assert len(ImageFolder("root", classes=folders)) == 2


def test_a_missing_label_is_no_class_unless_declared():
    write("a.png", "b.png")
    Path("labels.csv").write_text("file,class\na.png,EU\nb.png,NA\n")
    with pytest.raises(treadle.DataError, match=r"row 3.*'NA' is no class"):
        ImageFolder("root", labels="labels.csv")
    assert ImageFolder("root", labels="labels.csv", classes=["NA", "EU"]).labels.tolist() == [1, 0]


def test_a_tiff_of_32_bit_integers_is_refused_rather_than_shown_black():
    Path("root/x").mkdir(parents=True)
    Image.fromarray(np.full((4, 4), 200, np.int32)).save("root/x/a.tif")
    with pytest.raises(treadle.DataError, match="32-bit"):
        ImageFolder("root")[0]
