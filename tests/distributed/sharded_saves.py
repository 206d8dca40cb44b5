"""What every rank runs to test `save_sharded=True`: python -m tests.distributed.sharded_saves NAME ...

All scenarios run in one folder, and each leaves there what it returned on each rank.
"""

import contextlib
import faulthandler
import itertools
import os
import resource
import shutil
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch
from torch import nn

import treadle
from tests.helpers import Augmented, Crash, Hooks, crash_at, outcome, stop_at, trainer_for
from treadle import Loader, rank, ranks
from treadle.distributed.sharding import gathered

SHARDED = {"save_sharded": True}
BOTH = {"save_sharded": True, "save_frozen": False}


class Model(nn.Module):
    """With tied, frozen and empty shards, uneven ones, and a buffer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 7).requires_grad_(False)
        self.first, self.second, self.gate, self.head = (nn.Linear(7, width) for width in (7, 7, 1, 2))
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.tensor(0.9))

    def forward(self, x):
        hidden = self.second(self.first(self.frozen(x)).tanh()) * self.scale
        return self.head(hidden * self.gate(hidden).sigmoid())


def model(seed=0, **sharding):
    treadle.seed(seed)
    built = Model()
    if ranks() > 1:
        from torch.distributed.fsdp import fully_shard

        fully_shard(built, **sharding)
    return built


def job(*callbacks, built=None, window=2, **fit):
    """Nine steps of `window` batches, on any number of ranks. The best model is that of step 3."""
    built = built or model()
    treadle.seed(0)
    age = Hooks(on_evaluate=lambda trainer, record: trainer.log({"age_loss": record["step"]}))
    options = {"ema": 0.5, "accumulate": window // ranks(), "callbacks": [age, *callbacks]}
    optimizer = torch.optim.AdamW(built.parameters(), lr=0.02, eps=1e-3, fused=True)
    trainer = trainer_for(built, nn.CrossEntropyLoss(), optimizer=optimizer, **options)
    fit = {"steps": 9, "validate_every": 3, "best": treadle.Best("age_loss")} | fit
    return treadle.Job(trainer, Loader(Augmented(32), 4, shuffle=True), Loader(Augmented(4), 2), **fit)


def fitted(made, **options):
    made.fit(**options)
    return gathered(outcome(made.trainer))


def attempt(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (treadle.TreadleError, Crash) as error:
        return f"{type(error).__name__}: {error}"
    return "returned"


@contextlib.contextmanager
def on_first_rank():
    torch.distributed.barrier()
    yield rank() == 0
    torch.distributed.barrier()


def resuming():
    results = {"whole": fitted(job(), run_dir="whole")}
    for name, options in {"sharded": SHARDED, "both": BOTH}.items():
        job(stop_at(5)).fit(run_dir=name, **options)
        with on_first_rank() as is_first:
            if is_first:
                shutil.copytree(name, f"{name}-at-5")
        results[name] = fitted(job(), run_dir=name, **options)
        results[f"{name}, loaded"] = gathered(treadle.load_weights(model(), name).state_dict())
    for step, options in [(4, {}), (5, SHARDED), (7, {"save_frozen": False}), (8, BOTH)]:
        job(stop_at(step)).fit(run_dir="switched", **options)
        with on_first_rank():
            results[f"best.pt at {step}"] = Path("switched/best.pt").exists()
    results["switched"] = fitted(job(), run_dir="switched")
    results["forked"] = fitted(job(), run_dir="forked", start_from=treadle.Fork("both-at-5", 3), **BOTH)
    results["other frozen weights"] = attempt(job(built=model(seed=1)).fit, run_dir="both")
    return results


def in_a_store():
    os.environ["TREADLE_CACHE"] = "cache"
    job(stop_at(5)).fit(run_dir="memory://runs/a", **BOTH)
    forked = fitted(job(), start_from=treadle.Fork("memory://runs/a"), **BOTH)
    return {"forked": forked, "resumed": fitted(job(), run_dir="memory://runs/a", **BOTH)}


def other_layouts():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard

    def by_columns():
        return model(shard_placement_fn=lambda parameter: Shard(1) if parameter.shape == (7, 4) else None)

    copies = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    job(stop_at(4), built=by_columns()).fit(run_dir="layouts", **SHARDED)
    job(stop_at(5), built=model(mesh=copies)).fit(run_dir="layouts", **SHARDED)
    return fitted(job(built=by_columns()), run_dir="layouts", **SHARDED)


def sharded_later():
    treadle.seed(0)
    job(stop_at(4), built=Model()).fit(run_dir="later", **SHARDED)
    job(stop_at(5)).fit(run_dir="later", **SHARDED)


def changed_on_one_rank():
    def change(trainer, record):
        if record["step"] == 4 and rank() == 1:
            trainer.model.frozen.bias.to_local().data.add_(1)

    job(Hooks(on_step=change), stop_at(7)).fit(run_dir="changed", **BOTH)
    return {"resumed": fitted(job(), run_dir="changed", **BOTH), "whole": fitted(job(Hooks(on_step=change)))}


def troubles():
    def fill_disk(trainer, record):
        if record["step"] == 5 and rank() == 1:
            wait_for_saves()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    results = {"full": attempt(job(Hooks(on_step=fill_disk)).fit, run_dir="full", **SHARDED)}
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with on_first_rank():
        results["saved"] = sorted(path.name for path in Path("full/checkpoints").glob("*.pt"))
    results["resumed"] = fitted(job(), run_dir="full", **SHARDED)
    results["crash"] = attempt(job(crash_at(4 if rank() else -1)).fit, run_dir="crash", **SHARDED)
    started = []
    separate = job(Hooks(on_start=lambda *_: started.append(True)))
    results["separate"] = attempt(separate.fit, run_dir=f"disk-of-{rank()}", **SHARDED), started
    return results


def wait_for_saves():
    for thread in threading.enumerate():
        if thread.name == "treadle-save":
            thread.join()


@contextlib.contextmanager
def before_each_write(folder, action):
    """Call `action(event, path)` just before this process writes, renames or deletes anything in `folder`."""
    is_on = threading.Lock()  # held while it is off, and during the action

    def hook(event, arguments):
        writes = event == "open" and "w" in (arguments[1] or "")
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        path = str(arguments[0]) if writes or changes else ""
        if (folder in path or path.endswith(".distcp")) and is_on.acquire(blocking=False):
            try:
                action(event, path)
            finally:
                is_on.release()

    sys.addaudithook(hook)
    yield
    is_on.acquire()


def moments():
    """Copy the checkpoints as a kill would leave them, at each moment of a second save of step 5."""
    numbers = itertools.count()

    def copy(event, path):
        if rank() == 0:
            shutil.copytree("twice/checkpoints", f"moments/{next(numbers):02d}/checkpoints")

    job(stop_at(5)).fit(run_dir="twice", keep_checkpoints=1, **SHARDED)
    with before_each_write("twice/checkpoints", copy):
        job(steps=5).fit(run_dir="twice", keep_checkpoints=1, **SHARDED)


def killed():
    """Rank 1 dies as it is about to write its shards of step 5 for the second time."""

    def kill(event, path):
        if rank() == 1 and path.endswith(".distcp"):
            os.kill(os.getpid(), signal.SIGKILL)

    job(stop_at(5)).fit(run_dir="killed", keep_checkpoints=1, **SHARDED)
    with before_each_write("killed/checkpoints", kill):
        return attempt(job(steps=5).fit, run_dir="killed", keep_checkpoints=1, **SHARDED)


def before_three():
    job(stop_at(3, hook="on_validation"), window=6).fit(run_dir="three", **BOTH)


def on_three():
    return fitted(job(window=6, steps=4), run_dir="three", **BOTH)


if __name__ == "__main__":
    warnings.simplefilter("error", treadle.TreadleWarning)
    warnings.filterwarnings("ignore", r"\[data-wait\]")
    treadle.join_ranks()
    for name in sys.argv[1:]:
        faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECONDS", "300")), exit=True)
        torch.save(globals()[name](), f"{name}-{rank()}.pt")
