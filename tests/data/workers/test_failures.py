"""Examples that fail, and workers that cannot start."""

import functools
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import Subset

import treadle
from tests.data.toy_datasets import Faulty, Shared
from tests.helpers import (
    METHODS,
    ROOT,
    Weight,
    assert_equal,
    assert_gone,
    finished,
    on_purpose,
    stop_at,
    trainer_for,
    workers_alive,
)
from treadle import Loader

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
skipping = pytest.mark.filterwarnings(r"ignore:\[examples-skipped\]")


def python(*arguments, **options):
    options |= {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *arguments], text=True, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("divide", r"(?s)^reading example 5 failed with ZeroDivisionError.*datasets\.py.* in divide"),
        ("hang", r"(?s)timed out after 4 s, while reading example 5\..*datasets\.py.* in hang"),
        ("die", "ended with exit code 7 while reading example 5"),
        pytest.param("get_killed", r"(?s)SIGKILL \(exit code -9\) while reading example 5.*memory", marks=posix),
    ],
)
def test_a_failing_example_is_named_after_the_batches_before_it_and_leaves_no_worker(fault, message, method):
    loader = Loader(Faulty(fault), 2, num_workers=1, timeout=4 * (fault == "hang"), multiprocessing_context=method)
    batches = iter(loader)
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(treadle.DataError, match=message):
        next(batches)
    assert not workers_alive()


def test_a_failing_example_is_named_without_workers():
    with pytest.raises(treadle.DataError, match=r"(?s)example 5 .*ZeroDivisionError.*datasets\.py") as caught:
        list(Loader(Faulty("divide"), 2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.slow
@posix
def test_a_hang_in_c_is_timed_out():
    with pytest.raises(treadle.DataError, match="timed out after 4 s, while reading example 5"):
        list(Loader(Faulty("hang_in_c"), 2, num_workers=2, timeout=4))
    assert not workers_alive()


@posix
@pytest.mark.parametrize("method", METHODS)
def test_no_worker_outlives_a_parent_that_is_killed(method):
    fault = "hang_in_c" if sys.platform == "linux" else "hang"
    loader = f"treadle.Loader(Faulty({fault!r}), num_workers=2, multiprocessing_context={method!r})"
    with python("-c", f"import treadle; from tests.data.toy_datasets import Faulty; list({loader})") as process:
        try:
            assert process.stdout.readline() == "hanging\n"
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(children) >= 2
    assert_gone(children)


def test_a_program_ends_with_its_workers_in_the_middle_of_a_pass():
    loader = "treadle.Loader(Faulty('hang'), 2, num_workers=2, persistent_workers=True)"
    with python(
        "-c", f"import treadle; from tests.data.toy_datasets import Faulty; next(it := iter({loader}))"
    ) as process:
        assert process.communicate(timeout=100)[0] in ("", "hanging\n")
    assert process.returncode == 0


@pytest.mark.parametrize("method", [method for method in METHODS if method != "fork"])
@pytest.mark.slow
class TestWithoutFork:
    def test_what_cannot_be_pickled_is_named(self, method):
        dataset = Faulty({"steps": [len, threading.Lock()]})
        with pytest.raises(
            treadle.DataError, match=r"(?s)^dataset\.dataset\.fault\['steps'\]\[1\] \(a lock\).*per_worker"
        ):
            list(Loader(Subset(dataset, [0]), num_workers=1, multiprocessing_context=method))
        with pytest.raises(treadle.DataError, match=r"(?s)^collate_fn \(.*<lambda>\).*top level"):
            list(Loader(range(4), num_workers=1, collate_fn=lambda x: x, multiprocessing_context=method))
        assert not workers_alive()

    def test_a_class_from_a_notebook_is_named(self, method):
        loader = f"treadle.Loader(Mine([1]), num_workers=1, multiprocessing_context={method!r})"
        with python("-c", f"import treadle\nclass Mine(list): pass\nlist({loader})") as process:
            cause, remedy = process.communicate(timeout=100)[0].splitlines()[-2:]
        assert "'Mine'" in cause
        assert "notebook" in remedy

    def test_a_script_without_a_main_guard_is_told_so(self, method):
        loader = f"treadle.Loader([1], num_workers=1, multiprocessing_context={method!r})"
        Path("script.py").write_text(f"import treadle\nlist({loader})")
        with python("script.py") as process:
            assert 'if __name__ == "__main__"' in process.communicate(timeout=100)[0].splitlines()[-1]

    def test_a_dataset_of_many_tensors_reaches_the_workers_and_a_large_one_is_shared(self, method):
        dataset = [torch.ones(2**20), *(torch.tensor(float(k)) for k in range(2000))]
        loader = Loader(dataset, 2001, num_workers=1, collate_fn=sum, multiprocessing_context=method)
        assert next(iter(loader))[0] == 1 + 1999 * 1000
        assert dataset[0].is_shared()

    def test_a_shared_value_reaches_the_workers(self, method):
        dataset = Shared(multiprocessing.get_context(method).Value("i", 1))
        with Loader(dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context=method) as loader:
            before, dataset.value.value = list(loader), 2
            assert before + list(loader) == [1, 2]


def test_a_failing_worker_init_fn_is_named():
    with pytest.raises(treadle.DataError, match="worker_init_fn in worker 0 failed with TypeError"):
        list(Loader(range(4), num_workers=2, worker_init_fn=len))


class Spoilt:
    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("truncated")
        return torch.tensor(float(index))


class SpoiltTogether(Spoilt):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_the_one_example_that_fails_a_batched_read_is_named():
    with pytest.raises(treadle.DataError, match="reading example 2 failed with OSError"):
        list(Loader(SpoiltTogether(4, [2]), 4))


@pytest.mark.parametrize("kind", [Spoilt, SpoiltTogether])
@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_leaves_out_what_fails_and_reports_it(kind, workers, capsys):
    loader = Loader(kind(8, [1, 4, 5]), 2, on_error="skip", num_workers=workers)
    with pytest.warns(treadle.TreadleWarning, match="example 1 failed with OSError: truncated"):
        list(loader)
    assert [batch.tolist() for batch in loader] == [[0], [2, 3], [6, 7]]
    assert [each.key for each in loader.skipped] == [1, 4, 5]
    assert capsys.readouterr().err.count("Skipped 3 of 8 examples") == 2


@skipping
@pytest.mark.parametrize("method", METHODS)
def test_skipping_works_under_each_start_method(method):
    loader = Loader(Faulty("divide"), 8, on_error="skip", num_workers=1, multiprocessing_context=method)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7]


@skipping
@pytest.mark.parametrize(
    ("size", "bad", "most", "message"),
    [
        (9, [2, 3], 2, None),
        (9, [2, 3, 4], 2, "3 of 5 examples.*max_skipped.*example 4"),
        (300, range(100), None, None),
        (300, range(101), None, "101 of 101"),
        (30_000, range(199, 30_000, 200), None, None),
        (3, range(3), None, "none of the 3 examples"),
    ],
)
def test_skipping_has_a_cap(size, bad, most, message):
    loader = Loader(Spoilt(size, bad), 1 if size < 1000 else 500, on_error="skip", max_skipped=most)
    if message is None:
        assert sum(map(len, loader)) == size - len(bad)
    else:
        with pytest.raises(treadle.DataError, match=message):
            list(loader)


@skipping
@on_purpose("unshuffled", "leak")
def test_means_count_only_what_was_read_and_a_prediction_skips_nothing():
    loader, trainer = Loader(Spoilt(8, [1, 4, 5]), 2, on_error="skip"), trainer_for(Weight(1), lr=0)
    history = trainer.fit(loader, loader, epochs=1)
    assert (history["step"], history["train_loss"], history["valid_loss"]) == ([3], [18 / 5], [18 / 5])
    with pytest.raises(treadle.DataError, match="reading example 1"):
        trainer_for(Weight(1), torch.nn.MSELoss()).predict(loader)


@skipping
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("step", [1, 2, 3])
@on_purpose("unshuffled")
def test_a_run_resumes_exactly_across_a_batch_that_was_wholly_skipped(step, accumulate):
    def run(*callbacks, **options):
        trainer = trainer_for(Weight(), callbacks=callbacks, accumulate=accumulate)
        loader = Loader(
            Spoilt(10, [2, 3, 7]),
            2,
            on_error="skip",
            seed=0,
            batch_transform=functools.partial(torch.dropout, p=0.3, train=True),
        )
        return finished(treadle.Job(trainer, loader, epochs=2), **options)

    run(stop_at(step), run_dir="run")
    assert_equal(run(run_dir="run"), run())
