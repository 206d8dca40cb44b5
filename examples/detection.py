"""Find the handwritten digits scattered over a page. Each page has its own number of boxes.

    treadle train examples/detection.py

The digits come with scikit-learn (Alpaydin and Kaynak, from the UCI repository; CC BY 4.0).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import treadle
from treadle.data import Ragged, split

SIDE, DIGIT, CELL, NOTHING = 32, 8, 4, 10  # pixels of a page, a digit and a cell of the grid; and the class of paper


def build(pages: int = 2000, lr: float = 4e-3, batch_size: int = 32, epochs: int = 8) -> treadle.Job:
    """Train a one-stage detector, which gives each cell of a grid a class and an offset."""
    digits = load_digits()
    train_digits, valid_digits = split(list(zip(digits.images / 16, digits.target, strict=True)), 0.2)
    train_set, valid_set = [page(train_digits) for _ in range(pages)], [page(valid_digits) for _ in range(pages // 5)]

    model = nn.Sequential(
        *block(1, 16, 1), *block(16, 32, 2), *block(32, 64, 2), *block(64, 64, 1), nn.Conv2d(64, 13, 1)
    )
    trainer = treadle.Trainer(model, torch.optim.AdamW(model.parameters(), lr=lr), step=step)
    ragged = Ragged("boxes", "labels")  # these stay lists, and images are stacked
    train = treadle.Loader(train_set, batch_size, shuffle=True, collate_fn=ragged)
    return treadle.Job(trainer, train, treadle.Loader(valid_set, 128, collate_fn=ragged), epochs=epochs)


def block(inputs, outputs, stride):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


def page(digits):
    """One to four digits, each somewhere in its own quarter."""
    image, boxes, labels = torch.zeros(1, SIDE, SIDE), [], []
    for quarter in torch.randperm(4)[: torch.randint(1, 5, ())].tolist():
        left, top = (SIDE // 2 * k + int(torch.randint(SIDE // 2 - DIGIT + 1, ())) for k in divmod(quarter, 2))
        pixels, label = digits[int(torch.randint(len(digits), ()))]
        image[0, top : top + DIGIT, left : left + DIGIT] = torch.from_numpy(pixels)
        boxes.append([left, top, left + DIGIT, top + DIGIT])
        labels.append(label)
    return {"image": image, "boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}


def step(model, batch):
    """The loss is a mean over boxes, so a crowded page weighs more than a bare one."""
    scores, offsets = model(batch["image"]).split([NOTHING + 1, 2], dim=1)
    boxes, labels = torch.cat(batch["boxes"]), torch.cat(batch["labels"])
    pages = torch.cat([torch.full_like(own, number) for number, own in enumerate(batch["labels"])])
    centres = (boxes[:, :2] + boxes[:, 2:]) / (2 * CELL)
    columns, rows = centres.long().unbind(1)

    classes = torch.full_like(scores[:, 0], NOTHING, dtype=torch.int64).index_put((pages, rows, columns), labels)
    placing = F.l1_loss(offsets[pages, :, rows, columns], centres.frac())
    loss = F.cross_entropy(scores, classes, reduction="sum") / len(boxes) + placing
    found = (scores.argmax(1)[pages, rows, columns] == labels).float().mean()
    return treadle.Output(loss, count=len(boxes), logs={"recall": found, "pixels_off": CELL * placing})
