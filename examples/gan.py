"""A generative adversarial network that writes digits: two optimizers, as two phases of each step.

    treadle train examples/gan.py

The digits come with scikit-learn (Alpaydin and Kaynak, from the UCI repository; CC BY 4.0).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import treadle
from treadle.data import split

NOISE = 16


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(*layer(NOISE, 128), *layer(128, 128), nn.Linear(128, 64), nn.Tanh())
        self.critic = nn.Sequential(*layer(64, 128), *layer(128, 128), nn.Linear(128, 1))

    def forward(self, like):
        """As many new images as there are in `like`."""
        return self.generator(torch.randn(len(like), NOISE, device=like.device))


def layer(inputs, outputs):
    return nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)


def build(lr: float = 1e-3, batch_size: int = 64, epochs: int = 100) -> treadle.Job:
    """In each phase only its own optimizer's weights get gradients, so nothing needs detaching."""
    train_set, valid_set = split(torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1, 0.2)
    model = GAN()
    phases = [
        treadle.Phase("critic", critic_step, torch.optim.Adam(model.critic.parameters(), lr, (0.5, 0.999))),
        treadle.Phase("generator", generator_step, torch.optim.Adam(model.generator.parameters(), lr, (0.5, 0.999))),
    ]
    trainer = treadle.Trainer(model, phases, eval_step=eval_step, ema=0.98)
    train, valid = treadle.Loader(train_set, batch_size, shuffle=True), treadle.Loader(valid_set, 512)
    return treadle.Job(trainer, train, valid, epochs=epochs, validate_every=200)


def critic_step(model, real):
    return F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(model(real))).mean()


def generator_step(model, real):
    return F.softplus(-model.critic(model(real))).mean()


def eval_step(model, real):
    """The adversaries' losses say little of quality. The energy distance is near 0 if both sets look alike."""
    fake = model(real)
    return 2 * torch.cdist(real, fake).mean() - F.pdist(real).mean() - F.pdist(fake).mean()
