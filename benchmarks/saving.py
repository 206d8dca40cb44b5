"""How long a checkpoint of 300 MB holds up training, against torch.save: python -m benchmarks.saving

The stall is the time from the end of one step to the start of the next. Saves are far enough apart for each to finish.
"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import treadle

EVERY, SAVES = 40, 8


class Watch:
    """In turn with Treadle's saves, saves the same state with torch."""

    def __init__(self, folder):
        self.folder, self.ended, self.step = folder, 0.0, 0
        self.gaps, self.steps, self.plain, self.memory = [], [], [], []

    def before_forward(self, *_):
        self.began = time.perf_counter()
        if self.step and self.step % EVERY == 0:
            self.gaps.append(self.began - self.ended)

    def on_step(self, trainer, record):
        self.step = record["step"]
        self.steps.append(time.perf_counter() - self.began)
        self.memory.append(psutil.Process().memory_info().rss)
        if self.step > EVERY and self.step % EVERY == EVERY - 5:
            began = time.perf_counter()
            torch.save([trainer.model.state_dict(), trainer.optimizer.state_dict()], self.folder / "plain.pt")
            self.plain.append(time.perf_counter() - began)
            (self.folder / "plain.pt").unlink()
        self.ended = time.perf_counter()


def main(folder):
    model, watch = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))), Watch(folder)
    model.register_forward_pre_hook(watch.before_forward)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    trainer = treadle.Trainer(model, optimizer, nn.MSELoss(), callbacks=[watch], progress=False)
    batches = [(torch.randn(16, 1024), torch.randn(16, 1024))] * (EVERY * SAVES + EVERY - 1)
    trainer.fit(batches, epochs=1, run_dir=folder / "run", save_every=EVERY)

    size = next((folder / "run/checkpoints").iterdir()).stat().st_size
    ratios = [ours / theirs for ours, theirs in zip(watch.gaps, watch.plain, strict=True)]
    ours, theirs = (1000 * statistics.median(each) for each in (watch.gaps[1:], watch.plain))
    print(f"{size / 1e6:.0f} MB: a stall of {ours:.0f} ms, and {theirs:.0f} ms in torch.save without fsync")
    print(f"  {statistics.median(ratios[1:]):.2f}x ({min(ratios[1:]):.2f} to {max(ratios[1:]):.2f}), aim 0.2x at most")
    print(f"  The first save, which makes the buffers: {1000 * watch.gaps[0]:.0f} ms")
    print(f"  Memory grows by {(max(watch.memory) - max(watch.memory[:EVERY])) / size:.2f} copies of the state")
    during, after = (
        [s for k, s in enumerate(watch.steps) if k >= EVERY and k % EVERY in ks] for ks in (range(5), range(25, 30))
    )
    print(f"  Steps beside a write take {statistics.median(during) / statistics.median(after):.2f}x as long")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
