"""What every rank runs: python -m tests.distributed.scenarios NAME ...

Each scenario runs in a folder of its name, and leaves there what it returned on each rank. Most also run in one
process, where `accumulate` takes the place of the ranks.
"""

import contextlib
import faulthandler
import functools
import io
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import treadle
from tests.distributed.updates import updates  # noqa: F401  (a scenario)
from tests.gpu.waits import Pretended
from tests.helpers import (
    Augmented,
    Crash,
    Hooks,
    Jitter,
    Limit,
    Weight,
    adversaries,
    log_of,
    outcome,
    stop_at,
    trainer_for,
)
from tests.training.checkpointing.examples_seen import examples_seen
from treadle import Loader, rank, ranks
from treadle.data import Arrays, ByLength, RandomFlip, Stream


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), Jitter(), nn.Dropout(0.3))
        self.head, self.rare, self.unused = nn.Linear(8, 2), nn.Linear(8, 8), nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden + self.rare(hidden) if self.is_choosy and x[0, 0] > 0.5 else hidden)


def shard(number):
    return range(7 * number, 7 * number + 5 + number % 3)


def example(record):
    x = torch.randn(4, generator=torch.Generator().manual_seed(record))
    return x + 0.1 * torch.randn(4), int(x.sum() > 0)


class Flowing(IterableDataset):
    def __iter__(self):
        return map(example, range(26))


DATA = {
    "loader": lambda: Loader(Augmented(26), 4, shuffle=True),
    "workers": lambda: Loader(Augmented(26), 4, shuffle=True, num_workers=2),
    "sampler": lambda: Loader(Augmented(26), batch_sampler=ByLength([1 + k % 5 for k in range(26)], max_tokens=12)),
    "stock": lambda: DataLoader(Augmented(26), 4, shuffle=True),
    "stream": lambda: Loader(Stream(range(5), shard, shuffle=True, buffer=3, transform=example), 3, num_workers=2),
    "iterable": lambda: Loader(Flowing(), 4, num_workers=2),
    "list": lambda: list(Loader(Augmented(26), 4, shuffle=True)),
}


def job(data="loader", *, window=2, wrap=None, choosy=True, loss=None, **options):
    treadle.seed(0)
    model = Model()
    model.is_choosy = choosy
    model = model if wrap is None else wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)
    options = {
        "scheduler": treadle.per_step(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 12)),
        "metrics": {"accuracy": treadle.metrics.Accuracy()},
        "ema": 0.5,
        "clip_norm": 0.3,
        "accumulate": window // ranks(),
    } | options
    loss = loss or nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
    trainer = trainer_for(model, None if "step" in options else loss, optimizer=optimizer, **options)
    return treadle.Job(trainer, DATA[data](), Loader(Augmented(5), 2), epochs=3, log_every=2, validate_every=3)


def fitted(made, **options):
    from treadle.distributed.sharding import gathered

    made.fit(**options)
    return gathered(outcome(made.trainer))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    treadle.join_ranks()
    if ranks() > 1:
        fully_shard(model.body)
        fully_shard(model)
    return model


def attempt(function):
    try:
        return function()
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def barrier():
    if ranks() > 1:
        dist.barrier()


def equivalence():
    results = {name: fitted(job(name)) for name in DATA}
    results["accumulated"] = fitted(job(window=4))
    results["fp16"] = fitted(job(precision="fp16"))["history"]["skipped"]
    results["summed"] = fitted(job(loss=nn.CrossEntropyLoss(reduction="sum")))
    results["wrapped"] = fitted(job(wrap=nn.parallel.DistributedDataParallel if ranks() > 1 else None))
    results["wrapped"]["model"] = {k.removeprefix("module."): v for k, v in results["wrapped"]["model"].items()}
    with small_buckets():
        results["overlapped"] = fitted(job(window=4))
    return results


def three():
    with small_buckets():
        return {name: fitted(job(name, window=3)) for name in ("loader", "stream")} | resumed("loader", window=3)


@contextlib.contextmanager
def small_buckets():
    from treadle.training.step import buckets

    before, buckets._BUCKET_BYTES = buckets._BUCKET_BYTES, 40
    yield
    buckets._BUCKET_BYTES = before


def resumed(data, **options):
    whole = fitted(job(data, **options), run_dir=f"{data}-whole")
    for step in (1, 4, 5):
        job(data, callbacks=[stop_at(step)], **options).fit(run_dir=data)
    parts = fitted(job(data, **options), run_dir=data)
    return {"whole": whole | {"log": log_of(f"{data}-whole")}, "resumed": parts | {"log": log_of(data)}}


def resuming():
    return {name: resumed(name) for name in ("loader", "stock", "stream", "iterable")}


def forks():
    """An odd number of batches is skipped, so the windows no longer begin at a batch of rank 0."""
    results = {}
    for name in ("loader", "stock", "stream", "iterable"):
        options = {"validate_batches": 1 if name == "loader" else 3, "steps": 7}
        job(name).fit(run_dir=f"{name}-parent", keep_every=2, **options)
        options |= {"run_dir": name, "start_from": treadle.Fork(f"{name}-parent", 2, skip_batches=1)}
        job(name).fit(time_limit="0s", **options)
        results[name] = fitted(job(name), **options) | {"steps": [line["step"] for line in log_of(name)]}
    results["missing"] = attempt(lambda: job().fit(run_dir="none", start_from=treadle.Fork("loader-parent", 5)))
    return results


def elastic():
    """Continues what one process began, and begins what it will continue."""
    results = {name: fitted(job(name), run_dir=f"{name}-begun") for name in ("loader", "stream")}
    for name in results:
        job(name, callbacks=[stop_at(5)]).fit(run_dir=f"{name}-left")
    return results


def phases():
    def trained(**options):
        return fitted(adversaries(accumulate=2 // ranks(), **options), run_dir=f"run{len(options)}")

    adversaries(accumulate=2 // ranks(), callbacks=[stop_at(3)]).fit(run_dir="run1")
    return {"whole": trained(), "resumed": trained(callbacks=[])}


def micro_batches():
    def made(most, *, in_backward=False, wrap=lambda model: model, **options):
        def limited(model):  # without dropout, whose draws depend on how a batch is split
            del model.body[2:]
            model.body.insert(0, nn.Linear(4, 4)).insert(1, Limit(most, in_backward=in_backward))
            return wrap(model)

        return job(wrap=limited, choosy=False, **options)

    only_last = 2 if rank() == ranks() - 1 else None
    made(only_last, micro_batch="auto", callbacks=[stop_at(5)]).fit(run_dir="run")
    with small_buckets():
        return {
            "whole": fitted(made(None)),
            "2": fitted(made(2, micro_batch=2)),
            "auto": fitted(made(only_last, micro_batch="auto")),
            "auto, in backward": fitted(made(only_last, in_backward=True, micro_batch="auto")),
            "resumed": fitted(made(None, micro_batch="auto"), run_dir="run"),
            "sharded": fitted(made(2, wrap=sharded, micro_batch=2)),
            "sharded, auto": attempt(made(2, wrap=sharded, micro_batch="auto").fit),
        }


def late_checks():
    """On an accelerator, losses are read after the all-reduce. One is infinite here, though its gradient is not."""
    with Pretended() as device:
        model = device.put(Weight())
        trainer = trainer_for(model, step=lambda model, batch: model(1) + 1 / batch.sum(), on_nonfinite="skip")
        history = trainer.fit(Loader(torch.tensor([1.0, 1, 1, 0, 1, 1]), shuffle=True), epochs=1)
    return model.w.item(), history["skipped"]


def resident():
    def made(put, **options):
        treadle.seed(0)
        data = Arrays(put(torch.randn(26, 1, 2, 2)), put(torch.tensor([0, 1, -100]).repeat(9)[:26]))
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
        trainer = trainer_for(model, nn.CrossEntropyLoss(), lr=0.1, **options)
        return treadle.Job(trainer, Loader(data, 4, shuffle=True, batch_transform=RandomFlip()), epochs=2)

    with Pretended() as device:
        made(device.put, callbacks=[stop_at(2)]).fit(run_dir="run")
        return fitted(made(device.put), run_dir="run"), fitted(made(torch.clone))


def masked_step(model, batch):
    """Some batches count for nothing."""
    mask = batch[0][:, 1] > 0.3
    losses = nn.functional.cross_entropy(preds := model(batch[0]), batch[1], reduction="none")
    return treadle.Output((losses * mask).sum() / mask.sum(), mask.sum(), preds, batch[1])


def sharding():
    results = {}
    for name, options in {"plain": {}, "accumulated": {"window": 4}, "masked": {"step": masked_step}}.items():
        made = job(wrap=sharded, choosy=False, **options)
        results[name] = fitted(made, run_dir=name) | {"preds": made.trainer.predict(Loader(Augmented(1), 2))}
    made = job(wrap=sharded, choosy=False)
    made.fit(best=None)
    with torch.no_grad():
        made.trainer.model(torch.ones(1, 4))
    results["averaged after a pass"] = made.trainer.evaluate(made.valid)
    if ranks() == 1:
        return results
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    early = attempt(lambda: trainer_for(sharded(model), optimizer=optimizer))
    return results | resumed("loader", wrap=sharded, choosy=False) | {"early": early}


class Seen:
    """A metric that cannot be added up."""

    def reset(self):
        self.targets = []

    def update(self, preds, targets):
        self.targets += targets.tolist()

    def compute(self):
        return sum(place * target for place, target in enumerate(self.targets))


def evaluation():
    import torchmetrics

    treadle.seed(rank())
    trainer = trainer_for(Weight(1 + rank()))
    means = [trainer.evaluate(Loader(torch.tensor(values)))["loss"] for values in ([10.0, 0, 0, 0, 0], [7.0])]
    metrics = {
        "accuracy": treadle.metrics.Accuracy(),
        "seen": Seen(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=2),
        "auroc": torchmetrics.AUROC("multiclass", num_classes=2),
        "both": torchmetrics.MetricCollection([torchmetrics.Recall("multiclass", num_classes=2)]),
    }
    trainer = job(metrics=metrics).trainer
    scores = [trainer.evaluate(Loader(Augmented(size), batch)) for size, batch in ((61, 3), (8, 8))]
    return {
        "means": means,
        "scores": scores,
        "preds": trainer.predict(Loader(Augmented(11), 2, shuffle=True)),
        "losses": trainer.analyze(Loader(Augmented(11), 2)).losses,
    }


class Own(IterableDataset):
    def __init__(self, counts):
        self.values = [10.0 * rank() + k + 1 for k in range(counts[rank()])]

    def __iter__(self):
        return iter(torch.tensor(self.values))


class Twelve(IterableDataset):
    def __init__(self, shards_itself):
        self.shards_itself = shards_itself

    def __iter__(self):
        info, values = torch.utils.data.get_worker_info(), torch.arange(12.0)
        return iter(values[rank() :: ranks()][info.id :: info.num_workers] if self.shards_itself else values)


def own_file(header):
    """A file for each rank, all of which begin alike."""
    return [100.0] * header + [1.0 + 2 * rank(), 2.0 + 2 * rank()]


class OwnFile(IterableDataset):
    def __init__(self, header):
        self.header = header

    def __iter__(self):
        return iter(own_file(self.header))


class OwnFileWithState(OwnFile):
    at = 0

    def __iter__(self):
        for value in own_file(self.header)[self.at :]:
            self.at += 1
            yield value
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Halving:
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(rank(), 4, 2))


def uneven():
    def used(data, pauses=(), **options):
        seen, model = [], Weight()

        def step(model, batch):
            seen.extend(batch.tolist())
            return model(batch).mean()

        for pause in (*pauses, None):
            trainer = trainer_for(model, step=step, callbacks=[stop_at(pause)])
            trainer.fit(data, **{"epochs": 1} | options)
        return {"seen": seen, "weight": model.w.item(), "steps": trainer.history["step"][-1]}

    return {
        "3 and 5": used(Loader(Own([3, 5]))),
        "0 and 2": used(Loader(Own([0, 2]))),
        "lists": used([torch.ones(1)] * [0, 2][rank()]),
        "resumed": used(Loader(Own([3, 5])), pauses=(2, 4, 5, 6), epochs=2, run_dir="run"),
        "own shards": used(Loader(Stream([rank()], shard, transform=float), 2)),
        "twelve": used(Loader(Twelve(False), 2, num_workers=2)),
        "twelve, sharded": used(Loader(Twelve(True), 2, num_workers=2)),
        "same token": used(Loader(OwnFile(1))),
        "same token, stock": used(DataLoader(OwnFile(1))),
        "same token, list": used(list(torch.tensor(own_file(1)).split(1))),
        "same token, stream": used(Loader(Stream([1], own_file))),
        "same token, generator": used(torch.tensor([value]) for value in own_file(1)),
        "same token, state": used(Loader(OwnFileWithState(1)), pauses=(1, 3), epochs=2, run_dir="state"),
        "same header": used(Loader(OwnFile(4)), epochs=2),
        "same header, resumed": used(Loader(OwnFile(4)), pauses=(1, 2, 3, 6, 8, 9), epochs=2, run_dir="header"),
        "cut short": attempt(lambda: used(Loader(OwnFile(4 + rank()), batch_transform=torch.ones_like))),
        "other data": attempt(lambda: used(Loader(torch.arange(4.0) + rank(), shuffle=True))),
        "other order": [
            attempt(lambda kind=kind: used(kind(torch.arange(4.0), sampler=Halving()))) for kind in (Loader, DataLoader)
        ],
        "own generator": used(DataLoader(torch.arange(12.0), 2, True, generator=torch.Generator().manual_seed(rank()))),
        "no data": attempt(lambda: used([])),
    }


def changed_shards():
    """Each rank has its own shards of four numbers, which change after step 3."""

    def seen_after(name, before, after):
        def seen(shards, **options):
            stream = Stream(shards[rank()], lambda shard: range(4 * shard, 4 * shard + 4))
            return examples_seen(Loader(stream, 2), run_dir=name, **options)

        first = seen(before, stop=3)
        return attempt(lambda: seen(after)), first + seen(after, accept_changes=["shards"])

    return {
        "added": seen_after("added", [[0, 2], [1, 3]], [[0, 2], [4, 1, 3]]),
        "added after the end": seen_after("ended", [[0, 2, 3], [1]], [[0, 2, 3], [1, 4]]),
        "exchanged": seen_after("exchanged", [[0, 2], [1, 3]], [[0, 1], [2, 3]]),
    }


class Running(nn.Module):
    """Has a buffer that shapes training, a sparse gradient, and a layer that is used twice under checkpoints."""

    def __init__(self):
        super().__init__()
        self.table, self.twice, self.norm = nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.level, self.head = nn.Buffer(torch.zeros(4)), nn.Linear(4, 2)

    def forward(self, x):
        x = x + self.table(x.argmax(1))
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(self.twice, x, use_reentrant=True) if self.training else self.twice(x)
        if self.training and self.is_running:
            self.level.data.lerp_(x.detach().mean(0), 0.5)
        return self.head(self.norm(x - self.level))


def running_job(is_running=True, **options):
    treadle.seed(rank())  # so the ranks start apart
    model = Running()
    model.is_running = is_running
    trainer = trainer_for(model, nn.CrossEntropyLoss(), lr=0.1, accumulate=2 // ranks(), **options)
    return treadle.Job(trainer, Loader(Augmented(28), 4, shuffle=True), Loader(Augmented(5), 2), epochs=2, best=None)


def buffers():
    whole = fitted(running_job(), run_dir="whole")
    running_job(callbacks=[stop_at(2)]).fit(run_dir="run")
    with small_buckets():
        made = running_job(False)
        made.fit()
    weights = {name: parameter.detach() for name, parameter in made.trainer.model.named_parameters()}
    return {"whole": whole, "resumed": fitted(running_job(), run_dir="run"), "weights": weights}


def on_last_rank(step, action):
    return Hooks(on_step=lambda trainer, record: record["step"] == step and rank() == ranks() - 1 and action(trainer))


def crash(*_):
    raise Crash("planted")


def troubles():
    """One rank alone meets each."""

    def met(name, make, **options):
        steps = []
        made = make(Hooks(on_step=lambda _, record: steps.append(record["step"])))
        ended = attempt(lambda: (made.fit(run_dir=name, **options), "returned")[1])
        barrier()
        saved = max((int(path.stem[5:]) for path in Path(name).glob("checkpoints/*.pt")), default=0)
        return {"ended": ended, "step": max(steps), "saved": saved, "head": made.trainer.model.head.weight.detach()}

    def spoilt(counter, how, when=(True, 2), **options):
        made, calls = job(callbacks=[counter], **options), []

        def hook(model, _, output):
            calls.append(model.training)
            return how(output) if rank() and (model.training, calls.count(model.training)) == when else output

        made.trainer.model.register_forward_hook(hook)
        return made

    def unreadable(counter):
        made = job(callbacks=[counter])
        made.train = Loader(
            Augmented(26), 4, True, batch_transform=lambda b: crash() if rank() and len(read) > 4 else b
        )
        read = made.train.dataset.read
        return made

    def unwritable(trainer, record):
        if record["step"] == 4 and not rank():
            shutil.rmtree("save/checkpoints")

    def calling(callback):
        return lambda counter: job(callbacks=[counter, callback])

    with small_buckets():
        return {
            "nan": met("nan", functools.partial(spoilt, how=lambda x: x * torch.nan)),
            "skip": met("skip", functools.partial(spoilt, how=lambda x: x * torch.nan, on_nonfinite="skip")),
            "step": met("step", functools.partial(spoilt, how=crash)),
            "validation": met("validation", functools.partial(spoilt, how=crash, when=(False, 1))),
            "load": met("load", unreadable),
            "callback": met("callback", calling(on_last_rank(2, crash))),
            "alone": met("alone", calling(on_last_rank(2, lambda trainer: trainer.evaluate(Loader(Augmented(4)))))),
            "stop": met("stop", calling(on_last_rank(2, treadle.Trainer.stop))),
            "signal": met("signal", calling(on_last_rank(2, lambda _: os.kill(os.getpid(), signal.SIGTERM)))),
            "save": met("save", calling(Hooks(on_step=unwritable))),
        }


def printing():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        job(progress=True).fit(run_dir=f"disk-of-{rank()}", save_every="0s", epochs=1)
        again = fitted(job(progress=True), run_dir=f"disk-of-{rank()}")
    swapped = attempt(lambda: job().fit(run_dir=f"disk-of-{1 - rank()}"))
    return {"output": output.getvalue(), "again": again, "swapped": swapped}


def killed():
    """Under --max-restarts."""
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    steps = []
    kill = on_last_rank(8, lambda _: first and os.kill(os.getpid(), signal.SIGKILL))
    made = job("workers", callbacks=[Hooks(on_step=lambda _, record: steps.append(record["step"])), kill])
    return {"outcome": fitted(made, run_dir="run"), "first step": steps[0]}


def failing_inside_a_sharded_model():
    made = job(wrap=sharded, choosy=False)
    made.trainer.model.body.register_forward_pre_hook(lambda *_: crash() if rank() else None, prepend=True)
    made.fit()


if __name__ == "__main__":
    warnings.simplefilter("error", treadle.TreadleWarning)
    warnings.filterwarnings("ignore", r"\[(nonfinite-skipped|data-wait)\]")
    for name in sys.argv[1:]:
        faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECONDS", "200")), exit=True)
        Path(name).mkdir(exist_ok=True)
        with contextlib.chdir(name):
            torch.save(globals()[name](), f"rank-{rank()}.pt")
