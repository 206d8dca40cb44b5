"""Jobs for each kind of update, which ranks must make as one process does, and resume exactly."""

import schedulefree
import torch
from torch import nn

import treadle
from tests.helpers import SAM, Augmented, Carrying, Hooks, outcome, stop_at, trainer_for


class Centred(nn.Module):
    """Subtracts a running mean, which the first pass creates and which affects training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        if self.training:
            mean = x.detach().mean(0)
            self.mean = mean if self.mean is None else (self.mean + mean) / 2
        return x - self.mean


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def job(make_optimizer=sgd, middle=nn.Identity, step=None, **options):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), middle(), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))
    options |= {"optimizer": make_optimizer(model.parameters()), "accumulate": 4 // treadle.ranks()}
    trainer = trainer_for(model, **options, **{"step": step()} if step else {"loss_fn": nn.CrossEntropyLoss()})
    return treadle.Job(trainer, treadle.Loader(Augmented(46), 4, True), treadle.Loader(Augmented(5), 2), epochs=2)


LIKE_ONE_PROCESS = {
    "lbfgs": {"make_optimizer": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3)},
    "sam": {
        "make_optimizer": lambda parameters: SAM(parameters, lr=0.1, momentum=0.9),
        "closure": True,
        "clip_norm": 1,
    },
    "modes": {"make_optimizer": lambda parameters: schedulefree.AdamWScheduleFree(parameters, 0.05, eps=1e-3)},
}
WITH_STATE_ON_EACH_RANK = {
    "averaged buffers": {"middle": lambda: nn.BatchNorm1d(8), "ema": treadle.EMA(0.9, warmup=True)},
    "carried": {"step": Carrying},
}


def fitted(options, **fit):
    made = job(**options)
    made.fit(**fit)
    return outcome(made.trainer)


def updates():
    results = {}
    for name, options in (LIKE_ONE_PROCESS | WITH_STATE_ON_EACH_RANK).items():
        job(**options, callbacks=[stop_at(4)]).fit(run_dir=name)
        results[name] = {"whole": fitted(options), "resumed": fitted(options, run_dir=name)}
    means = []
    note = Hooks(on_step=lambda trainer, _: means.append(trainer.model[1].mean.clone()))
    job(middle=Centred, callbacks=[note]).fit()
    return results | {"late buffer": means}
