"""Fine-tunes a pretrained network on a folder of images. Train it with `treadle train <this file>`."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

import treadle
from treadle.data import ImageFolder, Normalize, RandomCrop, RandomFlip, split


def build(
    data: Path = Path("images"),
    backbone: str = "resnet18.a1_in1k",
    size: int | None = None,  # by default, the size that the backbone was trained at
    lr: float = 3e-3,  # of the new head
    backbone_lr: float = 1e-3,  # for a transformer, try 5e-5
    batch_size: int = 16,
    epochs: int = 5,
) -> treadle.Job:
    """Each argument here is a flag, such as --size 128, and is recorded with the run."""
    net = download(backbone)
    model, images = prepare(net, size, data)
    train_set, valid_set = split(images, 0.2, stratify=True)

    groups = [{"params": model[-1].parameters(), "lr": lr}, {"params": net.parameters(), "lr": backbone_lr}]
    optimizer = torch.optim.AdamW(groups)
    scheduler = treadle.per_epoch(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7))
    metrics = {"accuracy": treadle.metrics.Accuracy()}
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), scheduler=scheduler, metrics=metrics)
    train = treadle.Loader(train_set, batch_size, shuffle=True, num_workers="auto")
    valid = treadle.Loader(valid_set, batch_size, num_workers="auto")
    return treadle.Job(trainer, train, valid, epochs=epochs)


def for_prediction(input: Path, run_dir: str, backbone: str, size: int | None, **settings: Any) -> tuple[Any, Any]:
    """For `treadle predict <this file> new/ --out predictions.csv`. It downloads nothing: the run has the weights."""
    model, images = prepare(timm.create_model(backbone, num_classes=0), size, input, like=run_dir)
    return model, treadle.Loader(images, settings["batch_size"], num_workers="auto")


def prepare(net: Any, size: int | None, folder: Path, **options: Any) -> tuple[nn.Sequential, ImageFolder]:
    """Read the images with the crop and the normalization that `net` was trained with, and give it a new head."""
    config = timm.data.resolve_model_data_config(net)
    size = size or config["input_size"][-1]
    images = ImageFolder(folder, size=round(size / config["crop_pct"]), crop=True, **options)
    head = nn.Sequential(nn.LayerNorm(net.head_hidden_size), nn.Linear(net.head_hidden_size, len(images.classes)))
    # In evaluation the crop is the centre. Remove the flip if mirroring changes the class, as with letters.
    return nn.Sequential(RandomCrop(size), RandomFlip(), Normalize(config["mean"], config["std"]), net, head), images


def download(backbone: str) -> Any:
    try:
        return timm.create_model(backbone, pretrained=True, num_classes=0)
    except Exception as error:  # the network, the hub and timm each have their own
        raise treadle.ConfigError(
            f"cannot fetch the weights of {backbone}: {error}\nCheck the name and the connection. Without a network, "
            "copy the model's folder from another machine, and name it as local-dir:FOLDER."
        ) from error
