import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import treadle
from tests.data.toy_datasets import Counting, Draws, Faulty, Large
from tests.fixtures import pack_1
from tests.helpers import METHODS, ROOT, assert_equal, files_in
from treadle import Loader
from treadle.data import Arrays, ImageFolder, Lines, Packed, Pad, Stream, Table, pack, split
from treadle.data.loader import pipeline_of

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def stamps(folder="p"):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).iterdir()}


def leftovers():
    return [path.name for path in Path().glob(".p.*") if path.is_dir()]


@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_of_field_comes_back(workers):
    assert_equal(list(pack(pack_1.SOURCE * 50, "p", num_workers=workers)), pack_1.EXPECTED * 50)


def test_a_pack_of_format_1_opens_whole():
    assert_equal(list(Packed(ROOT / "tests/fixtures/pack-1", verify=True)), pack_1.EXPECTED)


def test_numpy_alone_opens_it():
    pack([{"x": np.full(2, k, ">f4"), "ids": [k] * k} for k in range(3)], "p")
    x, ids = json.loads(Path("p/manifest.json").read_text())["columns"]
    assert np.load(Path("p", x["values"])).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert [np.load(Path("p", ids[part])).tolist() for part in ("values", "offsets")] == [[1, 2, 2], [0, 0, 1, 3]]


def test_fields_that_change_late_are_kept_whole():
    source = [{"score": k, "box": [], "size": torch.ones(2)} for k in range(300)]
    source.append({"size": torch.ones(3), "box": [[0.5, 1]], "score": 0.5})
    pack(source, "p")
    packed = Packed("p", verify=True)
    assert [each["score"] for each in packed] == [*range(300), 0.5]
    assert [(tuple(each["box"].shape), len(each["size"])) for each in (packed[0], packed[-1])] == [
        ((0, 0), 2),
        ((1, 2), 3),
    ]


@pytest.mark.parametrize("method", METHODS)
def test_batches_are_those_of_the_source_and_are_read_whole(method):
    source = [(image, {"label": label, "name": str(label)}) for image, label in map(Large().__getitem__, range(20))]
    loader = Loader(pack(source, "p"), 8, True, seed=0, num_workers=1, multiprocessing_context=method)
    assert_equal(list(loader), list(Loader(source, 8, True, seed=0)))
    assert not pipeline_of(loader).fetcher.runs_user_code


def test_variable_lengths_pad_and_random_transforms_apply_on_top():
    pack([[1], [2, 3], []], "p")
    assert next(iter(Loader(Packed("p"), 3, collate_fn=Pad(0))))[0].tolist() == [[1, 0], [2, 3], [0, 0]]
    loader = Loader(Packed("p", lambda ids: len(ids) + random.random()), 3)
    first, second = *loader, *loader
    assert first.floor().tolist() == second.floor().tolist() == [1, 2, 0]
    assert not torch.equal(first, second)


def images(shade=0):
    for name in ("a/1", "a/2", *(f"b/{k:02d}" for k in range(40))):
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(f"root/{name}.png")


def test_the_same_source_is_packed_once_and_keeps_its_classes():
    images()
    pack(ImageFolder("root", size=4), "p")
    before = stamps()
    packed = pack(ImageFolder("root", size=4), "p")
    assert (stamps(), packed.classes, len(split(packed, 0.5, stratify=True)[1])) == (before, ["a", "b"], 21)
    pack(ImageFolder("root", size=4), "p", overwrite=True)
    assert stamps() != before


def test_a_changed_image_size_or_transform_is_noticed(capsys):
    images()
    pack(ImageFolder("root", size=4), "p")
    Image.new("L", (8, 8), 9).save("root/a/2.png")  # which is not among the examples that are sampled
    assert pack(ImageFolder("root", size=4), "p")[1][0].max() == 9
    assert "again: its source has changed (content)" in capsys.readouterr().err
    assert pack(ImageFolder("root", size=5), "p")[1][0].shape == (3, 5, 5)
    assert pack(ImageFolder("root", torch.Tensor.float, 5), "p")[1][0].dtype == torch.float32
    assert not leftovers()


@pytest.mark.parametrize(
    "make",
    [
        lambda values: values,
        lambda values: Arrays(torch.tensor(values)),
        lambda values: Path("t").write_text("\n".join(map(str, values))) and Lines("t", int),
        lambda values: Path("t").write_text("\n".join(map(str, ["x", *values]))) and Table("t"),
        lambda values: (
            Path("t").write_text(json.dumps(values)) and Stream(["t"], lambda name: json.loads(Path(name).read_text()))
        ),
    ],
)
def test_one_changed_value_among_many_is_noticed(make):
    for value in (5, 66):
        assert int(np.ravel(pack(make([1] * 500 + [value] + [1] * 777), "p")[500])[0]) == value


def test_an_iterable_is_packed_once_through_and_skipping_is_recorded():
    assert [number for number, _ in pack(Counting(), "p")] == list(range(12))
    with pytest.raises(treadle.DataError, match="example 5"):
        pack(Faulty("divide"), "p")
    with pytest.warns(treadle.TreadleWarning, match="examples-skipped"):
        assert list(pack(Faulty("divide"), "p", on_error="skip")) == [0, 1, 2, 3, 4, 6, 7]
    assert "example 5 failed" in json.loads(Path("p/manifest.json").read_text())["skipped"][0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Draws(), "random transforms"),
        ([{"a": object()}], 'field "a", a object'),
        ([{"a": None}], 'field "a"'),
        ([{"a": 1}, {"b": 1}], "different fields"),
        ([torch.ones(1), torch.ones(1).half()], "float32 in one example and a tensor of float16"),
        (["a"] * 300 + [1], "text in one example"),
        ([torch.ones(1), torch.ones(1, 1)], "number of dimensions"),
        ([[[1], [2, 3]]], "a list"),
        ([], "empty"),
        (Stream([1], range, endless=True), "endless"),
    ],
)
def test_what_cannot_be_packed_is_explained_and_the_old_pack_stays(source, message):
    pack([1, 2], "p")
    with pytest.raises(treadle.TreadleError, match=message):
        pack(source, "p")
    assert (list(Packed("p")), leftovers()) == ([1, 2], [])


@pytest.mark.parametrize("inside_a_pack", [False, True])
def test_other_files_are_never_deleted(inside_a_pack):
    pack([1], "p") if inside_a_pack else Path("p").mkdir()
    Path("p/mine.npy").write_text("mine")
    before = files_in("p")
    with pytest.raises(treadle.DataError, match=r"mine\.npy is no part of a pack"):
        pack([2], "p", overwrite=True)
    assert files_in("p") == before


def test_a_cut_missing_or_changed_file_is_noticed_and_packed_again():
    def spoilt(change):
        assert list(pack([1, 2, 3], "p")) == [1, 2, 3]
        change(Path("p/0-value.npy"))

    for change, message in ((lambda file: os.truncate(file, 270), "has 270 bytes"), (Path.unlink, "0-value.npy")):
        spoilt(change)
        with pytest.raises(treadle.DataError, match=message):
            Packed("p")
    spoilt(lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\1"))
    with pytest.raises(treadle.DataError, match="other values"):
        Packed("p", verify=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"length": 9}, "1 rows, not 9"),
        ({"files": {"../x.npy": {}}}, "not the pack's"),
        (None, "damaged"),
    ],
)
def test_a_wrong_manifest_is_named(change, message):
    manifest = pack([1], "p").path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change) if change else "{")
    with pytest.raises(treadle.DataError, match=message):
        Packed("p")


def test_too_little_disk_is_said_before_starting(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(treadle.DataError, match="needs at least 20,972,800 bytes, and the disk has 1,000 free"):
        pack(Large(), "p")


def python(code):
    prelude = "import os, resource, signal, treadle, torch; from tests.data.toy_datasets import Large\n"
    prelude += "pack = treadle.data.pack\n"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True, env=env)


@posix
def test_a_disk_that_fills_up_leaves_the_old_pack():
    pack([1], "p")
    result = python("resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)); pack(Large(), 'p', num_workers=0)")
    assert "cannot write the pack" in result.stderr
    assert (list(Packed("p")), leftovers()) == ([1], [])


@pytest.mark.slow
@posix
@pytest.mark.parametrize(("function", "call"), [("fsync", 1), ("rename", 1), ("rename", 2), ("unlink", 3)])
def test_a_kill_at_any_stage_leaves_no_part_of_a_pack(function, call):
    pack([1], "p")
    result = python(
        f"real, calls = os.{function}, []\n"
        f"def dying(*a, **k): calls.append(0); len(calls) == {call} and os.kill(os.getpid(), 9); return real(*a, **k)\n"
        f"os.{function} = dying; pack([2, 3], 'p')"
    )
    assert result.returncode == -signal.SIGKILL
    assert not Path("p").exists() or list(Packed("p", verify=True)) in ([1], [2, 3])
    assert (list(pack([4], "p")), leftovers()) == ([4], [])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
def test_packing_holds_little_of_the_data_in_memory():
    result = python(
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024\n"
        "Large.__len__ = lambda _: 200; pack(Large(), 'p'); before = peak()\n"
        "Large.__len__ = lambda _: 4000; pack(Large(), 'p'); print(peak() - before)"
    )
    assert Path("p/0-0.npy").stat().st_size > 500 * 2**20
    assert int(result.stdout) < 100
    shutil.rmtree("p")


@pytest.mark.parametrize("hold", [np.array, list, lambda values: Arrays(np.array(values))])
def test_a_change_in_what_a_dataset_wraps_is_noticed(hold):
    class Wrapper:
        def __init__(self, values):
            self.base = hold(values)

        def __len__(self):
            return len(self.base)

        def __getitem__(self, index):
            return self.base[index]

    values = list(range(500))
    for values[5] in (5, -1):
        assert pack(Wrapper(values), "p", num_workers=0)[5] in (values[5], (values[5],))


def test_a_pack_with_examples_skipped_is_never_passed_off_as_whole():
    Path("t.jsonl").write_text("\n".join("{" if k == 5 else str(k) for k in range(500)))
    for _ in range(2):
        with pytest.warns(treadle.TreadleWarning, match="lacks 1 examples"):
            assert len(pack(Lines("t.jsonl"), "p", on_error="skip")) == 499
    with pytest.raises(treadle.DataError, match="line 6"):
        pack(Lines("t.jsonl"), "p")
