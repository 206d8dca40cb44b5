"""What an EMA adds to a step, against timm's ModelEmaV3: python -m benchmarks.ema

It needs timm, which .venv-libraries has. Both average the parameters and buffers of the same model, on one thread. They
take turns, update by update, and a ratio is the median of the rounds' ratios.
"""

import statistics
import time

import timm
import torch
from timm.utils import ModelEmaV3
from torch import nn

import treadle
from treadle.training.step.ema import WeightAverage

DECAY, ROUNDS, ROUND_SECONDS = 0.999, 9, 0.5
MODELS = {
    "An MLP with BatchNorm": lambda: nn.Sequential(
        nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)
    ),
    "MobileNetV3-Small": lambda: timm.create_model("mobilenetv3_small_100"),
    "ResNet-50": lambda: timm.create_model("resnet50"),
    "ViT-S/16": lambda: timm.create_model("vit_small_patch16_224"),
}


def seconds_of(update):
    began = time.perf_counter()
    update()
    return time.perf_counter() - began


def one_round(ours, theirs):
    """The median time of each one's update. Each always follows the other, so that the cache favours neither."""
    times = {ours: [], theirs: []}
    ends = time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < ends:
        for update in (ours, theirs):
            times[update].append(seconds_of(update))
    return statistics.median(times[ours]), statistics.median(times[theirs])


def compare(name, model):
    theirs = ModelEmaV3(model, decay=DECAY)
    ours = WeightAverage(model, treadle.EMA(DECAY))  # all that the Trainer's `ema` adds to a step is its update()
    ours.start()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)

    rounds = [one_round(ours.update, lambda: theirs.update(model)) for _ in range(ROUNDS)]
    with ours.applied():
        torch.testing.assert_close(model.state_dict(), theirs.module.state_dict())

    ratios = [our_time / their_time for our_time, their_time in rounds]
    our_ms, their_ms = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    print(
        f"{name:24}{our_ms:8.3f} ms, and {their_ms:8.3f} ms in timm: "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), aim 1x at most"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in MODELS.items():
        compare(name, build())
