"""What save_frozen=False and save_sharded=True save: python -m benchmarks.checkpoints

The LoRA run has DistilGPT2's shapes, with random weights, and needs `transformers` and `peft`. The sharded model has
400 MB of weights and Adam's state on two ranks. A rank's extra memory is its peak while it validates and saves, over
that of the same steps with neither.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import treadle


def lora(folder):
    import peft
    import transformers

    batches = [torch.randint(1000, (1, 16))] * 2
    for save_frozen in (True, False):
        treadle.seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        trainer = treadle.Trainer(model, torch.optim.AdamW(trained), step=language_loss, progress=False)
        run = folder / f"lora-{save_frozen}"
        trainer.fit(batches, batches, epochs=1, run_dir=run, save_frozen=save_frozen)
        size, best = (path.stat().st_size / 1e6 for path in (next(run.glob("checkpoints/*")), run / "best.pt"))
        print(
            f"LoRA with {sum(each.nbytes for each in trained) / 1e6:.1f} MB of trainable weights, {save_frozen=}: "
            f"{size:.1f} MB a checkpoint{'' if save_frozen else ', aim under 5'}; best.pt has {best:.1f} MB"
        )


def language_loss(model, tokens):
    logits = model(tokens).logits
    return treadle.Output(nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]), count=tokens.numel() - 1)


def peak_memory(function):
    """The most that this process had resident during the call, in bytes."""
    process, peak = psutil.Process(), 0
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.is_set():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)

    (thread := threading.Thread(target=watch)).start()
    try:
        function()
    finally:
        done.set()
        thread.join()
    return peak


def sharded(folder):
    from torch.distributed.fsdp import fully_shard

    treadle.join_ranks()
    treadle.seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    for part in (*model, model):
        fully_shard(part)
    trainer = treadle.Trainer(model, torch.optim.AdamW(model.parameters(), 1e-5), nn.MSELoss(), progress=False)
    share = 3 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    batches = [(torch.randn(2, 1024), torch.randn(2, 1024))] * 2

    def peak(valid=None, **options):
        return peak_memory(lambda: trainer.fit(batches, valid, epochs=2, **options))

    unsaved = peak()
    contenders = {
        "save_sharded=True": {"save_sharded": True},
        "save_sharded=True, with a best model": {"save_sharded": True, "valid": batches},
        "Gathered, with a best model": {"valid": batches},
    }
    for number, (name, options) in enumerate(contenders.items()):
        extras = [None] * treadle.ranks()
        dist.all_gather_object(extras, (peak(run_dir=folder / f"sharded-{number}", **options) - unsaved) / share)
        if treadle.rank() == 0:
            aim = ", aim 1.5x at most" if "save_sharded" in options else ""
            print(f"{name}: {' and '.join(f'{extra:.2f}x' for extra in extras)} a rank's {share / 1e6:.0f} MB{aim}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        sharded(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            lora(Path(scratch))
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            returns_memory = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or glibc keeps what is freed
            command = [*torchrun, "--nproc-per-node=2", "-m", "benchmarks.checkpoints", scratch]
            sys.exit(subprocess.call(command, env=returns_memory))
