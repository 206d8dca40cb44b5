"""Runs at a URL, in a store in memory whose calls a test can fail or hold up."""

import contextlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load_file

import treadle
from tests.helpers import (
    Crash,
    Hooks,
    Weight,
    assert_equal,
    crash_at,
    files_in,
    finished,
    log_of,
    noisy_job,
    ones,
    stop_at,
    trainer_for,
)
from treadle.cli.main import main
from treadle.runs.location import location_of
from treadle.runs.retention import Retention
from treadle.runs.shards.folders import checksum_of
from treadle.runs.store import writer

URL = "fake://host/runs/a"
PATIENCE = 120  # seconds for a handshake, which takes milliseconds


class Objects(dict):
    """One thread may list them while another adds one."""

    def __iter__(self):
        return iter(list(self.keys()))

    def items(self):
        return list(super().items())


class Fake(MemoryFileSystem):
    """Takes a login and a query, as SFTP does. `before(verb, path)` is called ahead of each call."""

    protocol = "fake"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("fake://").rpartition("@")[2].partition("?")[0].strip("/")

    def ls(self, path, **options):
        Fake.before("list", path)
        return super().ls(path, **options)

    def get_file(self, path, local):
        Fake.before("download", path)
        Path(local).write_bytes(self.cat_file(path))

    def put_file(self, local, path):
        Fake.before("upload", path)
        super().pipe_file(path, Path(local).read_bytes())

    def pipe_file(self, path, content):
        Fake.before("write", path)
        super().pipe_file(path, content)

    def rm_file(self, path):
        Fake.before("delete", path)
        super().rm_file(path)


@pytest.fixture(autouse=True)
def _an_empty_store(monkeypatch):
    fsspec.register_implementation("fake", Fake, clobber=True)
    Fake.store, Fake.pseudo_dirs = Objects(), [""]
    up()
    monkeypatch.setattr("treadle.runs.store.client._PAUSES", ())
    monkeypatch.setattr("treadle.runs.store.uploader._FIRST_PAUSE", 0.005)
    monkeypatch.setattr("treadle.runs.store.uploader._LONGEST_PAUSE", 0.02)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("treadle.runs.store.uploader.PATIENCE_SECONDS", 0)


def up():
    Fake.before = lambda verb, path: None


def down(error=None):
    def fail(verb, path):
        raise error or ConnectionError("no route")

    Fake.before = fail


def at(step, action):
    return Hooks(on_step=lambda trainer, record: record["step"] == step and action())


def fit(steps, *callbacks, url=URL, lr=1.0, **options):
    """Trains a weight that is -lr times its step. Returns the steps that were made."""
    made = []
    watch = Hooks(on_step=lambda trainer, record: made.append(record["step"]))
    trainer = trainer_for(Weight(), lr=lr, callbacks=[watch, *callbacks])
    trainer.fit(ones(100), steps=steps, run_dir=url, **{"save_every": 2, "log_every": 1} | options)
    return made


def weight(which=None, url=URL):
    return treadle.load_weights(Weight(), url, which).w.item()


def reader(url=URL):
    return location_of(url).to_read()


def stored_log():
    return log_of(reader().file("metrics.jsonl").parent)


def keys(part):
    return sorted(key for key in Fake.store if part in key)


def use_machine(name):
    os.environ["TREADLE_CACHE"] = str(Path(name).absolute())


def local_checkpoints():
    return sorted(path.name for path in (location_of(URL).path / "checkpoints").iterdir())


class Gate:
    """Holds up the first call of a kind until it is opened."""

    def __init__(self, verb, part):
        self.reached, self.opened = threading.Event(), threading.Event()

        def hold(called, path):
            if called == verb and part in path and not self.reached.is_set():
                self.reached.set()
                assert self.opened.wait(PATIENCE)

        Fake.before = hold

    def wait(self):
        assert self.reached.wait(PATIENCE)


def wait_for_step(step):
    """Returns when the store's newest checkpoint is that of `step`."""
    for _ in range(100 * PATIENCE):
        newest = max(keys("/writers/"), key=lambda key: (key.endswith(".json"), len(key), key))
        if newest.endswith(".json") and f"step-{step:08d}.pt".encode() in Fake.store[newest].getvalue():
            return
        threading.Event().wait(0.01)
    raise TimeoutError


def begun(url=URL):
    """Opens a run's directory by hand, for checkpoints that are made by hand."""
    directory = location_of(url).to_write()
    context = directory.owned()
    context.__enter__()
    state = directory.latest()
    directory.begin(state["position"]["step"] if state else -1, {"status": "running", "versions": {}})
    return directory, lambda: context.__exit__(None, None, None)


def save(directory, step, retention, shards=()):
    folder, state = directory.path / f"checkpoints/step-{step:08d}.shards-0123abcd", {"position": {"step": step}}
    for name in shards:
        folder.mkdir(exist_ok=True)
        (folder / name).write_text(f"{name} of {step}")
        state["shards"] = {"folder": folder.name, "files": {name: checksum_of(folder / name)}, "tensors": {}}
    directory.save(step, state, retention)


def test_a_machine_with_an_empty_disk_resumes_to_the_same_bits_and_log():
    expected = finished(noisy_job(), run_dir="local")
    noisy_job(trainer={"callbacks": [stop_at(4)]}).fit(run_dir=URL)
    use_machine("other")
    assert_equal(finished(noisy_job(), run_dir=URL), expected)
    assert stored_log() == log_of("local")
    run = reader()
    assert_equal(*(torch.load(path) for path in (run.file("best.pt"), "local/best.pt")))
    assert "Finished at step 9" in run.file("report.html").read_text()


def test_a_finished_run_leaves_only_its_own_files_in_the_store_and_none_on_the_machine():
    fit(4)
    fit(9, keep_checkpoints=1)
    names = [key.removeprefix("/host/runs/a/").partition(".w")[0] for key in keys("") if "/writers/" not in key]
    assert names == ["checkpoints/step-00000009", "metrics", "report", "run"]
    assert len(keys("/writers/")) == 2  # a claim and a manifest
    assert {path.name for path in files_in("cache")} <= {".lock", ".writer"}


def test_media_and_the_ids_of_trackers_come_back_and_lost_steps_leave_no_media():
    def note(trainer, record):
        trainer.log({"sample": f"text {record['step']}"})

    fit(9, Hooks(on_step=note), at(1, lambda: (location_of(URL).path / "mlflow-run.txt").write_text("id")))
    with pytest.raises(Crash):
        fit(20, Hooks(on_step=note), crash_at(16), save_every=50)
    assert keys("media/00000015")
    use_machine("other")
    seen = []
    fit(10, at(10, lambda: seen.append((location_of(URL).path / "mlflow-run.txt").read_text())))
    assert seen == ["id"]
    assert len(keys("/media/")) == 9
    assert reader().file("media/00000002-sample.txt").read_text() == "text 2"
    assert "text 9" in reader().file("report.html").read_text()
    assert [line["step"] for line in stored_log()] == list(range(1, 11))


def test_tensorboards_events_keep_their_names_and_those_of_earlier_calls_stay():
    def write_events(name):
        (folder := location_of(URL).path / "tensorboard").mkdir(exist_ok=True)
        (folder / name).write_text(name)

    fit(2, at(1, lambda: write_events("events.1")))
    fit(4, at(3, lambda: write_events("events.2")))
    assert keys("tensorboard") == [f"/host/runs/a/tensorboard/events.{number}" for number in (1, 2)]


def test_a_fork_reads_a_milestone_in_one_store_and_writes_to_another():
    fit(9, keep_every=3, keep_checkpoints=1)
    assert reader().steps() == [3, 6, 9]
    before, child = dict(Fake.store), "fake://host/runs/b"
    assert fit(5, url=child, lr=0.5, start_from=treadle.Fork("fake://me:hunter2@host/runs/a", 3)) == [4, 5]
    assert weight(url=child) == -4
    assert [line["step"] for line in log_of(reader(child).file("metrics.jsonl").parent)] == [1, 2, 3, 4, 5]
    assert location_of(child).runs()[0].record["parent"]["run_dir"] == URL
    assert {key: Fake.store[key] for key in keys("runs/a")} == before
    assert not any(b"hunter2" in Fake.store[key].getvalue() for key in Fake.store)


def test_a_local_copy_that_is_deleted_in_a_run_takes_nothing_from_the_store():
    def wipe():
        wait_for_step(2)
        location_of(URL).path.rename("gone")

    with pytest.raises(treadle.CheckpointError):
        fit(6, at(3, wipe))
    assert fit(6) == [3, 4, 5, 6]
    assert [line["step"] for line in stored_log()] == [1, 2, 3, 4, 5, 6]


def test_final_weights_are_uploaded_and_go_when_the_run_trains_on():
    fit(2, Hooks(on_end=lambda trainer, record: trainer.model.w.data.fill_(7)))
    assert weight() == 7
    use_machine("other")
    fit(4)
    assert weight() == -4
    assert not keys("final")


def test_in_an_outage_training_goes_on_and_a_newer_checkpoint_replaces_an_unsent_one():
    waiting, uploaded = [], []

    def end_outage():
        waiting.extend(local_checkpoints())
        Fake.before = lambda verb, path: verb == "upload" and uploaded.append(path)

    fit(20, at(1, down), Hooks(on_end=lambda *_: end_outage()))
    assert waiting == ["step-00000020.pt"]
    assert [path.partition(".")[0][-2:] for path in uploaded if "checkpoints" in path] == ["20"]
    assert weight() == -20


def test_a_long_outage_gets_one_warning(monkeypatch):
    monkeypatch.setattr("treadle.runs.store.writer._QUIET_OUTAGE_SECONDS", 0)
    failures = threading.Semaphore(0)

    def fail(verb, path):
        failures.release()
        raise ConnectionError("no route")

    def wait_for_a_retry():
        assert all(failures.acquire(timeout=PATIENCE) for _ in range(2))

    with pytest.warns(treadle.TreadleWarning, match=r"store-outage.*no route.*Training goes on in") as heard:
        fit(8, at(1, lambda: setattr(Fake, "before", fail)), at(3, wait_for_a_retry), at(8, up))
    assert len(heard) == 1


def test_a_connection_that_has_died_is_made_again():
    class Mortal(Fake):
        born = 0

        def __init__(self, **options):
            super().__init__(**options)
            self.generation = Mortal.born

        def ls(self, path, **options):
            if self.generation < Mortal.born:
                raise EOFError
            return super().ls(path, **options)

    fsspec.register_implementation("fake", Mortal, clobber=True)
    fit(4, at(1, lambda: setattr(Mortal, "born", 1)))
    assert weight() == -4


@pytest.mark.usefixtures("impatient")
def test_a_store_that_stays_down_is_an_error_that_names_the_copy_from_which_the_next_call_goes_on():
    fit(2)
    with pytest.raises(treadle.CheckpointError, match="no route") as caught:
        fit(6, at(3, down))
    assert f"The run is saved in {location_of(URL).path}." in str(caught.value)
    up()
    assert weight() == -2
    assert fit(6) == []
    assert weight() == -6
    assert [line["step"] for line in stored_log()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.usefixtures("impatient")
def test_a_failure_of_training_is_not_hidden_by_one_of_the_store():
    with pytest.raises(Crash) as caught:
        fit(6, at(1, down), crash_at(5))
    assert "The run is saved in" in caught.value.__notes__[0]


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_copy_that_the_store_has_left_behind_is_set_aside(is_deleted):
    fit(2)
    with pytest.raises(treadle.CheckpointError):
        fit(10, at(3, down))
    up()
    if is_deleted:
        Fake.store.clear()
    else:
        use_machine("other")
        fit(4, lr=0.5, accept_changes=["lr"])
        use_machine("cache")
    assert fit(6, lr=0.5) == ([1, 2, 3, 4, 5, 6] if is_deleted else [5, 6])
    assert weight() == (-3 if is_deleted else -4)
    assert weight(url=f"{location_of(URL).path}.replaced") == -10


@pytest.mark.usefixtures("impatient")
def test_the_store_has_a_whole_checkpoint_at_whichever_call_it_goes_down(monkeypatch):
    def save_until_call(last):
        calls = []

        def fail(verb, path):
            if verb != "list":
                calls.append(verb)
            if len(calls) > last:
                raise ConnectionError

        directory, close = begun()
        Fake.before = fail
        save(directory, 2, Retention(1), shards=["__0_0.distcp"])
        with contextlib.suppress(treadle.CheckpointError):
            close()
        up()
        return len(calls) > last

    directory, close = begun()
    save(directory, 1, Retention(1), shards=["__0_0.distcp"])
    close()
    before, found = dict(Fake.store), set()
    for last in range(100):
        Fake.store = Objects(before)
        use_machine(f"machine-{last}")
        was_cut = save_until_call(last)
        run = reader()
        found.add(step := run.latest()["position"]["step"])
        assert [path.read_text() for path in run.path.glob("checkpoints/*/*")] == [f"__0_0.distcp of {step}"]
        if not was_cut:
            break
    assert found == {1, 2}
    assert not keys("step-00000001")


def test_milestones_wait_out_an_outage_and_go_first_and_are_never_pruned(monkeypatch):
    monkeypatch.setattr("treadle.runs.store.mirror._ROUND_BYTES", 0)
    directory, close = begun()
    down()
    for step in range(1, 8):
        save(directory, step, Retention(1, frozenset({2, 4})), shards=[".metadata"])
    assert [name for name in local_checkpoints() if name.endswith(".pt")] == [f"step-0000000{n}.pt" for n in (2, 4, 7)]
    assert len(local_checkpoints()) == 6
    uploaded = []
    Fake.before = lambda verb, path: verb == "upload" and "step-" in path and uploaded.append(path.split("step-")[1])
    wait_for_step(7)
    assert [name[7:10] for name in uploaded] == ["2.s", "2.w", "4.s", "4.w", "7.s", "7.w"]  # shards first
    save(directory, 8, Retention(1, frozenset({2, 4})))
    assert local_checkpoints() == ["step-00000008.pt"]
    close()
    assert reader().steps() == [2, 4, 8]
    assert len(keys("shards")) == 2


def test_a_backlog_of_milestones_is_bounded_by_saving_and_stopping(monkeypatch):
    monkeypatch.setattr("treadle.runs.store.writer._BACKLOG_BYTES", 1000)
    directory, close = begun()
    down()
    for step in range(1, 5):
        save(directory, step, Retention(1, frozenset(range(10))))
    with pytest.raises(treadle.CheckpointError, match=r"5 checkpoints, .* are waiting in .* saved and stopped"):
        save(directory, 5, Retention(1, frozenset(range(10))))
    up()
    close()
    assert reader().steps() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("verb", "part"), [("upload", "step-00000004"), ("write", ".json"), ("delete", "step-")])
def test_an_older_writer_stops_and_its_call_in_flight_spoils_nothing(verb, part, monkeypatch):
    monkeypatch.setattr("treadle.runs.store.mirror._GRACE_SECONDS", 0)
    gates = []

    def take_over():
        while not gates[0].reached.wait(0.01):  # deleting takes further rounds
            next(iter(uploaders)).wake()
        use_machine("other")
        fit(8, lr=0.5, accept_changes=["lr"], keep_checkpoints=9)
        gates.append((dict(Fake.store), reader().manifest))
        gates[0].opened.set()

    def hold():
        wait_for_step(2)
        gates.append(Gate(verb, part))

    uploaders, make = [], writer.Uploader
    monkeypatch.setattr(writer, "Uploader", lambda mirror: uploaders.append(make(mirror)) or uploaders[-1])
    with pytest.raises(treadle.CheckpointError, match="has been taken over by a newer call of fit"):
        fit(6, at(3, hold), at(5, take_over), keep_checkpoints=1)
    objects, manifest = gates[1]
    assert reader().manifest == manifest
    assert all(Fake.store[key] is objects[key] for key in objects)
    assert weight() == (-6 if verb == "delete" else -5)  # the newer writer took half steps, from step 4 or 2
    assert [line["step"] for line in stored_log()] == list(range(1, 9))


def test_a_writer_does_not_replace_a_checkpoint_that_arrived_while_it_started_with_an_older_one():
    old, close_old = begun()
    save(old, 1, Retention(1))
    wait_for_step(1)
    use_machine("other")
    new = location_of(URL).to_write()
    with new.owned():
        assert new.latest()["position"]["step"] == 1
        save(old, 5, Retention(1))
        close_old()
        written = []
        Fake.before = lambda verb, path: written.append(verb)
        new.begin(1, {})
        for step in (2, 3):
            written.clear()
            save(new, step, Retention(1))
            while written.count("list") < 2:  # a round has begun after a whole other one
                new.update_record({"rounds": len(written)})
                threading.Event().wait(0.005)
            assert reader().steps() == [5]
        save(new, 6, Retention(1))
    assert reader().steps() == [6]


def test_a_refused_resume_does_not_take_the_run_over():
    def intrude():
        wait_for_step(2)
        use_machine("other")
        with pytest.raises(treadle.ResumeError, match=f"{URL} holds a run of another experiment"):
            fit(6, lr=0.5)

    fit(6, at(3, intrude))
    assert weight() == -6
    assert not list(Path("other").rglob("*.pt"))


def test_a_reader_downloads_only_what_it_needs_and_leaves_the_writers_copy_alone():
    def read():
        wait_for_step(4)
        before = local_checkpoints()
        Fake.before = lambda verb, path: verb == "download" and downloads.append(path.rpartition("/")[2].split(".")[0])
        assert weight(2) == -2
        assert local_checkpoints() == before

    downloads = []
    fit(4, at(3, lambda: wait_for_step(2)), Hooks(on_end=lambda *_: read()))
    assert downloads == ["run", "step-00000002"]
    assert not list(Path("cache").rglob("*.pt"))


def test_a_reader_follows_a_file_that_a_writer_has_replaced():
    fit(2)
    run = reader()
    fit(3)
    assert len(run.file("metrics.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_checkpoint_in_the_store_is_passed_over_and_not_counted(is_deleted):
    fit(2)
    fit(9, save_every=None)
    (key,) = keys("step-00000009")
    Fake().rm_file(key) if is_deleted else Fake().pipe_file(key, Fake().cat_file(key)[:100])
    with pytest.warns(treadle.TreadleWarning, match="damaged-checkpoint"):
        assert fit(4, keep_checkpoints=1) == [3, 4]
    assert reader().steps() == [4]


def test_a_run_whose_manifest_is_damaged_is_refused_and_kept():
    fit(2)
    (key,) = [key for key in keys("/writers/") if key.endswith(".json")]
    record = json.loads(Fake().cat_file(key))
    outside = record | {"files": {"../outside": record["files"]["run.json"]}}
    for content, message in [(b"{", "damaged"), (outside, "damaged"), (record | {"format": 2}, "Upgrade Treadle")]:
        Fake().pipe_file(key, content if isinstance(content, bytes) else json.dumps(content).encode())
        before = dict(Fake.store)
        with pytest.raises(treadle.CheckpointError, match=message):
            fit(4)
        assert Fake.store == before


def test_a_run_directory_that_was_copied_to_the_store_is_read_and_continued():
    fit(4, url="local")
    for path, content in files_in("local").items():
        Fake().pipe_file(f"{URL}/{path.relative_to('local').as_posix()}", content)
    copied = dict(Fake.store)
    assert weight() == -4
    assert fit(6) == [5, 6]
    assert [line["step"] for line in stored_log()] == [1, 2, 3, 4, 5, 6]
    assert all(Fake.store[key] is copied[key] for key in copied)


def test_a_run_leaves_alone_another_run_below_it():
    fit(2, url=f"{URL}/child")
    fit(4)
    fit(6)
    assert weight(url=f"{URL}/child") == -2


def test_the_commands_take_a_url(capsys, monkeypatch):
    fit(2, Hooks(on_step=lambda trainer, record: trainer.log({"sample": "some text"})))
    fit(4, url="fake://host/runs/more/b")
    assert main(["runs", "fake://host/runs/", URL]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [[URL, "finished", "2"], ["fake://host/runs/more/b", "finished", "4"]]
    assert main(["report", URL]) == 0
    assert "some text" in Path("report.html").read_text()
    assert main(["export", URL, "w.safetensors", "--which", "2"]) == 0
    assert load_file("w.safetensors")["w"] == -2
    assert main(["runs", "fake://host/nothing"]) == 1
    assert main(["report", URL, "--out", f"{URL}/report.html"]) == 1
    errors = capsys.readouterr().err
    assert "there is no run in fake://host/nothing" in errors
    assert "the report must be on this machine" in errors
    assert sorted(os.listdir()) == ["cache", "report.html", "w.safetensors"]


def test_the_slurm_script_can_read_a_status_at_a_url(capsys):
    fit(9, stop_at(2))
    capsys.readouterr()
    assert main(["runs", URL, "--json"]) == 0
    assert '"status": "stopped"' in capsys.readouterr().out


def test_an_export_from_a_url_goes_to_the_working_directory_and_a_comparison_refuses_a_url():
    fit(2)
    assert treadle.export("fake://me:hunter2@host/runs/a") == Path("model.safetensors")
    with pytest.raises(treadle.ConfigError, match="the exported file must be on this machine"):
        treadle.export(URL, f"{URL}/model.safetensors")
    with pytest.raises(treadle.CheckpointError, match=f"^{URL} has no checkpoint of step 1"):
        weight(1)
    with pytest.raises(treadle.ConfigError, match="the run_dir of a comparison must be on this machine"):
        treadle.compare(lambda lr=0.1: noisy_job(lr=lr), {"lr": [0.1, 0.2]}, run_dir=URL)
    assert sorted(os.listdir()) == ["cache", "model.safetensors"]


def test_a_run_that_is_training_is_listed_as_running_until_it_has_been_silent_for_long(monkeypatch):
    def look():
        wait_for_step(2)
        statuses.append(location_of(URL).runs()[0].status)
        monkeypatch.setattr("treadle.runs.store.listing._SILENT_SECONDS", -60)
        statuses.append(location_of(URL).runs()[0].status)

    statuses = []
    fit(3, at(3, look))
    assert statuses == ["running", "silent"]


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "url", ["fake://me:hunter2@host/runs/a", "fake://me:hun/ter2%2B@host/runs/a/", f"{URL}?sv=1&sig=hunter2hunter2"]
)
def test_credentials_in_a_url_reach_no_file_message_or_traceback(url, capsys):
    trainer = trainer_for(Weight(), progress=True)
    trainer.fit(ones(2), epochs=1, run_dir=url, config={"run_dir": url, "logs": [url]})
    assert main(["runs", url, "--json"]) == main(["report", url]) == 0
    failure = OSError(f"{url} has refused the password {url.partition('me:')[2].partition('@')[0].replace('%2B', '+')}")
    with pytest.raises(treadle.CheckpointError, match="has refused") as caught:
        fit(4, at(1, lambda: down(failure)), url=url.replace("/a", "/b"))
    texts = [*capsys.readouterr(), repr(location_of(url)), "".join(traceback.format_exception(caught.value))]
    assert URL in texts[0]
    contents = [*files_in(".").values(), *(file.getvalue() for file in Fake.store.values())]
    everything = repr([texts, contents, list(Fake.store), list(files_in("."))])
    assert "ter2" not in everything


@pytest.mark.parametrize("verb", ["list", "write", "delete"])
def test_no_permission_is_an_error_before_training(verb):
    def refuse(called, path):
        if called == verb:
            raise PermissionError("Access Denied")

    Fake.before = refuse
    with pytest.raises(treadle.TreadleError, match=f"cannot {verb} .*{URL} .*Access Denied.*Check the credentials"):
        fit(2, crash_at(1))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket/run", "fsspec knows no s4://"),
        (Path("s3://bucket/run"), "pathlib.Path drops one"),
        ("s3:/bucket/run", "a URL begins with s3://"),
        ("simplecache::fake://host/run", "is a chain of URLs"),
        ("fake://host/runs/../a", "names no place in a store"),
    ],
)
def test_a_bad_url_is_an_error_before_training(url, message):
    with pytest.raises(treadle.ConfigError, match=message):
        fit(2, crash_at(1), url=url)
    assert os.listdir() == []


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})  # which remembers a class that it has imported
    with pytest.raises(treadle.ConfigError, match=r"pip install s3fs.*\[s3\]"):
        location_of("s3://bucket/run").to_read()


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("file:///data/run", "/data/run"),
        ("file://localhost/data/run", "/data/run"),
        ("file:///C:/runs/a", "C:/runs/a"),
        ("C://runs/a", "C:/runs/a"),
        (r"C:\runs\a", r"C:\runs\a"),
        ("lr:0.1/a", "lr:0.1/a"),
    ],
)
def test_file_urls_and_windows_drives_are_local(given, path):
    assert location_of(given).path == Path(path)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("sftp://me:p@ss@host:22/run", "sftp://host:22/run"),
        ("sftp://host:22/runs/a@b", "sftp://host:22/runs/a@b"),
        ("s3://bucket/top@5/12:30@noon", "s3://bucket/top@5/12:30@noon"),
        ("abfs://box@account.dfs.core.windows.net/run?sig=x", "abfs://box@account.dfs.core.windows.net/run"),
    ],
)
def test_only_credentials_are_left_out_of_a_url(given, shown):
    assert str(location_of(given)) == shown


def test_an_exit_by_the_program_itself_waits_for_the_uploads(monkeypatch):
    def leave():
        gates[0].wait()
        sys.exit(3)

    gates, finish = [], writer.Uploader.finish
    monkeypatch.setattr(writer.Uploader, "finish", lambda *arguments: gates[0].opened.set() or finish(*arguments))
    with pytest.raises(SystemExit):
        fit(9, at(1, lambda: gates.append(Gate("upload", "step-"))), at(7, leave))
    assert weight() == -6
    assert location_of(URL).runs()[0].status == "interrupted"


def test_runs_in_a_folder_named_checkpoints_are_listed_and_a_run_above_them_leaves_them_alone():
    below = f"{URL}/checkpoints/b"
    fit(2, url=below)
    assert [run.name for run in location_of("fake://host/runs").runs()] == [below]
    fit(4)
    assert weight(url=below) == -2


def test_a_damaged_run_is_left_out_of_a_listing_with_a_note(capsys):
    fit(2)
    fit(2, url=f"{URL}-2")
    Fake().rm(keys("runs/a/writers/"))
    assert [run.name for run in location_of("fake://host/runs").runs()] == [f"{URL}-2"]
    assert f"{URL} has checkpoints, but the list of its files" in capsys.readouterr().err


def test_a_checkpoint_that_an_older_writer_prunes_during_its_download_is_not_taken_for_damaged():
    def end_the_older(verb, path):
        if verb == "download" and "step-00000002" in path:
            up()
            save(old, 5, Retention(1, frozenset({1})))
            close_old()

    old, close_old = begun()
    for step in (1, 2):
        save(old, step, Retention(1, frozenset({1})))
    wait_for_step(2)
    use_machine("other")
    Fake.before = end_the_older
    new = location_of(URL).to_write()
    with new.owned():
        assert new.latest()["position"]["step"] == 5


def test_a_writer_that_ends_before_it_saves_leaves_a_checkpoint_that_arrived_while_it_started():
    old, close_old = begun()
    use_machine("other")
    new = location_of(URL).to_write()
    with new.owned():
        assert new.steps() == []
        save(old, 5, Retention(1))
        close_old()
        new.begin(-1, {})
    assert reader().latest()["position"]["step"] == 5


def test_a_shard_that_is_renamed_as_it_is_written_does_not_end_the_uploads(monkeypatch):
    def with_a_renamed_file(copy, listed=writer.LocalCopy.checkpoint_files):
        return [*listed(copy), (9, copy.path / "checkpoints/step-00000009.shards-0123abcd/.metadata.tmp")]

    monkeypatch.setattr(writer.LocalCopy, "checkpoint_files", with_a_renamed_file)
    fit(4)
    assert weight() == -4


def test_a_login_in_the_address_of_the_store_reaches_no_message():
    down(PermissionError('Could not connect to the endpoint URL: "http://me:hunter2@proxy:9000/a?sig=hunter2"'))
    with pytest.raises(treadle.TreadleError, match="http://proxy:9000/a") as caught:
        fit(2)
    assert "hunter2" not in str(caught.value)
