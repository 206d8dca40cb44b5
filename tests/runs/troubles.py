"""Runs that meet trouble, in real processes: python -m tests.runs.troubles

Importing torch is what costs time, so this process does that once, and forks for each scenario. A scenario has a
folder and a process group of its own, and leaves what it returns in `rank-<n>.pt`.
"""

import contextlib
import datetime
import faulthandler
import io
import json
import multiprocessing
import os
import pty
import signal
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, default_collate

import treadle
from tests.distributed.launching import free_port
from tests.distributed.scenarios import Flowing, attempt, barrier, example, job, shard, sharded
from tests.helpers import Augmented, Crash, Hooks, assert_gone, checkpoints, on_disk
from treadle import Loader, rank, ranks
from treadle.cli.main import main
from treadle.data import Mix, Stream
from treadle.data.fetching import retries
from treadle.data.workers import pool
from treadle.distributed.groups import control_group
from treadle.runs.directory import RunDirectory
from treadle.training.hooks import stalls, stop_requests
from treadle.training.state import move


def until(condition):
    while not condition():
        time.sleep(0.01)


def hang():
    time.sleep(600)


def crash():
    raise Crash("planted")


def signal_all(number=signal.SIGTERM):
    """Signal the ranks and their workers, as torchrun and Slurm do, and then hang."""
    os.killpg(0, number)
    hang()


def signal_ranks():
    """The same without the workers."""
    for each in Path().glob("waiting-*"):
        os.kill(int(each.read_text()), signal.SIGTERM)
    hang()


class Trapped(Augmented):
    """While the trap is set, reading one example waits for the steps before it, and then does `action`."""

    def __init__(self, action, index=20, size=26):
        super().__init__(size)
        self.action, self.index = action, index

    def __getitem__(self, index):
        if index == self.index:
            spring(self.action)
        return super().__getitem__(index)


class Forgiving(Trapped):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except BaseException:
            return super().__getitem__(0)


def spring(action):
    if Path("trap").exists():
        until(lambda: len(list(Path().glob("waiting-*"))) == int(os.environ.get("WORLD_SIZE", 1)))
        action()


def failing_collate(items):
    return crash() if rank() == ranks() - 1 and is_due() else default_collate(items)


def is_due():
    return Path("trap").exists() and Path(f"waiting-{rank()}").exists()


def met(name, train, *, step=2, valid=None, saves=True, **options):
    """Train until the trouble, which comes after `step`. Then resume, and train the same job undisturbed."""

    def note_step(_, record):
        if record["step"] == step:
            Path(f"id-{rank()}").write_text(str(os.getpid()))
            os.replace(f"id-{rank()}", f"waiting-{rank()}")

    def fit(run_dir):
        made = job(callbacks=[Hooks(on_step=note_step)], **options)
        made.train, made.valid = train(), valid and valid()
        made.fit(run_dir=run_dir, steps=step + 2, log_every=100, validate_every=None)

    Path(name).mkdir(exist_ok=True)
    with contextlib.chdir(name):
        Path("trap").touch()
        barrier()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            result = {"ended": attempt(lambda: fit("run" if saves else None)), "output": output.getvalue()}
        barrier()
        Path("trap").unlink(missing_ok=True)
        if not saves:
            return result
        result["status"] = json.loads(Path("run/run.json").read_text())["status"]
        result["saved"] = max((int(path.stem[5:]) for path in checkpoints("run")), default=0)
        barrier()
        fit("run")
        fit("reference")
        barrier()
        return result | {"resumed": on_disk("run"), "reference": on_disk("reference")}


class Counting(IterableDataset):
    """Data with a state of its own, which an error leaves somewhere within a step."""

    def __init__(self, action):
        self.action, self.next = action, 0

    def __iter__(self):
        while self.next < 26:
            self.next += 1
            if rank() == ranks() - 1 and is_due():
                self.action()
            yield example(self.next)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def with_norm(model):
    model.body.insert(1, nn.BatchNorm1d(8))
    return model


def with_teacher(model):
    """Its forward pass changes a parameter, as the update of a momentum teacher does."""

    def follow(model, _):
        if model.training:
            model.teacher.data.lerp_(model.head.weight.data, 0.5)

    model.teacher = nn.Parameter(torch.zeros(2, 8), requires_grad=False)
    model.register_forward_pre_hook(follow)
    return model


def stream(shards):
    return Loader(Stream(shards, shard, shuffle=True, buffer=3, transform=example), 3, collate_fn=failing_collate)


def in_an_outage(is_mixed):
    """The last rank gets no further record from any shard, however often it tries."""

    def read(number):
        for record in shard(number):
            if rank() == ranks() - 1 and is_due():
                raise ConnectionError("planted")
            yield record

    def streamed(shards):
        return Stream(shards, read, shuffle=True, buffer=3, transform=example, lanes=2)

    sources = {"a": streamed(range(6)), "b": streamed(range(6, 12))}
    return Loader(Mix(sources, {"a": 2, "b": 1}, size=60) if is_mixed else sources["a"], 3)


def load_errors():
    retries.WAITS = (0, 0, 0, 0)

    def loader(**options):
        return lambda: Loader(Augmented(26), 4, collate_fn=failing_collate, **options)

    def stock():
        seeded = torch.Generator().manual_seed(3)
        return DataLoader(Augmented(32), 4, shuffle=True, generator=seeded, collate_fn=failing_collate)

    def iterable():
        return Loader(Flowing(), 4, collate_fn=failing_collate)

    return {
        "loader": met("loader", loader(shuffle=True)),
        "sampler": met("sampler", loader(sampler=RandomSampler(range(26)))),
        "batch norm": met("norm", loader(), wrap=with_norm),
        "teacher": met("teacher", loader(), wrap=with_teacher),
        "sharded": met("sharded", loader(), wrap=sharded, choosy=False),
        "end of the epoch": met("end", stock, step=3),
        "stream": met("stream", lambda: stream(range(5))),
        "stream of each rank": met("own", lambda: stream(range(6)[rank() :: 2])),
        "outage": met("outage", lambda: in_an_outage(is_mixed=False)),
        "outage in a mix": met("mix", lambda: in_an_outage(is_mixed=True)),
        "iterable": met("iterable", iterable),
        "own state": met("state", lambda: Loader(Counting(crash), 4)),
    }


def signals():
    def stock(dataset, **options):
        return DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork", **options)

    def served():
        context = "forkserver" if rank() and Path("trap").exists() else "fork"
        return Loader(Trapped(signal_all), 4, num_workers=1, multiprocessing_context=context)

    def being_started():
        return stock(Augmented(26), worker_init_fn=lambda _: is_due() and spring(signal_all))

    def dying():
        os.killpg(0, signal.SIGTERM)
        crash()

    multiprocessing.set_forkserver_preload(["tests.runs.troubles"])
    results = {"forkserver": met("forkserver", served)} if ranks() > 1 else {}
    stop_requests._STUCK_SECONDS = 0.1
    return results | {
        "stock workers": met("stock", lambda: stock(Trapped(signal_all))),
        "starting": met("starting", being_started, step=4),
        "hung worker": met("worker", lambda: Loader(Trapped(signal_ranks), 4, num_workers=1)),
        "hung rank": met("rank", lambda: Loader(Trapped(signal_ranks), 4, on_error="skip")),
        "caught": met("caught", lambda: Loader(Forgiving(signal_ranks), 4)),
        "validation": met(
            "valid", lambda: Loader(Augmented(26), 4), step=4, valid=lambda: Loader(Trapped(dying, 2, 5), 2)
        ),
        "hung validation": met(
            "hung", lambda: Loader(Augmented(26), 4), step=4, valid=lambda: Loader(Trapped(signal_ranks, 2, 5), 2)
        ),
        "no directory": met("none", lambda: stock(Trapped(signal_all)), saves=False),
        "own state": met("counting", lambda: Loader(Counting(dying), 4)),
    }


def other_signals():
    """Each comes to the run and its workers in step 2."""

    def sent(name, number):
        send = Hooks(on_step=lambda _, record: record["step"] == 2 and os.killpg(0, number))
        ended = attempt(lambda: job("workers", callbacks=[send]).fit(run_dir=name) and "returned")
        return ended, int(checkpoints(name)[-1].stem[5:])

    for number in (signal.SIGHUP, signal.SIGUSR1):  # the tests themselves may run under nohup
        signal.signal(number, signal.SIG_DFL)
    results = {"SIGHUP": sent("hup", signal.SIGHUP), "SIGUSR1": sent("usr1", signal.SIGUSR1)}
    results["put back"] = [signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGUSR1)] == [signal.SIG_DFL] * 2
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    results["ignored"] = sent("nohup", signal.SIGHUP)
    with open("stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        results["handled in C"] = sent("stacks-run", signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *_: Path("handled").touch())
    results["handled"] = sent("handler", signal.SIGUSR1)
    return results | {"handlers ran": Path("handled").exists() and "in <lambda>" in Path("stacks").read_text()}


def stall():
    """A worker of the last rank waits until the reports are out."""

    def printed():
        return "".join(path.read_text() for path in sorted(Path().glob("errors-*")))

    def await_the_reports():
        wanted = ["await_the_reports", "_wait_for_answer", *(["for rank 1, after step 2"] if ranks() > 1 else [])]
        until(lambda: all(each in printed() for each in wanted))

    stalls._STALL_SECONDS = pool._STALL_SECONDS = 0.3
    stalls._LOOKS = 10
    made = job()
    made.train = Loader(Trapped(await_the_reports), 4, num_workers=1, multiprocessing_context="fork")
    Path("trap").touch()
    Path(f"waiting-{rank()}").touch()
    with open(f"errors-{rank()}", "w") as file, contextlib.redirect_stderr(file):
        made.fit(epochs=1)
    barrier()
    return printed()


def offloaded():
    """The meta device stands for an accelerator."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    treadle.join_ranks()
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 2))
    fully_shard(model[0], offload_policy=CPUOffloadPolicy(pin_memory=False))
    move(model, torch.device("meta"))
    return {name: tensor.device.type for name, tensor in model.state_dict().items()}


def closed_terminal():
    """The terminal closes in step 2, and no SIGHUP comes, as to a job that has been disowned."""

    def close(_, record):
        if record["step"] == 2:
            os.close(window)

    window, terminal = pty.openpty()
    for descriptor in (1, 2):
        os.dup2(terminal, descriptor)
    os.environ["TERM"] = "xterm"
    chatty = Hooks(on_validation=lambda *_: print("out", flush=True) or print("error", file=sys.stderr))
    shown = Hooks(on_start=lambda *_: Path("shown").write_bytes(os.read(window, 10_000)))
    ended = attempt(lambda: job(progress=True, callbacks=[shown, Hooks(on_step=close), chatty]).fit(run_dir="run"))
    print("after", flush=True)
    print("after", file=sys.stderr, flush=True)
    status = json.loads(Path("run/run.json").read_text())["status"]
    return {
        "steps": ended if isinstance(ended, str) else ended["step"],
        "status": status,
        "shown": Path("shown").read_bytes(),
    }


RECIPE = """
import os, signal, time
from pathlib import Path

def wait(heard=()):
    Path(f"waiting-{os.getpid()}").touch()
    while not heard:
        time.sleep(0.01)

def wait_for_a_signal(_, record):
    if record["step"] == 2:
        heard, treadles = [], signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: heard.append(treadles(*arguments)))
        wait(heard)

def build(lr: float = 0.1):
    if "RANK" in os.environ:
        wait()
    from tests.helpers import Hooks, noisy_job
    return noisy_job(lr=lr, trainer={"callbacks": [Hooks(on_step=wait_for_a_signal)]})
"""


def commands():
    """A signal to a command alone, while the processes that it has started wait."""

    def signalled(name, number, arguments, count):
        Path(name).mkdir()
        with contextlib.chdir(name):
            Path("recipe.py").write_text(RECIPE)
            if (command := os.fork()) == 0:
                sys.exit(main(arguments))
            until(lambda: len(list(Path().glob("waiting-*"))) == count)
            children = psutil.Process(command).children(recursive=True)
            os.kill(command, number)
            status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
            saved = [path.name for path in Path().rglob("step-*.pt")]
            try:
                assert_gone(children)
            except AssertionError:
                for child in children:
                    child.kill()
                return "its children live on"
            return status, len(children), saved

    compare = ["compare", "recipe.py", "--vary", "lr=0.1,0.2"]
    return {
        "ranks": signalled("ranks", signal.SIGKILL, ["train", "recipe.py", "--ranks", "2"], 2),
        "compare": signalled("compare", signal.SIGKILL, compare, 1),
        "compare, politely": signalled("polite", signal.SIGTERM, compare, 1),
    }


def starting():
    """A signal to a rank that waits for the other, which never starts."""

    def signalled(own_rank, number):
        port = free_port()
        if (child := os.fork()) == 0:
            os.environ.update(RANK=str(own_rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
            signal.alarm(60)  # a hang is a failure
            job().fit(run_dir="run")
        store = dist.TCPStore("127.0.0.1", port, is_master=own_rank == 1, wait_for_workers=False)
        if own_rank == 1:
            store.wait(["treadle/asks/1"])
        os.kill(child, number)
        return signal.Signals(-os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).name

    return [signalled(own_rank, number) for own_rank in (0, 1) for number in (signal.SIGTERM, signal.SIGINT)]


def on_ranks():
    dist.init_process_group("gloo", timeout=datetime.timedelta(hours=3))
    cpu = torch.device("cpu")
    results = {"timeout": control_group(cpu)._get_backend(cpu).options._timeout.total_seconds()}
    return results | {"errors": load_errors(), "signals": signals(), "offloaded": offloaded(), "stall": stall()}


def alone():
    stream_error = met("stream", lambda: stream(range(5)))
    return {"signals": signals(), "errors": {"stream": stream_error}, "other": other_signals(), "stall": stall()}


def run(scenario, count=1):
    """Run a scenario on so many ranks, and wait for them."""
    Path(scenario.__name__).mkdir()
    port, processes = free_port(), []
    for number in range(count):
        if (child := os.fork()) == 0:
            os.setpgid(0, processes[0] if processes else 0)
            if count > 1:
                os.environ.update(
                    RANK=str(number), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
                )
            os.chdir(scenario.__name__)
            signal.alarm(300)  # a hang is a failure
            torch.save(scenario(), f"rank-{number}.pt")
            sys.exit()
        processes.append(child)
        os.setpgid(child, processes[0])
    for child in processes:
        os.waitpid(child, 0)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(processes[0], signal.SIGKILL)


if __name__ == "__main__":
    import torch._dynamo  # every optimizer does

    warnings.simplefilter("error", treadle.TreadleWarning)
    warnings.filterwarnings("ignore", r"\[(data-wait|unshuffled)\]")
    RunDirectory.write_report = lambda *_, **__: None  # which would take most of the time
    run(alone)
    run(commands)
    run(starting)
    run(closed_terminal)
    run(on_ranks, 2)
