"""tests/gpu has a real assert."""

import pytest
import torch

from tests.helpers import Hooks, Weight, on_disk, ones, trainer_for
from treadle.training.step.device_assert import device_asserts_explained


def raising(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


def test_the_message_has_the_step_and_the_cause_and_the_checkpoint_is_from_before():
    fail = raising("CUDA error: device-side assert triggered")
    trainer = trainer_for(Weight(), callbacks=[Hooks(on_step=lambda _, record: record["step"] == 3 and fail())])
    with pytest.raises(RuntimeError, match=r"triggered\n.* before step 4\. The likely cause is an index out of range"):
        trainer.fit(ones(6), epochs=1, run_dir="run", save_every=2)
    assert on_disk("run")["model"]["w"] == -2


@pytest.mark.parametrize(("of_the_device", "is_explained"), [("device-side assert", True), ("illegal address", False)])
def test_another_librarys_error_is_explained_if_an_assert_is_behind_it(monkeypatch, of_the_device, is_explained):
    monkeypatch.setattr(torch.cuda, "synchronize", raising(of_the_device))
    with (
        pytest.raises(RuntimeError, match="CUBLAS") as raised,
        device_asserts_explained(torch.device("cuda"), lambda: 7),
    ):
        raising("CUBLAS_STATUS_EXECUTION_FAILED")()
    assert ("step 7" in str(raised.value)) == is_explained
