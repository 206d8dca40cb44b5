"""Pretrain a small GPT on a mix of prose and code, as a run that lasts: with milestones, a time limit, and a fork.

    treadle train examples/pretrain.py --run-dir runs/base
    treadle train examples/pretrain.py --run-dir runs/decayed --from runs/base --from-step 1000 --restart-schedule \
        --decay 200 --steps 1200 --code-share 0.5

The first holds the learning rate, so it can go on for as long as you like. The second decays it from a milestone.
The prose is from Debian's and Ubuntu's `fortunes`, and the code is a part of Python's standard library.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR

import treadle
from treadle.data import Mix


def build(
    prose: Path = Path("/usr/share/games/fortunes/cookie"),
    code: Path = Path(argparse.__file__),
    code_share: float = 0.3,
    context: int = 64,
    width: int = 128,
    layers: int = 2,
    batch_size: int = 16,
    lr: float = 3e-3,
    warmup: int = 50,
    decay: int = 0,
    steps: int = 1500,
    validate_every: int = 250,
) -> treadle.Job:
    """Train a language model on the bytes of two texts.

    Args:
        code_share: Of the training examples.
        context: The bytes in an example.
        warmup: The steps in which the learning rate rises.
        decay: In place of that, the steps in which it falls to zero. For a fork, with --restart-schedule.
    """
    train_sets, valid = {}, {}
    for name, path in {"prose": prose, "code": code}.items():
        rows = rows_of(path, context + 1)
        held_out = max(len(rows) // 20, 1)
        train_sets[name], valid[name] = rows[:-held_out], treadle.Loader(rows[-held_out:], batch_size)
    # One long epoch, whose size does not depend on `steps`, so that the run can be extended.
    mix = Mix(train_sets, weights={"prose": 1 - code_share, "code": code_share}, size=10**9)

    model = GPT(context, width, layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95), fused=True)
    schedule = LinearLR(optimizer, 1, 0, decay) if decay else LinearLR(optimizer, 1 / warmup, 1, warmup)
    trainer = treadle.Trainer(model, optimizer, step=step, scheduler=treadle.per_step(schedule), clip_norm=1.0)
    return treadle.Job(
        trainer,
        treadle.Loader(mix, batch_size, shuffle=True),
        valid,
        steps=steps,
        validate_every=validate_every,
        validate_batches=8,
        keep_every=500,
        time_limit="1h",
    )


def rows_of(path, length):
    """A file's bytes, cut into rows."""
    data = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    return data[: len(data) // length * length].view(-1, length).long()


def step(model, rows):
    inputs, targets = rows[:, :-1], rows[:, 1:]
    scores = model(inputs)
    loss = nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())
    return treadle.Output(loss, preds=scores, targets=targets, count=targets.numel())


class GPT(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Embedding(context, width)
        options = {"dropout": 0.1, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.tokens(tokens) + self.places.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)
