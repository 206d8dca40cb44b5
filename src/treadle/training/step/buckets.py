"""Adding up the ranks' gradients, in buckets that are sent while the backward pass is still running.

DDP does the same, but it needs every rank to run every parameter in every step, and it rearranges its buckets after
the first, which changes how sums round after a resume.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.core.modules import sparse_parts
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import is_sharded
from treadle.training.step.optimizers import parameters_of

_BUCKET_BYTES = 25 * 2**20
_WIDE = (torch.float32, torch.float64)


class Bucket:
    """The gradients of some parameters, side by side in one tensor, and room for two numbers after them."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.missing = parameters, len(parameters)
        self.flat = parameters[0].new_zeros(sum(p.numel() for p in parameters) + 2)
        *parts, self.tail = self.flat.split([*(p.numel() for p in parameters), 2])
        layouts = (torch.empty_like(p, device="meta") for p in parameters)  # fused optimizers assume equal strides
        self.views = [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]


class Gradients:
    """Those of one optimizer's parameters, unless FSDP sees to them."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ranks: Communicator) -> None:
        self.optimizer, self.ranks = optimizer, ranks
        self._sparse = {id(part.weight) for part in sparse_parts(model)}
        self._parameters: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._hooks: list[Any] = []
        self._sent: list[Any] = []
        self._unused: set[int] = set()
        self._factor: float | None = None  # set during a step's last backward pass

    def prepare(self) -> None:
        """Before each step, as a callback may have unfrozen parameters."""
        parameters = [p for p in parameters_of(self.optimizer) if p.requires_grad and not is_sharded(p)]
        self._unused = {id(p) for p in parameters}
        if list(map(id, parameters)) == list(map(id, self._parameters)):
            return
        self.close()
        self._parameters, groups, room = parameters, list[list[Tensor]](), 0
        for p in reversed(parameters):  # about the order in which gradients arrive
            if id(p) not in self._sparse:
                if room <= 0 or (p.device, p.dtype) != (groups[-1][0].device, groups[-1][0].dtype):
                    groups, room = [*groups, []], _BUCKET_BYTES
                groups[-1].append(p)
                room -= p.nbytes
        self._buckets = list(map(Bucket, groups))
        for bucket in self._buckets[:-1]:  # nothing is left for the last to overlap with
            self._hooks += [p.register_post_accumulate_grad_hook(self._arrival_in(bucket)) for p in bucket.parameters]

    @contextlib.contextmanager
    def arriving(self, factor: float) -> Iterator[None]:
        """A context for a step's last backward pass, in which each bucket leaves once it is full."""
        self._factor = factor
        for bucket in self._buckets:
            bucket.missing = len(bucket.parameters)
        try:
            yield
        finally:
            self._factor = None

    @property
    def can_carry(self) -> bool:
        """Whether numbers can go with the last bucket, and be read without waiting for a device."""
        return bool(self._buckets) and (flat := self._buckets[-1].flat).is_cpu and flat.dtype in _WIDE

    @property
    def is_plain(self) -> bool:
        """Once the buckets are sent, whether they are all that there is to tell of the gradients."""
        return not self._unused and all(p.grad is None for p in self._parameters)

    def send(self, factor: float, count: float, *, wants_meeting: bool) -> None:
        """Send the remaining buckets, times `factor`."""
        while len(self._sent) < len(self._buckets):
            self._send_next(factor, count, wants_meeting)

    def carried(self) -> tuple[float, bool]:
        """The count of all ranks, and whether any wants a meeting."""
        with self.ranks.connected():
            self._sent[-1].wait()
        count, wishes = self._buckets[-1].tail.tolist()
        return count, wishes != 0

    def receive(self, factor: float, divisor: float, *, is_plain: bool) -> None:
        """Make each gradient the sum over the ranks, over `divisor`. One that no rank has stays None."""
        self._wait()
        unused, extras = set[int](), list[dict[int, Tensor]]()
        if not is_plain:  # some are sparse, came after their bucket had left, or never came
            own = {k: (p.grad * factor).cpu() for k, p in enumerate(self._parameters) if p.grad is not None}
            idle = {k for k, p in enumerate(self._parameters) if id(p) in self._unused}
            idles, extras = map(list, zip(*self.ranks.all_gather_object_now((idle, own)), strict=True))
            unused = {id(self._parameters[k]) for k in set.intersection(*idles)}
            for parameter in self._parameters:
                parameter.grad = None
        for bucket in self._buckets:
            bucket.flat.div_(divisor)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = None if id(parameter) in unused else view
        for k, extra in (pair for each in extras for pair in each.items()):
            p = self._parameters[k]
            p.grad = extra.to(p.device) / divisor if p.grad is None else p.grad + extra.to(p.device) / divisor

    def abandon(self) -> None:
        """After a failure, match the buckets that other ranks have sent, so that the group stays usable."""
        most = max(self.ranks.all_gather_object_now(len(self._sent)))
        if most and not self._sent:
            self.prepare()
        while len(self._sent) < most:
            self._send_next(0.0)
        self._wait()

    def call_for_meeting(self) -> None:
        """For a rank that has failed: the others may be waiting for its buckets, and at no meeting."""
        if not self._sent:
            self.prepare()
        self.send(0.0, 0.0, wants_meeting=True)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._parameters, self._buckets = [], []

    def _arrival_in(self, bucket: Bucket) -> Any:
        def arrived(_: Tensor) -> None:
            if self._factor is not None:
                bucket.missing -= 1
                while self._buckets[len(self._sent)].missing <= 0:  # in one order on all ranks
                    self._send_next(self._factor)

        return arrived

    @torch.no_grad()
    def _send_next(self, factor: float, count: float = 0.0, wants_meeting: bool = True) -> None:
        bucket = self._buckets[len(self._sent)]
        views, gradients = [], []
        for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
            if parameter.grad is None or parameter.grad.is_sparse:
                view.zero_()
            else:
                views.append(view)
                gradients.append(parameter.grad)
                parameter.grad = None
                self._unused.discard(id(parameter))
        if views:
            torch._foreach_copy_(views, gradients)
        bucket.flat.mul_(factor)
        if bucket is self._buckets[-1] and self.can_carry:
            bucket.tail.numpy()[:] = count, wants_meeting or not self.is_plain
        with self.ranks.connected() as host:
            group = host if bucket.flat.is_cpu and "gloo" not in dist.get_backend() else None
            self._sent.append(dist.all_reduce(bucket.flat, group=group, async_op=True))

    def _wait(self) -> None:
        sent, self._sent = self._sent, []
        with self.ranks.connected():
            for work in sent:
                work.wait()
