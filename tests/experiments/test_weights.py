from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import treadle
from tests.helpers import Weight, assert_equal, ones, trainer_for
from treadle.cli.main import main


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("ema", [None, 0.5])
def test_an_export_with_tied_weights_loads_strictly(ema):
    trainer = trainer_for(torch.compile(model := tied(), backend="eager"), ema=ema)
    trainer.fit([torch.randn(4, 2)], epochs=3, run_dir="run")
    assert main(["export", "run"]) == 0
    fresh = tied()
    fresh.load_state_dict(safetensors.torch.load_file("run/model.safetensors"), strict=True)
    with trainer.averaged():
        assert_equal(fresh.state_dict(), model.state_dict())
        assert_equal(treadle.load_weights(tied(), "run").state_dict(), model.state_dict())


def test_an_export_takes_a_buffer_that_is_another_view_of_a_weight():
    model = nn.Linear(2, 3)
    model.flat = nn.Buffer(model.weight.detach().view(-1))
    trainer_for(model).fit([torch.randn(4, 2)], epochs=1, run_dir="run")
    assert_equal(safetensors.torch.load_file(treadle.export("run"))["flat"], model.weight.detach().flatten())


def test_weights_of_another_shape_are_refused_and_a_lazy_layer_takes_any():
    trainer_for(model := nn.Linear(2, 3)).fit([torch.randn(4, 2)], epochs=1, run_dir="run")
    with pytest.raises(treadle.CheckpointError, match=r'its "weight" is \[3, 2\], not \[3, 5\]'):
        treadle.load_weights(nn.Linear(5, 3), "run")
    assert_equal(treadle.load_weights(nn.LazyLinear(3), "run").state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_weights_load_into_a_scripted_model():
    trainer_for(model := tied()).fit([torch.randn(4, 2)], epochs=1, run_dir="run")
    assert_equal(treadle.load_weights(torch.jit.script(tied()), "run").state_dict(), model.state_dict())


def test_best_or_last():
    trainer_for(Weight()).fit(ones(1), [-torch.ones(1)], epochs=3, run_dir="run")
    assert [treadle.load_weights(Weight(), "run", which).w for which in (None, "best", "last")] == [-1, -1, -3]
    assert safetensors.torch.load_file(treadle.export("run", "out/last.safetensors", "last"))["w"] == -3
    Path("run/best.pt").write_bytes(b"cut")
    with pytest.warns(treadle.TreadleWarning, match="damaged"):
        assert treadle.load_weights(Weight(), "run").w == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: treadle.load_weights(Weight(), "run", "best"), "has no best model"),
        (lambda: treadle.load_weights(tied(), "run"), 'another model: it has no "0.weight"'),
        (lambda: treadle.load_weights(Weight(), "elsewhere"), "not a run's directory"),
        (lambda: treadle.export("run", "run/best.pt"), "must end in .safetensors"),
    ],
)
def test_what_cannot_be_loaded_is_explained(call, message):
    trainer_for(Weight()).fit(ones(1), epochs=1, run_dir="run")
    with pytest.raises(treadle.TreadleError, match=message):
        call()
