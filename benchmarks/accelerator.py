"""How well a GPU is fed: python -m benchmarks.accelerator [--device cpu --steps 4]

A small CNN on 224-pixel images and a small transformer, in bf16 where there is a GPU. Treadle and a hand-written loop
with a tuned DataLoader are each set against the same steps on batches that are already on the device.
"""

import argparse
import functools
import itertools
import random
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from benchmarks.loaders import verdict
from treadle.data import Normalize
from treadle.data.workers.machine import usable_cores
from treadle.diagnose.timing import synchronize
from treadle.runs.usage import Usage

LOSS, WARM_UP = nn.CrossEntropyLoss(), 0.25  # of the steps, which are not timed


class Repeated(torch.utils.data.Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.inputs[index % len(self.inputs)], self.targets[index % len(self.inputs)]


def cnn():
    widths = [3, 32, 64, 128, 256, 512]
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    model = nn.Sequential(Normalize(0.5, 0.25), *itertools.chain(*blocks), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.randint(256, (2048, 3, 224, 224), dtype=torch.uint8)
    return model.append(nn.Linear(512, 100)), Repeated(images, torch.randint(100, (2048,))), 128


def transformer():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(8192, 384), nn.TransformerEncoder(layer, 6), nn.Flatten(), nn.Linear(256 * 384, 2)
    )
    return model, Repeated(torch.randint(8192, (8192, 256)), torch.randint(2, (8192,))), 64


def by_hand(model, optimizer, batches, device, steps, on_step):
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        inputs, targets = (part.to(device, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = LOSS(model(inputs), targets)
        loss.backward()
        optimizer.step()
        on_step(None, {"step": step})


def on_the_device(model, optimizer, dataset, size, device, steps, watch):
    ready = [[part.to(device) for part in batch] for batch in itertools.islice(DataLoader(dataset, size), 4)]
    by_hand(model, optimizer, itertools.cycle(ready), device, steps, watch.on_step)


def with_dataloader(model, optimizer, dataset, size, device, steps, watch):
    loader = DataLoader(dataset, size, True, num_workers=workers(), pin_memory=device.type == "cuda", prefetch_factor=4)
    by_hand(model, optimizer, loader, device, steps, watch.on_step)


def with_treadle(model, optimizer, dataset, size, device, steps, watch):
    precision = "fp32" if device.type == "cpu" else "bf16"
    trainer = treadle.Trainer(model, optimizer, LOSS, precision=precision, callbacks=[watch], progress=False)
    trainer.fit(treadle.Loader(dataset, size, True, num_workers=workers()), steps=steps)


def workers():
    return int(min(max(usable_cores() - 2, 1), 8))


class Watch:
    def __init__(self, device, steps):
        self.device, self.ends, self.times = device, (int(WARM_UP * steps), steps), []
        self.usage, self.busy = Usage(device), []

    def on_step(self, _, record):
        if record["step"] in self.ends:
            synchronize(self.device)
            self.times.append(time.perf_counter())
        elif self.times and record["step"] % 50 == 25:
            self.busy.append(self.usage.accelerator_busy())


def measure(contender, model, dataset, size, device, steps):
    optimizer, watch = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), Watch(device, steps)
    contender(model, optimizer, dataset, size, device, steps, watch)
    rate = size * (steps - watch.ends[0]) / (watch.times[1] - watch.times[0])
    return rate, statistics.fmean(watch.busy) if watch.busy and None not in watch.busy else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--device", type=torch.device, default=torch.accelerator.current_accelerator(check_available=True)
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.device is None:
        return print("There is no accelerator here, so nothing is measured.")
    contenders = {"On the device": on_the_device, "DataLoader": with_dataloader, "Treadle": with_treadle}
    for make in (cnn, transformer):
        model, dataset, size = make()
        size = 2 if options.device.type == "cpu" else size
        run = functools.partial(
            measure,
            model=model.to(options.device),
            dataset=dataset,
            size=size,
            device=options.device,
            steps=options.steps,
        )
        rounds = [{k: run(contenders[k]) for k in random.sample(list(contenders), 3)} for _ in range(options.rounds)]
        for name in contenders:
            rates, busy = zip(*(each[name] for each in rounds), strict=True)
            line = f"{make.__name__}, {name}: {statistics.median(rates):,.0f}/s"
            line += "" if None in busy else f", {statistics.median(busy):.0%} busy"
            print(line, verdict([each[name][0] / each["On the device"][0] for each in rounds], 0.95), flush=True)


if __name__ == "__main__":
    main()
