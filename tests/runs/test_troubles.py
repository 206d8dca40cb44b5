"""Signals, hangs and errors while a run waits for data, in one process and on two ranks."""

import sys

import pytest
import torch

from tests.distributed.launching import ended, started
from tests.helpers import assert_equal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("troubles"),
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and needs POSIX signals"),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each rank of a scenario returned."""
    folder = tmp_path_factory.mktemp("troubles")
    _, _, errors = ended(started([sys.executable, "-m", "tests.runs.troubles"], folder))

    def of(scenario):
        files = sorted(folder.glob(f"{scenario}/rank-?.pt"))
        assert len(files) == (2 if scenario == "on_ranks" else 1), errors[-5000:]
        return [torch.load(file, weights_only=False) for file in files]

    return of


@pytest.mark.parametrize(
    ("scenario", "case", "step"),
    [
        ("alone", "stream", 2),
        ("on_ranks", "loader", 2),
        ("on_ranks", "sampler", 2),
        ("on_ranks", "batch norm", 2),
        ("on_ranks", "teacher", 2),
        ("on_ranks", "sharded", 2),
        ("on_ranks", "end of the epoch", 3),
        ("on_ranks", "stream", 2),
        ("on_ranks", "stream of each rank", 2),
        ("on_ranks", "outage", 2),
        ("on_ranks", "outage in a mix", 3),  # it has read the records of step 3 already
        ("on_ranks", "iterable", 2),
        ("on_ranks", "own state", 0),
    ],
)
def test_a_load_error_saves_the_last_whole_step(results, scenario, case, step):
    for result in (each["errors"][case] for each in results(scenario)):
        assert "planted" in result["ended"]
        assert ("tried 5 times" in result["ended"]) == ("outage" in case)
        assert (result["status"], result["saved"]) == ("failed", step)
        assert_equal(result["resumed"], result["reference"])


SIGNALLED = {
    "stock workers": 2,
    "starting": 4,
    "hung worker": 2,
    "hung rank": 2,
    "validation": 4,
    "hung validation": 4,
    "own state": 0,
}


@pytest.mark.parametrize(
    ("scenario", "case", "step"),
    [
        *((each, *case) for each in ("alone", "on_ranks") for case in SIGNALLED.items()),
        ("on_ranks", "forkserver", 2),
        ("alone", "caught", 0),
        ("on_ranks", "caught", 2),
    ],
)
def test_a_signal_during_loading_saves_the_last_whole_step(results, scenario, case, step):
    of_ranks = [each["signals"][case] for each in results(scenario)]
    for result in of_ranks:
        assert (result["ended"], result["status"], result["saved"]) == ("SystemExit: 143", "interrupted", step)
        assert_equal(result["resumed"], result["reference"])
    assert (f"Interrupted at step {step}. Saved" if step else "from its last checkpoint") in of_ranks[0]["output"]


@pytest.mark.parametrize("scenario", ["alone", "on_ranks"])
def test_a_signal_during_loading_ends_a_run_without_a_directory(results, scenario):
    assert {each["signals"]["no directory"]["ended"] for each in results(scenario)} == {"SystemExit: 143"}


def test_a_signal_ends_a_rank_that_waits_for_the_others_to_start(results):
    assert results("starting") == [["SIGTERM", "SIGINT"] * 2]


def test_sighup_and_sigusr1_save_unless_the_program_has_a_use_for_them(results):
    assert results("alone")[0]["other"] == {
        "SIGHUP": ("SystemExit: 129", 2),
        "SIGUSR1": ("SystemExit: 138", 2),
        "put back": True,
        "ignored": ("returned", 12),
        "handled in C": ("returned", 12),
        "handled": ("returned", 12),
        "handlers ran": True,
    }


@pytest.mark.parametrize(("scenario", "who"), [("alone", "The run"), ("on_ranks", "Rank 1")])
def test_a_stall_says_who_is_waited_for_and_where(results, scenario, who):
    printed = results(scenario)[0]["stall"]
    assert f"{who} has made no progress for" in printed
    assert "Worker 0 has not answered for" in printed
    assert "while reading example 20" in printed
    assert "in await_the_reports" in printed
    assert ("Rank 0 has waited" in printed) == (scenario == "on_ranks")


def test_a_run_trains_on_when_its_terminal_closes(results):
    [result] = results("closed_terminal")
    assert b"\x1b[?25l" in result["shown"]  # the live display hides the cursor
    assert (result["steps"], result["status"]) == ([3, 6, 9, 12], "finished")


def test_what_a_command_has_started_ends_when_it_is_killed(results):
    [result] = results("commands")
    assert (result["ranks"], result["compare"]) == ((-9, 2, []), (-9, 2, []))


def test_sigterm_to_compare_saves_the_run_that_is_under_way(results):
    assert results("commands")[0]["compare, politely"] == (143, 2, ["step-00000002.pt"])


def test_treadles_own_group_has_the_users_timeout(results):
    assert [each["timeout"] for each in results("on_ranks")] == [3 * 3600] * 2


def test_offloaded_shards_stay_on_the_cpu_and_the_rest_moves(results):
    devices = results("on_ranks")[0]["offloaded"]
    assert [name for name in devices if devices[name] == "cpu"] == ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]
    assert len(devices) == 9
