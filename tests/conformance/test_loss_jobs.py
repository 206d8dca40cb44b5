"""Every loss in `torch.nn` trains a job of the kind that it is made for. A new loss needs its targets here."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.conformance.harness import QUIET, assert_trains_to, epoch_of, plain_step, promises, shuffled
from tests.conformance.test_losses import CLASSES, MODULES, loss_of

pytestmark = pytest.mark.filterwarnings("ignore:.*NLLLoss2d")

EPOCHS = 3


def values(inputs):
    return inputs[:, :CLASSES]


def labels(inputs):
    return values(inputs).argmax(1)


def tags(inputs):
    return (values(inputs) > 0).float()


def signs(inputs):
    return values(inputs).sign()


def two_labels(inputs):
    return values(inputs).topk(2).indices


# What each loss is to predict, and the model's last layer if it needs one.
TASKS = {
    "BCELoss": (tags, nn.Sigmoid()),
    "BCEWithLogitsLoss": (tags,),
    "CTCLoss": (lambda inputs: 1 + inputs[:, :3].topk(2).indices,),
    "CosineEmbeddingLoss": (values,),
    "CrossEntropyLoss": (labels,),
    "GaussianNLLLoss": (lambda inputs: inputs[:, :2],),
    "HingeEmbeddingLoss": (signs, nn.Softplus()),
    "HuberLoss": (values,),
    "KLDivLoss": (lambda inputs: values(inputs).softmax(1), nn.LogSoftmax(1)),
    "L1Loss": (values,),
    "LinearCrossEntropyLoss": (labels,),
    "MSELoss": (values,),
    "MarginRankingLoss": (lambda inputs: (inputs[:, 0] - inputs[:, 1]).sign(),),
    "MultiLabelMarginLoss": (lambda inputs: F.pad(two_labels(inputs), (0, CLASSES - 2), value=-1),),
    "MultiLabelSoftMarginLoss": (tags,),
    "MultiMarginLoss": (labels,),
    "NLLLoss": (labels, nn.LogSoftmax(1)),
    "NLLLoss2d": (labels, nn.LogSoftmax(1)),
    "PoissonNLLLoss": (lambda inputs: torch.poisson(values(inputs).exp()),),
    "SmoothL1Loss": (values,),
    "SoftMarginLoss": (signs,),
    "TripletMarginLoss": (values,),
    "TripletMarginWithDistanceLoss": (values,),
}


def ctc_arguments(preds, targets):
    """Three frames, whose scores are turns of the predictions, for two labels."""
    frames = torch.stack([preds.roll(turn, 1) for turn in range(3)]).log_softmax(2)
    return frames, targets, [3] * len(targets), [2] * len(targets)


# The losses that take more than predictions and targets are called in a step function, with these arguments.
ARGUMENTS = {
    "CTCLoss": ctc_arguments,
    "CosineEmbeddingLoss": lambda preds, targets: (preds, targets, torch.ones(len(preds))),
    "GaussianNLLLoss": lambda preds, targets: (preds[:, :2], targets, 0.1 + F.softplus(preds[:, 2:])),
    "MarginRankingLoss": lambda preds, targets: (preds[:, 0], preds[:, 1], targets),
    "TripletMarginLoss": lambda preds, targets: (preds, targets, targets.roll(1, 0)),
    "TripletMarginWithDistanceLoss": lambda preds, targets: (preds, targets, targets.roll(1, 0)),
}


class Parts:
    def __init__(self, name):
        treadle.seed(0)
        targets_of, *last_layer = TASKS[name]
        self.arguments = ARGUMENTS.get(name)
        self.model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, CLASSES), *last_layer)
        self.loss_fn = loss_of(name, reduction="batchmean" if name == "KLDivLoss" else "mean")
        self.optimizer = torch.optim.Adam([*self.model.parameters(), *self.loss_fn.parameters()], lr=0.03)
        train, valid = (torch.utils.data.TensorDataset(x, targets_of(x)) for x in torch.randn(30, 6).split(22))
        self.train = shuffled(train, 8)
        self.valid = treadle.Loader(valid, 8)

    def step(self, model, batch):
        pair = model(batch[0]), batch[1]
        return self.loss_fn(*(self.arguments(*pair) if self.arguments else pair))


def job(*callbacks, name):
    parts = Parts(name)
    options = {"step": parts.step} if parts.arguments else {"loss_fn": parts.loss_fn}
    trainer = treadle.Trainer(parts.model, parts.optimizer, callbacks=callbacks, **options | QUIET)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=None)


losses = pytest.mark.parametrize("name", MODULES)


@losses
def test_a_loss_equals_a_plain_loop(name):
    parts = Parts(name)
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            plain_step(parts.optimizer, parts.step(parts.model, batch))

    assert_trains_to(job(name=name), parts.model, parts.optimizer)


@promises
@losses
def test_a_loss(name, promise):
    promise(partial(job, name=name))
