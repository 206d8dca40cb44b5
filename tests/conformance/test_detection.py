"""torchvision's detectors, which take lists, sample at random, and return losses only in training mode."""

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign, box_iou

import treadle
from tests.conformance.harness import QUIET, epoch_of, plain_step, promises, shuffled, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS = 2


def scene():
    """An image of its own size with one or two squares, whose colour is their class."""
    image = 0.1 * torch.rand(3, 32, int(torch.randint(26, 33, ())))
    count = int(torch.randint(1, 3, ()))
    corners = torch.randint(14, (count, 2))
    labels = torch.randint(1, 3, (count,))
    for (left, top), label in zip(corners.tolist(), labels, strict=True):
        image[label, top : top + 12, left : left + 12] = 1
    return image, {"boxes": torch.cat([corners, corners + 12], 1).float(), "labels": labels}


def as_tuples(examples):
    return tuple(zip(*examples, strict=True))


def faster_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator([[12]], [[1.0]]),
        rpn_batch_size_per_image=16,
        rpn_post_nms_top_n_train=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=TwoMLPHead(8 * 2 * 2, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        box_batch_size_per_image=8,
    )


class Parts:
    def __init__(self, collate_fn):
        treadle.seed(0)
        self.model = faster_rcnn()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.train = shuffled([scene() for _ in range(8)], 3, collate_fn=collate_fn)
        self.valid = treadle.Loader([scene() for _ in range(4)], 3, collate_fn=collate_fn)


def step(model, batch):
    images, targets = batch
    losses = model(images, targets)
    return treadle.Output(sum(losses.values()), logs=losses)


def eval_step(model, batch):
    images, targets = batch
    return treadle.Output(None, preds=model(images), targets=targets)


class Overlap:
    """The mean, over the true boxes, of the best overlap with a detection."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.overlaps = []

    def update(self, detections, targets):
        for found, true in zip(detections, targets, strict=True):
            self.overlaps += [max(row, default=0) for row in box_iou(true["boxes"], found["boxes"]).tolist()]

    def compute(self):
        return sum(self.overlaps) / len(self.overlaps)


def job(*callbacks, collate_fn=as_tuples):
    parts = Parts(collate_fn)
    options = {"step": step, "eval_step": eval_step, "metrics": {"overlap": Overlap()}, "callbacks": callbacks}
    trainer = treadle.Trainer(parts.model, parts.optimizer, **options | QUIET)
    best = treadle.Best("valid_overlap", "max", restore=False)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=best)


@pytest.mark.parametrize("collate_fn", [as_tuples, treadle.data.Ragged(0, 1)], ids=["tuples", "ragged"])
def test_faster_rcnn_equals_a_plain_loop(collate_fn):
    parts = Parts(as_tuples)
    losses, overlaps = [], []
    for epoch in range(EPOCHS):
        parts.model.train()
        total = 0.0
        for images, targets in epoch_of(parts.train, epoch):
            loss = sum(parts.model(images, targets).values())
            plain_step(parts.optimizer, loss)
            total += loss.item() * len(images)
        losses.append(total / len(parts.train.dataset))
        overlap = Overlap()
        for images, targets in parts.valid:
            overlap.update(parts.model.eval()(images), targets)
        overlaps.append(overlap.compute())

    ours = job(collate_fn=collate_fn)
    history = ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))
    assert_close(history["train_loss"], losses)
    assert_close(history["valid_overlap"], overlaps)
    assert min(overlaps) > 0


@promises
def test_faster_rcnn(promise):
    promise(job)
