"""A run's worst examples, when they are picked on the device."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.gpu.waits import watching
from tests.helpers import trainer_for
from treadle import Loader
from treadle.data import Arrays


@pytest.mark.parametrize("classes", [3, 2000])
def test_they_are_the_worst_and_only_the_first_batch_of_a_validation_waits(device, classes):
    x, y, model = torch.randn(320, 4), torch.randint(classes, (320,)), nn.Linear(4, classes)
    expected, totals = F.cross_entropy(model(x), y, reduction="none").topk(10).indices.tolist(), []
    with watching(device) as watch:
        model.register_forward_pre_hook(lambda *_: totals.append(watch.waits))
        trainer = trainer_for(watch.put(model), nn.CrossEntropyLoss(), lr=0, device=watch.device)
        trainer.fit([(x[:4], y[:4])], Loader(Arrays(x, y), 16), epochs=1, run_dir="run")
    worst = json.loads(Path("run/run.json").read_bytes())["analysis"]["worst"]
    assert [each["index"] for each in worst] == expected
    assert totals[-20] < totals[-19] == totals[-1]
