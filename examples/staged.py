"""Fine-tune a pretrained ResNet-18 on Fashion-MNIST in stages: first a new head, then the backbone too, more gently.

    treadle train examples/staged.py

It needs `transformers`, and downloads the backbone (Microsoft; Apache 2.0) once. The images come from where
`fashion_mnist.py` finds them. Both stages are one run, which can be interrupted in either.
"""

from pathlib import Path

import torch
from fashion_mnist import DEBIAN_FOLDER, load
from torch import nn
from transformers import AutoModel

import treadle
from treadle.data import Normalize, split


class Classifier(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.backbone = AutoModel.from_pretrained(name).requires_grad_(False)  # in eval mode, in which it stays
        self.head = nn.Linear(self.backbone.config.hidden_sizes[-1], 10)

    def forward(self, images):
        colour = self.normalize(images.unsqueeze(1).expand(-1, 3, -1, -1))
        return self.head(self.backbone(nn.functional.interpolate(colour, scale_factor=2)).pooler_output.flatten(1))


class Thaw:
    """A checkpoint holds what is frozen and the optimizer's groups, so this needs no state of its own."""

    def __init__(self, step, lr):
        self.step, self.lr = step, lr

    def on_step(self, trainer, record):
        if record["step"] == self.step:
            backbone = trainer.model.backbone.requires_grad_(True)
            trainer.optimizer.add_param_group({"params": backbone.parameters(), "lr": self.lr})


def build(
    data: Path = DEBIAN_FOLDER,
    name: str = "microsoft/resnet-18",
    limit: int = 4000,
    frozen_steps: int = 100,
    lr: float = 2e-3,
    epochs: int = 3,
) -> treadle.Job:
    """Train the head alone for `frozen_steps`, and then everything.

    Args:
        name: A ResNet on Hugging Face's hub, or a folder.
        limit: How many images to use.
        lr: The head's learning rate. The backbone gets a fiftieth of it.
    """
    train_set, valid_set = split(load(data, "train", limit), 0.2, stratify=True)
    model = Classifier(name)
    trainer = treadle.Trainer(
        model,
        torch.optim.AdamW(model.head.parameters(), lr=lr, fused=True),
        nn.CrossEntropyLoss(),
        metrics={"accuracy": treadle.metrics.Accuracy()},
        callbacks=[Thaw(frozen_steps, lr / 50)],
    )
    train, valid = treadle.Loader(train_set, 32, shuffle=True), treadle.Loader(valid_set, 128)
    return treadle.Job(trainer, train, valid, epochs=epochs)
