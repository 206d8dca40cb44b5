"""Every dtype of weights works with every option, or is refused before training."""

import pytest
import torch
from torch import nn

import treadle
from tests.helpers import assert_equal, checkpoints, outcome, stop_at, trainer_for

DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]


def trainer_in(dtype, step, **options):
    model = nn.ParameterList([torch.full((2,), 2, dtype=dtype)])
    return trainer_for(model, step=lambda model, x: step(model[0], x).abs().sum(), lr=0.125, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_gradient_under_a_finite_loss_reaches_no_checkpoint(dtype):
    trainer = trainer_in(dtype, lambda w, x: (w * x).sqrt() + w)
    with pytest.raises(treadle.NonFiniteError):
        trainer.fit([torch.ones(1), torch.zeros(1)], epochs=1, run_dir="run", save_every=1)
    assert torch.load(checkpoints("run")[-1])["model"]["0"].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"ema": 0.5, "clip_norm": 0.5, "accumulate": 2, "on_nonfinite": "skip"},
        {"precision": "bf16", "closure": True},
        {"precision": "fp16"},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_it_trains_and_resumes_or_is_refused(dtype, options):
    def run(*callbacks, **fit):
        trainer = trainer_in(dtype, lambda w, x: w * x / 64, callbacks=callbacks, **options)
        trainer.fit([torch.ones(1)] * 4, [torch.ones(1)], epochs=2, **fit)
        return outcome(trainer)

    if options == {"precision": "fp16"} and (dtype.is_complex or dtype == torch.float16):
        with pytest.raises(treadle.ConfigError, match="fp16"):
            run()
        return
    run(stop_at(1), run_dir="run")
    assert_equal(run(run_dir="run"), whole := run())
    assert whole["history"]["step"][-1] == 8 // options.get("accumulate", 1)


def test_a_complex_loss_is_refused():
    model = nn.ParameterList([torch.ones((), dtype=torch.complex64)])
    with pytest.raises(treadle.ConfigError, match="complex"):
        trainer_for(model, step=lambda model, x: model[0] * 2).fit([torch.ones(1)], epochs=1)
