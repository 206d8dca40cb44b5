"""Truncated backpropagation through time: an LSTM whose state is carried from each batch to the next."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.conformance.harness import QUIET, epoch_of, plain_step, promises, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS, TOKENS, LENGTH = 2, 12, 4


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 8)
        self.lstm = nn.LSTM(8, 16, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, TOKENS)

    def forward(self, tokens, hidden):
        outputs, hidden = self.lstm(self.embedding(tokens), hidden)
        return self.head(outputs).transpose(1, 2), hidden


def chunks(count):
    """Batches of four texts, each of which goes on where it stopped in the batch before."""
    texts = (torch.randint(TOKENS, (4, 1)) + torch.arange(count * LENGTH + 1)) % TOKENS
    starts = range(0, count * LENGTH, LENGTH)
    return [(texts[:, at : at + LENGTH], texts[:, at + 1 : at + LENGTH + 1], at == 0) for at in starts]


class Carry:
    def __init__(self):
        self.hidden = None

    def __call__(self, model, batch):
        tokens, targets, is_first = batch
        logits, hidden = model(tokens, None if is_first else self.hidden)
        self.hidden = tuple(each.detach() for each in hidden)
        return F.cross_entropy(logits, targets)

    def state_dict(self):
        return {"hidden": self.hidden}

    def load_state_dict(self, state):
        self.hidden = state["hidden"]


def parts():
    treadle.seed(0)
    model = LanguageModel()
    return model, torch.optim.Adam(model.parameters(), lr=0.02), chunks(6), chunks(2)


def job(*callbacks, loader):
    """It validates in mid-epoch, which must leave the training state alone."""
    model, optimizer, train, valid = parts()
    trainer = treadle.Trainer(model, optimizer, step=Carry(), eval_step=Carry(), callbacks=callbacks, **QUIET)
    return treadle.Job(trainer, loader(train), loader(valid), epochs=EPOCHS, validate_every=3, best=None)


loaders = pytest.mark.parametrize("loader", [list, partial(treadle.Loader, batch_size=None)], ids=["list", "Loader"])


@loaders
def test_an_lstm_that_carries_its_state_equals_a_plain_loop(loader):
    model, optimizer, train, valid = parts()
    for epoch in range(EPOCHS):
        hidden = None
        for tokens, targets, _ in epoch_of(train, epoch):
            logits, hidden = model(tokens, hidden)
            plain_step(optimizer, F.cross_entropy(logits, targets))
            hidden = tuple(each.detach() for each in hidden)
    whole_texts, their_targets = (torch.cat([batch[field] for batch in valid], 1) for field in (0, 1))
    loss = F.cross_entropy(model.eval()(whole_texts, None)[0], their_targets)

    ours = job(loader=loader)
    history = ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(model))
    assert_close(history["valid_loss"][-1], loss.item())


@promises
@loaders
def test_an_lstm_that_carries_its_state(loader, promise):
    promise(partial(job, loader=loader))
