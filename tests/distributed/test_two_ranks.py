"""One launch of two ranks runs all these scenarios, as starting ranks takes longer than any of them."""

import contextlib

import pytest
import torch

import treadle
from tests.distributed import scenarios, updates
from tests.distributed.launching import torchrun
from tests.distributed.scenarios import fitted, job
from tests.helpers import Augmented, assert_close, assert_equal, checkpoints, stop_at, trainer_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two ranks")]

NAMES = ["equivalence", "resuming", "elastic", "evaluation", "uneven", "buffers", "troubles", "printing", "sharding"]
NAMES += ["phases", "updates", "micro_batches", "late_checks", "resident", "changed_shards", "forks"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("loader", "stream"):
        job(name, callbacks=[stop_at(5)]).fit(run_dir=folder / f"elastic/{name}-begun")
    status, _, errors = torchrun(2, *NAMES, folder=folder)
    assert status == 0, errors[-8000:]
    return folder


@pytest.fixture
def results(folder):
    return lambda name: [torch.load(folder / name / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]


def test_two_ranks_do_what_one_does_with_accumulate_2_and_agree_to_the_bit(results):
    first, second = results("equivalence")
    assert_equal(second, first)
    assert_close(first, scenarios.equivalence())
    assert "unused.weight" in first["loader"]["model"]
    assert len(first["loader"]["optimizer"]["state"]) == 6  # what no rank uses gets no gradient, and no decay


def test_forks_time_limits_and_short_validations_do_so_too(results):
    first, second = results("forks")
    for each in (first, second):
        assert "has no checkpoint of step 5" in each.pop("missing")
    assert_equal(second, first)
    assert_close(first, {name: result for name, result in scenarios.forks().items() if name != "missing"})


def test_phases_do_so_too(results):
    first, second = results("phases")
    assert_equal(second, first)
    assert_equal(first["resumed"], first["whole"])
    assert_close(first, scenarios.phases())


@pytest.mark.parametrize("name", updates.LIKE_ONE_PROCESS | updates.WITH_STATE_ON_EACH_RANK)
def test_closures_modes_averages_and_stateful_steps_work_on_ranks(results, name):
    first, second = (each[name] for each in results("updates"))
    assert_equal(second, first)
    assert_equal(first["resumed"], first["whole"])
    if name in updates.LIKE_ONE_PROCESS:
        alone = updates.fitted(updates.LIKE_ONE_PROCESS[name])
        assert_close([first["whole"]["model"], first["whole"]["history"]], [alone["model"], alone["history"]])


def test_a_buffer_that_the_first_pass_creates_follows_rank_0_after_each_step(results):
    first, second = (each["late buffer"] for each in results("updates"))
    assert len(first) == 6
    assert_equal(second, first)


def test_micro_batches_give_the_whole_batches_update_and_all_ranks_retry_if_one_runs_out_of_memory(results):
    first, second = results("micro_batches")
    assert_equal(second, first)
    assert_close(first["2"], first["whole"])
    assert_close(first["sharded"], first["whole"])
    for case in ("auto", "auto, in backward", "resumed"):
        assert_equal(first[case], first["2"], case)
    assert "Give micro_batch a number" in first["sharded, auto"]


def test_all_ranks_skip_a_step_whose_loss_one_reads_late(results):
    assert results("late_checks") == [(-2, [1])] * 2


def test_data_on_the_device_resumes_to_the_run_that_it_gives_on_the_cpu(results):
    for on_device, on_cpu in results("resident"):
        assert_equal(on_device, on_cpu)


def test_resuming_is_exact(results):
    for each in results("resuming"):
        for data, runs in each.items():
            assert_equal(runs["resumed"], runs["whole"], data)


@pytest.mark.parametrize("data", ["loader", "stream"])
def test_a_run_goes_from_one_rank_to_two_and_back(results, folder, data):
    expected = fitted(job(data))
    assert_close(results("elastic")[0][data], expected)
    assert_close(fitted(job(data), run_dir=folder / f"elastic/{data}-left"), expected)


def test_evaluation_has_each_example_once_and_predictions_are_in_order(results):
    first, second = results("evaluation")
    assert_equal(second, first)
    assert first["means"] == [2, 7]
    assert_close(first, scenarios.evaluation())


@pytest.mark.parametrize(
    ("case", "values", "steps", "weight"),
    [
        ("3 and 5", [1, 2, 3, 11, 12, 13, 14, 15], 5, -(6 + 7 + 8 + 14 + 15)),
        ("0 and 2", [11, 12], 2, -23),
        ("lists", [1, 1], 2, -2),
        ("resumed", [1, 2, 3, 11, 12, 13, 14, 15] * 2, 10, -100),
        ("own shards", [0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 12], 3, -(4 + 6 + 9)),
        ("own generator", range(12), 3, -16.5),
        ("twelve", range(12), 3, -16.5),
        ("twelve, sharded", range(12), 4, None),
        *[(f"same token{kind}", [100, 100, 1, 2, 3, 4], 3, -105) for kind in ("", ", stock", ", list", ", stream")],
        ("same token, generator", [100, 100, 1, 2, 3, 4], 2, -(51 + 3)),
        ("same token, state", [100, 100, 1, 2, 3, 4] * 2, 5, -(51 + 3 + 105)),
        ("same header", ([100] * 8 + [1, 2, 3, 4]) * 2, 12, -810),
    ],
)
def test_each_batch_of_uneven_data_is_used_once(results, case, values, steps, weight):
    first, second = (each[case] for each in results("uneven"))
    assert sorted(first["seen"] + second["seen"]) == sorted(values)
    assert (first["steps"], first["weight"]) == (steps, second["weight"])
    assert weight is None or first["weight"] == pytest.approx(weight)


def test_ranks_that_only_begin_alike_resume_exactly(results):
    for each in results("uneven"):
        assert each["same header, resumed"] == each["same header"]


@pytest.mark.parametrize("case", ["added", "added after the end"])
def test_a_shard_added_to_one_rank_is_noticed_and_no_example_comes_twice(results, case):
    (refusal, first), (_, second) = (each[case] for each in results("changed_shards"))
    assert "train.shards" in refusal
    assert "restarts" not in refusal
    assert sorted(first + second) == list(range(20))


def test_ranks_that_exchange_shards_are_told_that_the_epoch_restarts(results):
    (refusal, first), (_, second) = (each["exchanged"] for each in results("changed_shards"))
    assert "the epoch restarts" in refusal
    assert sorted(first[6:] + second[6:]) == list(range(16))


def test_data_that_differs_by_accident_or_is_nowhere_is_refused(results):
    for each in results("uneven"):
        assert "not the same on all ranks" in each["other data"]
        assert all("another order" in message for message in each["other order"])
        assert "gave no batches" in each["no data"]
        assert "ends sooner on one" in each["cut short"]


def test_a_position_in_each_ranks_own_data_does_not_carry_over_to_one(folder):
    checkpoints(folder / "uneven/run")[-1].unlink()
    with pytest.raises(treadle.ResumeError, match="as many ranks as before"):
        trainer_for(scenarios.Weight(), accumulate=2).fit(
            treadle.Loader(scenarios.Own([3, 5])), epochs=2, run_dir=folder / "uneven/run"
        )


def test_buffers_follow_rank_0_so_the_logged_loss_is_the_checkpoints(results, folder):
    first, second = results("buffers")
    assert_equal(second, first)
    assert_equal(first["resumed"], first["whole"])
    made = scenarios.running_job()
    made.trainer.model.load_state_dict(torch.load(checkpoints(folder / "buffers/whole")[-1])["model"])
    assert made.trainer.evaluate(made.valid)["loss"] == pytest.approx(first["whole"]["history"]["valid_loss"][-1])


def test_gradients_that_are_sparse_or_come_twice_are_added_up(results):
    alone = scenarios.running_job(False)
    alone.fit()
    assert_close(results("buffers")[0]["weights"], dict(alone.trainer.model.named_parameters()))


@pytest.mark.parametrize(
    ("case", "endings", "step", "saved"),
    [
        ("nan", ["NonFiniteError: on rank 1, the loss of step 2", "NonFiniteError: the loss of step 2"], 1, 0),
        ("skip", ["returned"] * 2, 11, 11),
        ("step", ["TreadleError: on rank 1, Crash: planted", "Crash"], 1, 0),
        ("validation", ["TreadleError: on rank 1, Crash: planted", "Crash"], 3, 3),
        ("load", ["DataError: on rank 1, batch_transform on batch 3", "DataError"], 1, 1),
        ("callback", ["TreadleError: on rank 1, Crash: planted", "Crash"], 2, 0),
        ("alone", ["ConfigError: the ranks are at different places"] * 2, 2, 0),
        ("stop", ["returned"] * 2, 2, 2),
        ("signal", ["SystemExit: 143"] * 2, 2, 2),
        ("save", ["CheckpointError: cannot write", "CheckpointError: on rank 0, cannot write"], 6, 0),
    ],
)
def test_what_one_rank_meets_all_act_on_at_the_same_step(results, case, endings, step, saved):
    first, second = (each[case] for each in results("troubles"))
    assert [each["ended"][: len(ending)] for each, ending in zip((first, second), endings, strict=True)] == endings
    assert (first["step"], first["saved"], second["step"]) == (step, saved, step)
    assert_equal(second["head"], first["head"])


def test_one_rank_prints_and_writes_so_the_directory_need_not_be_shared(results, folder):
    first, second = results("printing")
    assert (first["output"].count("Resuming"), second["output"]) == (1, "")
    assert not (folder / "printing/disk-of-1/run.json").exists()
    assert_equal(second["again"]["optimizer"], results("equivalence")[0]["loader"]["optimizer"])
    assert all("rank 1 finds step-" in each["swapped"] for each in (first, second))


def test_a_sharded_model_trains_evaluates_and_resumes_like_a_whole_one(results):
    first, second = results("sharding")
    assert_equal(second, first)
    for name, expected in scenarios.sharding().items():
        assert_close(first[name], expected, name)
    assert_equal(first["resumed"], first["whole"])
    assert "built before fully_shard" in first["early"]


def test_a_sharded_models_checkpoint_continues_in_one_process(folder):
    checkpoints(folder / "sharding/plain")[-1].unlink()
    with contextlib.chdir(folder):
        made = job(choosy=False)
        assert_close(fitted(made, run_dir="sharding/plain"), fitted(job(choosy=False)))
    made.trainer.model.load_state_dict(torch.load(folder / "sharding/plain/best.pt", weights_only=True)["model"])
    assert made.trainer.predict(treadle.Loader(Augmented(3))).shape == (3, 2)
