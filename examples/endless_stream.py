"""Learn to predict text from files that are read round and round, for a number of steps and not of epochs.

    treadle train examples/endless_stream.py [--folder DIR]

The default folder is that of Debian's and Ubuntu's `fortunes`. Its last file is kept for validation.
"""

import itertools
from pathlib import Path

import torch
from torch import nn

import treadle
from treadle.data import Stream

FORTUNES = Path("/usr/share/games/fortunes")
CONTEXT = 8  # bytes from which the next is predicted


def build(folder: Path = FORTUNES, lr: float = 5e-3, batch_size: int = 256, steps: int = 3000) -> treadle.Job:
    """Train a small network on the bytes of every file in a folder that has no suffix, or ends in .txt."""
    *files, held_out = sorted(path for path in folder.iterdir() if path.is_file() and path.suffix in ("", ".txt"))
    stream = Stream(files, pieces, shuffle=True, buffer=4096, endless=True, transform=example)
    train = treadle.Loader(stream, batch_size, num_workers="auto")
    valid = treadle.Loader(list(map(example, itertools.islice(pieces(held_out), 4096))), 1024)

    model = nn.Sequential(
        nn.Embedding(256, 32), nn.Flatten(), nn.Linear(32 * CONTEXT, 512), nn.GELU(), nn.Linear(512, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = treadle.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(),
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps),
        metrics={"perplexity": treadle.metrics.Perplexity()},
    )
    return treadle.Job(trainer, train, valid, steps=steps, validate_every=500)


def pieces(path):
    with path.open("rb") as file:
        while len(piece := file.read(CONTEXT + 1)) > CONTEXT:
            yield piece


def example(piece):
    return torch.tensor(list(piece[:-1])), piece[-1]
