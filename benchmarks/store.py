"""How long a save to a slow store holds up training, against a local one: python -m benchmarks.store

The store is an S3 server on loopback, in another process, behind a link that takes seconds for one checkpoint. So saves
come faster than they can be sent. The stall is the time from the end of a step that saves to the start of the next.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import treadle
from tests.s3 import BUCKET, Proxy, environment, s3_server

EVERY, SAVES, PAIRS = 20, 6, 3
BYTES_PER_SECOND = 25e6


class Watch:
    def __init__(self):
        self.ends, self.stalls = [], []

    def before_forward(self, *_):
        if self.ends and len(self.ends) % EVERY == 0:
            self.stalls.append(time.perf_counter() - self.ends[-1])

    def on_step(self, trainer, record):
        self.ends.append(time.perf_counter())


def timed(run_dir):
    """Returns the stalls after the first, which makes the buffers, and the time of all steps and stalls together."""
    model, watch = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), Watch()
    model.register_forward_pre_hook(watch.before_forward)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    trainer = treadle.Trainer(model, optimizer, nn.MSELoss(), callbacks=[watch], device="cpu", progress=False)
    batches = [(torch.randn(16, 1024), torch.randn(16, 1024))] * (EVERY * SAVES + 1)
    trainer.fit(batches, epochs=1, run_dir=run_dir, save_every=EVERY)
    return watch.stalls[1:], watch.ends[-1] - watch.ends[EVERY]


def serve(pipe):
    os.nice(10)  # a real store takes none of this machine's time
    with s3_server() as server, Proxy(server) as proxy:
        proxy.bytes_per_second = BYTES_PER_SECOND
        pipe.send(proxy.port)
        pipe.recv()


def main(folder):
    pairs = [(timed(folder / f"run-{k}"), timed(f"s3://{BUCKET}/run-{k}")) for k in range(PAIRS)]
    local, stored = (statistics.median(stall for pair in pairs for stall in pair[k][0]) for k in (0, 1))
    ratios = [statistics.median(there[0]) / statistics.median(here[0]) for here, there in pairs]
    size = next((folder / "run-0/checkpoints").iterdir()).stat().st_size
    print(f"{size / 1e6:.0f} MB, to a store that takes {BYTES_PER_SECOND / 1e6:.0f} MB a second")
    print(f"  A stall of {1000 * stored:.1f} ms, and {1000 * local:.1f} ms with a local run_dir")
    print(f"  {stored / local:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), aim 1.2x at most")
    slowdown = statistics.median(there[1] / here[1] for here, there in pairs)
    print(f"  Training takes {slowdown:.2f}x as long, beside the uploads and a server on the same cores")


if __name__ == "__main__":
    torch.set_num_threads(1)
    ours, theirs = multiprocessing.Pipe()
    store = multiprocessing.Process(target=serve, args=[theirs], daemon=True)
    store.start()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(environment(ours.recv(), Path(scratch, "cache")))
        main(Path(scratch))
    ours.send("stop")
    store.join()
