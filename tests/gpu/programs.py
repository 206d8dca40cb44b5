"""Programs that need a process of their own, as they may leave CUDA unusable: python -m tests.gpu.programs NAME"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.distributed.launching import ENVIRONMENT, free_port
from tests.gpu.jobs import job, mlp
from tests.helpers import Hooks, assert_equal, finished, on_disk, stop_at
from treadle.data.sources.windows import Window, WindowInfo
from treadle.distributed.communicator import Communicator
from treadle.distributed.groups import control_group
from treadle.training.step.all_reduce import AllReduce
from treadle.training.step.buckets import GradientBuckets
from treadle.training.step.train_step import TrainStep
from treadle.training.trainer import engine_of

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BAD_STEP = 12


def fit_labels(run_dir, *, spoils=False, cuda_graphs=False, data_on=DEVICE):
    """20 steps, saved after every fifth. With `spoils`, the labels go out of range."""

    def step(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1] + offset)

    def spoil(_, record):
        if spoils and record["step"] == BAD_STEP - 1:
            offset.fill_(100)

    offset = torch.zeros((), dtype=torch.int64, device=DEVICE)
    trainer = job(mlp, DEVICE, step=step, callbacks=[Hooks(on_step=spoil)], cuda_graphs=cuda_graphs).trainer
    batches = [(torch.randn(16, 16).to(data_on), torch.randint(4, (16,)).to(data_on)) for _ in range(20)]
    trainer.fit(batches, epochs=1, run_dir=run_dir, save_every=5)


def label_out_of_range(mode):
    fit_labels("run", spoils=True, cuda_graphs=mode == "graphs", data_on="cpu" if mode == "host" else DEVICE)


def failed_capture():
    """No operator shows these waits. Torch refuses the first before it reaches CUDA. The second spoils a capture."""
    for wait in (lambda: torch.cuda.current_stream().synchronize(), lambda: torch.cuda.current_stream().query(), None):

        def step(model, batch, wait=wait):
            preds = model(batch[0])
            if wait is not None and DEVICE.type == "cuda":
                wait()
            return nn.functional.cross_entropy(preds, batch[1])

        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            assert_equal(*(finished(job(mlp, DEVICE, step=step, cuda_graphs=each)) for each in (True, False)))
        print([str(each.message) for each in heard if "[not-captured]" in str(each.message)])
        torch.cuda.empty_cache()


def one_rank():
    """A Trainer makes no collectives on one rank, so the reducer of several ranks is also built by hand."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ["NCCL_SOCKET_IFNAME"] = ENVIRONMENT["GLOO_SOCKET_IFNAME"]
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    control_group(DEVICE)
    print(dist.get_backend())

    def trained(reduces):
        made = job(mlp, DEVICE)
        state, communicator = engine_of(made.trainer).state, Communicator(DEVICE)
        [phase], model = state.phases, state.model
        buckets = GradientBuckets(model, phase.optimizer, communicator)
        step = TrainStep(model, phase, reducer=AllReduce(phase, model, buckets, communicator) if reduces else None)
        for number, batch in enumerate(made.train):
            info = WindowInfo(number + 1, 0, numbers=range(number, number + 1))
            step(Window.of([(batch, len(batch[0]))], DEVICE, info))
        communicator.broadcast_tensors(model.parameters())
        return model.state_dict()

    torch.testing.assert_close(trained(True), trained(False))
    job(mlp, DEVICE).fit(run_dir="plain")
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        job(mlp, DEVICE, wrap=wrap, callbacks=[stop_at(8)]).fit(run_dir=wrap.__name__)
        job(mlp, DEVICE, wrap=wrap).fit(run_dir=wrap.__name__)
        torch.testing.assert_close(on_disk(wrap.__name__)["model"], on_disk("plain")["model"], rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
