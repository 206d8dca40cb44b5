"""`save_frozen=False` with peft's LoRA."""

import pytest
import torch

import treadle
from tests.conformance.test_transformers import job, model_and_texts
from tests.helpers import Hooks, assert_equal, checkpoints, finished, stop_at


def test_a_lora_run_saves_only_its_adapters_and_resumes_exactly():
    options = {"run_dir": "run", "save_frozen": False, "best": treadle.Best()}
    expected = finished(job(lora=True), best=treadle.Best())
    job(stop_at(4), lora=True).fit(**options)
    assert_equal(finished(job(lora=True), **options), expected)

    adapters = {name for name in expected["model"] if "lora_" in name}
    assert len(adapters) == 2 * 7 * 2  # layers, their linear maps, and A and B
    for path in (*checkpoints("run"), "run/best.pt"):
        assert set(torch.load(path, weights_only=True)["model"]) == adapters
    model, _, _ = model_and_texts(lora=True)
    assert_equal(treadle.load_weights(model, "run").state_dict(), expected["model"])
    with pytest.raises(treadle.CheckpointError, match="differs from the run's"):
        treadle.load_weights(model.bfloat16(), "run")


def test_the_base_weights_that_on_end_merges_adapters_into_are_saved():
    made = job(Hooks(on_end=lambda trainer, _: trainer.model.merge_adapter()), lora=True)
    made.fit(run_dir="run", save_frozen=False)
    model, _, _ = model_and_texts(lora=True)
    assert_equal(treadle.load_weights(model, "run").state_dict(), made.trainer.model.state_dict())
