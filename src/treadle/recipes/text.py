"""A small language model that predicts each line of a file byte by byte. Train it with `treadle train <this file>`."""

import functools
import random
from pathlib import Path
from typing import Any

import torch
from torch import nn

import treadle
from treadle.data import Lines, Pad, split


def build(
    data: Path = Path("text.txt"),
    length: int = 256,
    width: int = 128,
    lr: float = 3e-3,
    batch_size: int = 32,
    epochs: int = 5,
) -> treadle.Job:
    """Each argument here is a flag, such as --width 256, and is recorded with the run."""
    lines = Lines(data, encode)
    train_set, valid_set = split(lines, 0.1)

    model = Model(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    metrics = {"perplexity": treadle.metrics.Perplexity()}
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics=metrics, clip_norm=1.0)
    collate = functools.partial(batch_of, length=length)
    train = treadle.Loader(train_set, batch_size, shuffle=True, collate_fn=functools.partial(collate, anywhere=True))
    valid = treadle.Loader(valid_set, batch_size, collate_fn=collate)
    return treadle.Job(trainer, train, valid, epochs=epochs)


def encode(line: Any) -> bytes:
    return f"\n{line}\n".encode(errors="replace")


def batch_of(lines: list[bytes], length: int, anywhere: bool = False) -> Any:
    """Collate inputs and next-byte targets. A long line is cut to `length`, from a random start if `anywhere`."""
    starts = [random.randrange(max(len(line) - length, 1)) if anywhere else 0 for line in lines]
    windows = [list(line[start : start + length + 1]) for line, start in zip(lines, starts, strict=True)]
    pad = Pad({0: 0, 1: -100}, mask=None)  # the loss ignores targets of -100
    return pad([(window[:-1], window[1:]) for window in windows])


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.recurrent(self.embedding(tokens))[0])
        return logits.transpose(1, 2)  # CrossEntropyLoss takes (batch, classes, time)
