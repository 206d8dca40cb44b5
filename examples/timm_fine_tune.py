"""Fine-tune a pretrained timm model on a folder of images, with mixup, layer decay, a cosine schedule and an EMA.

    treadle train examples/timm_fine_tune.py [--images photos/] [--name convnext_tiny --size 224]

It needs `timm`, and downloads the model (Ross Wightman; Apache 2.0) once. The folder has a subfolder for each class.
Without `--images`, it uses some of Fashion-MNIST, from where `fashion_mnist.py` finds it.
"""

import math
from pathlib import Path

import timm
from timm.data import Mixup, resolve_model_data_config
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import nn

import treadle
from treadle.data import ImageFolder, Normalize, RandomFlip, split


def build(
    images: Path | None = None,
    name: str = "resnet18.a1_in1k",
    size: int = 64,
    batch_size: int = 32,
    lr: float = 3e-3,
    layer_decay: float = 0.9,
    epochs: int = 4,
) -> treadle.Job:
    """Fine-tune an image classifier.

    Args:
        images: A folder with a subfolder for each class.
        name: A pretrained model that timm knows.
        size: The side that images are resized to. Most models were trained at 224, and a ViT needs its own.
        batch_size: An even number, since mixup pairs the images.
        lr: The head's peak learning rate.
        layer_decay: Each layer's learning rate, as a share of the next one's.
    """
    dataset = ImageFolder(images or sample_images(), size=size, crop=True)
    train_set, valid_set = split(dataset, 0.2, stratify=True)
    classes = len(dataset.classes)
    model = timm.create_model(name, pretrained=True, num_classes=classes, drop_path_rate=0.05)

    config = resolve_model_data_config(model)
    normalize = Normalize(config["mean"], config["std"])
    augment = nn.Sequential(RandomFlip(), normalize)
    train = treadle.Loader(
        train_set, batch_size, shuffle=True, drop_last=True, num_workers="auto", batch_transform=augment
    )
    valid = treadle.Loader(valid_set, batch_size, num_workers="auto", batch_transform=normalize)

    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, prob=0.5, label_smoothing=0.1, num_classes=classes)
    soft_cross_entropy = SoftTargetCrossEntropy()

    def step(model, batch):
        inputs, targets = mixup(*batch)
        return soft_cross_entropy(model(inputs), targets)

    steps = epochs * math.ceil(len(train) / treadle.ranks())
    optimizer = create_optimizer_v2(model, "adamw", lr=lr, weight_decay=0.05, layer_decay=layer_decay)
    scheduler = CosineLRScheduler(optimizer, steps, warmup_t=steps // 10, warmup_lr_init=lr / 100, t_in_epochs=False)
    trainer = treadle.Trainer(
        model,
        optimizer,
        step=step,
        eval_step=eval_step,
        scheduler=treadle.per_step(scheduler),
        ema=treadle.EMA(0.999, warmup=True),
        metrics={"accuracy": treadle.metrics.Accuracy()},
    )
    return treadle.Job(trainer, train, valid, epochs=epochs, best=treadle.Best("valid_accuracy", "max"))


def eval_step(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    return treadle.Output(nn.functional.cross_entropy(logits, labels), preds=logits, targets=labels)


def sample_images():
    """Only this function needs the other examples. Delete it in your copy."""
    from image_folder import DEBIAN_FOLDER, write_pngs

    folder = Path("runs", "fashion-2000")
    write_pngs(DEBIAN_FOLDER, folder, 2000)
    return folder
