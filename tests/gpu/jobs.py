"""Small jobs for the tests on a GPU. Every operator in them has a deterministic CUDA kernel."""

import torch
from torch import nn

import treadle
from tests.helpers import trainer_for
from treadle.data import Arrays

CLASSES, WIDTH, TOKENS, LENGTH = 4, 32, 50, 8


def mlp(dropout=0.2):
    layers = nn.Linear(16, WIDTH), nn.ReLU(), nn.Dropout(dropout), nn.Linear(WIDTH, CLASSES)
    return nn.Sequential(*layers), lambda size: torch.randn(size, 16)


def cnn(dropout=0.2):
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(8 * 4 * 4, CLASSES))
    return model, lambda size: torch.randn(size, 3, 8, 8)


class OnTokens(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(TOKENS, WIDTH), body, nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        states = self.body(self.embedding(tokens))
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))


def random_tokens(size):
    return torch.randint(TOKENS, (size, LENGTH))


def transformer(dropout=0.2):
    layers = (nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout, batch_first=True) for _ in range(2))
    return OnTokens(nn.Sequential(*layers)), random_tokens


def lstm(dropout=0.2):
    return OnTokens(nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout)), random_tokens


def job(make, device, *, dropout=0.2, fused=False, wrap=lambda model: model, epochs=3, **options):
    """Six steps an epoch, the last on a short batch, with a schedule, clipping and an EMA."""
    treadle.seed(0, deterministic=True)
    model, inputs = make(dropout)
    train, valid = (Arrays(inputs(size), torch.randint(CLASSES, (size,))) for size in (88, 24))
    model = wrap(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=fused or None)
    decay = treadle.per_step(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95))
    options = {"scheduler": decay, "clip_norm": 1, "ema": 0.5, "device": device} | options
    trainer = trainer_for(model, None if "step" in options else nn.CrossEntropyLoss(), optimizer=optimizer, **options)
    return treadle.Job(trainer, treadle.Loader(train, 16, True), treadle.Loader(valid, 16), epochs=epochs, log_every=2)


def recipe(cuda_graphs: bool = False):
    return job(cnn, "cuda" if torch.cuda.is_available() else "cpu", precision="bf16", cuda_graphs=cuda_graphs)
